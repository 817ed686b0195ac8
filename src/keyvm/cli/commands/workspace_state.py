"""`keyvm ws` commands that save, replace, resize or configure a workspace."""

import enum
from typing import Annotated

import typer

from keyvm.cli.options import Elastic, HeldMib, Key, Labels, allocation_mode, parse_pairs
from keyvm.cli.output import Json, connect, print_models, printable, show, when

Name = Annotated[str, typer.Argument(help="The checkpoint's name.")]


def checkpoint(
    key: Key,
    name: Name,
    delete: Annotated[bool, typer.Option("--delete", help="Delete it instead.")] = False,
    as_json: Json = False,
) -> None:
    """Save files, memory and processes under a name. An earlier checkpoint of that name is renamed."""
    with connect(as_json) as client:
        workspace = client.get(key)
        (workspace.delete_checkpoint if delete else workspace.checkpoint)(name)
        show(workspace, f"{'Deleted' if delete else 'Saved'} checkpoint {name} of", as_json)


def checkpoints(key: Key, as_json: Json = False) -> None:
    """List a workspace's checkpoints, oldest first."""
    with connect(as_json) as client:
        found = client.get(key).checkpoints()
    if as_json:
        print_models(found)
    else:
        print("\n".join(f"{when(one.created_at)}  {one.name}" for one in found) or "It has none.")


def rollback(key: Key, name: Name, as_json: Json = False) -> None:
    """Return to a checkpoint. The state that this replaces becomes the checkpoint before-rollback."""
    with connect(as_json) as client:
        (workspace := client.get(key)).rollback(name)
        show(workspace, "Rolled back", as_json)


def reset(key: Key, as_json: Json = False) -> None:
    """Start again from the template. The state that this replaces becomes the checkpoint before-reset."""
    with connect(as_json) as client:
        (workspace := client.get(key)).reset()
        show(workspace, "Reset", as_json)


def upgrade(
    key: Key,
    later: Annotated[
        bool, typer.Option("--at-next-resume", help="Upgrade at the next resume, not now.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Reboot with the current guest agent and any pending size. Files stay, and processes end."""
    with connect(as_json) as client:
        (workspace := client.get(key)).upgrade(at="next_resume" if later else "now")
        show(workspace, "Its next resume will upgrade" if later else "Upgraded", as_json)


def resize(
    key: Key,
    memory_mib: Annotated[int | None, typer.Option(help="Memory in MiB.")] = None,
    cpu_millis: Annotated[int | None, typer.Option(help="1000 is one CPU.")] = None,
    disk_gib: Annotated[int | None, typer.Option(help="Disk size in GiB.")] = None,
    elastic: Elastic = None,
    held_mib: HeldMib = None,
    as_json: Json = False,
) -> None:
    """Change memory, processors or disk without a restart."""
    with connect(as_json) as client:
        workspace = client.get(key)
        result = workspace.resize(
            memory_mib=memory_mib,
            cpu_millis=cpu_millis,
            disk_gib=disk_gib,
            allocation_mode=allocation_mode(elastic),
            memory_mib_held=held_mib,
        ).result
        assert result
        show(workspace, f"{result.in_words('`keyvm ws upgrade`')}\nResized", as_json)


def changes(
    key: Key,
    prefix: Annotated[str, typer.Argument(help="Only paths that start with this.")] = "/",
    as_json: Json = False,
) -> None:
    """List the files that differ from the workspace's template or image."""
    with connect(as_json) as client:
        files = client.get(key).files
        pages = [files.changes(path_prefix=prefix, limit=1000)]
        while cursor := pages[-1].next_cursor:
            pages.append(files.changes(path_prefix=prefix, limit=1000, cursor=cursor))
    found = [change for page in pages for change in page.data]
    if as_json:
        print_models(found)
    else:
        print("\n".join(f"{one.change:<8}  {printable(one.path)}" for one in found) or "Nothing has changed.")


def keepalive(key: Key, seconds: int, as_json: Json = False) -> None:
    """Keep a workspace awake for this many seconds."""
    with connect(as_json) as client:
        until = (workspace := client.get(key)).keepalive(seconds).keepalive_until
        show(workspace, f"Awake until {until.astimezone():%Y-%m-%d %H:%M:%S}:", as_json)


class Switch(enum.StrEnum):
    on = "on"
    off = "off"
    inherit = "inherit"


def set_policies(
    key: Key,
    labels: Labels = None,
    idle_policy: Annotated[str | None, typer.Option(help="adaptive, never or fixed:SECONDS.")] = None,
    delete_after_idle_days: Annotated[
        int | None, typer.Option(min=0, max=3650, help="With 0, the project's policy applies.")
    ] = None,
    computer_use: Annotated[
        Switch | None, typer.Option(help="With inherit, the template's setting applies.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Replace a workspace's labels, idle policy, retention or computer use, without waking it."""
    from keyvm.client.connection.wire import checked
    from keyvm.models.workspaces import OpenRequest

    if not labels and not idle_policy and not computer_use and delete_after_idle_days is None:
        raise typer.BadParameter("Give --label, --idle-policy, --computer-use or --delete-after-idle-days.")
    with connect(as_json) as client:
        checked(
            OpenRequest, key=key, labels=(given := parse_pairs("--label", labels)), idle_policy=idle_policy
        )
        workspace = client.get(key)
        if computer_use:
            workspace.set_computer_use({Switch.on: True, Switch.off: False}.get(computer_use))
        if delete_after_idle_days is not None:
            workspace.set_retention(delete_after_idle_days or None)
        if idle_policy:
            workspace.set_idle_policy(idle_policy)
        if given:
            workspace.set_labels(given)
        show(workspace, "Set", as_json)
