"""`keyvm ws`: the lifecycle commands, and the table of all its subcommands."""

from typing import TYPE_CHECKING, Annotated

import typer

from keyvm.cli.commands import (
    code,
    desktop,
    ports,
    revisions,
    secrets,
    templates,
    terminal,
    volumes,
    watching,
    workspace_state,
)
from keyvm.cli.commands.execute import cancel, execute, follow
from keyvm.cli.commands.files import copy, link
from keyvm.cli.options import Elastic, HeldMib, Key, Labels, allocation_mode, parse_pairs
from keyvm.cli.output import Json, connect, print_json, print_models, print_table, printable, show, tell, when

if TYPE_CHECKING:
    from keyvm.models.workspaces import WorkspaceView

app = typer.Typer(no_args_is_help=True, help="Open, use, suspend, fork and delete workspaces.")


@app.command("open")
def open_workspace(
    key: Key,
    template: Annotated[str | None, typer.Option(help="What a new workspace starts from.")] = None,
    image: Annotated[
        str | None, typer.Option(metavar="REF", help="An OCI image, in place of a template.")
    ] = None,
    mount: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST[:GUEST][:ro]", help="Share a host folder. May be repeated."),
    ] = None,
    network: Annotated[
        str | None, typer.Option(metavar="MODE", help="none, registries, allowlist or internet.")
    ] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST", help="A domain, address or range to allow. May be repeated."),
    ] = None,
    memory_mib: Annotated[int | None, typer.Option(help="Memory in MiB.")] = None,
    cpu_millis: Annotated[int | None, typer.Option(help="1000 is one CPU.")] = None,
    disk_gib: Annotated[int | None, typer.Option(help="Disk size in GiB.")] = None,
    idle_policy: Annotated[str | None, typer.Option(help="adaptive, never or fixed:SECONDS.")] = None,
    elastic: Elastic = None,
    held_mib: HeldMib = None,
    session: Annotated[
        bool, typer.Option("--session", help="Delete it once it has been idle for a while.")
    ] = False,
    like: Annotated[
        str | None, typer.Option(metavar="KEY", help="Take another workspace's configuration.")
    ] = None,
    file_first: Annotated[
        bool,
        typer.Option("--file-first", help="Keep only /home/user, and run each command in a fresh machine."),
    ] = False,
    volume: Annotated[
        list[str] | None, typer.Option(metavar="NAME:PATH[:ro]", help="May be repeated.")
    ] = None,
    secret: Annotated[list[str] | None, typer.Option(metavar="NAME", help="May be repeated.")] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="NAME=VALUE", help="A template input. May be repeated."),
    ] = None,
    computer_use: Annotated[bool, typer.Option("--computer-use", help="Switch its desktop on.")] = False,
    labels: Labels = None,
    as_json: Json = False,
) -> None:
    """Create the workspace of a key, or find it as it was left."""
    from keyvm.mcp.shell.flags import absolute_image, parse_egress, parse_mount

    with connect(as_json) as client:
        workspace = client.open(
            key,
            template=template,
            image=image and absolute_image(image),
            mounts=[parse_mount(text) for text in mount] if mount else None,
            egress=parse_egress(network, allow or []),
            memory_mib=memory_mib,
            cpu_millis=cpu_millis,
            disk_gib=disk_gib,
            allocation_mode=allocation_mode(elastic),
            memory_mib_held=held_mib,
            lifetime="session" if session else None,
            like=like,
            mode="file_first" if file_first else None,
            volumes=volumes.parse_volumes(volume) if volume else None,
            secrets=secret or None,
            inputs=parse_pairs("--input", inputs),
            computer_use=computer_use or None,
            idle_policy=idle_policy,
            labels=parse_pairs("--label", labels),
        )
        show(workspace, "Created" if workspace.created else "Opened", as_json)
    if (startup := workspace.view.startup) and startup.state == "failed":
        tell(f"{printable(startup.message or '')} The workspace runs; opening it again repeats that step.")
        for line in (startup.output_tail or "").splitlines():
            tell(f"| {printable(line)}")
        raise typer.Exit(1)


@app.command("ls")
def list_workspaces(
    prefix: Annotated[str | None, typer.Argument(help="Only keys that start with this.")] = None,
    state: Annotated[str | None, typer.Option(help="Only those in this state.")] = None,
    labels: Labels = None,
    deleted: Annotated[bool, typer.Option("--deleted", help="Also list deleted workspaces.")] = False,
    as_json: Json = False,
) -> None:
    """List workspaces, without waking any."""
    views: list[WorkspaceView] = []
    cursor = None
    wanted = parse_pairs("--label", labels)
    with connect(as_json) as client:
        while True:
            page = client.list_workspaces(
                prefix=prefix,
                state=state,
                labels=wanted,
                lifetime="any",
                include_deleted=deleted,
                limit=200,
                cursor=cursor,
            )
            views += page.data
            if not (cursor := page.next_cursor):
                break
    if as_json:
        print_models(views)
    else:
        _print_table(views)


def _print_table(views: list["WorkspaceView"]) -> None:
    def row(view: "WorkspaceView") -> tuple[str, ...]:
        is_parked = view.residency in ("frozen", "hibernated")
        state = f"{view.observed_state} ({view.residency})" if is_parked else view.observed_state
        return (
            view.workspace_key,
            f"file-first (revision {view.tree_revision})"
            if view.mode == "file_first" and not view.deleted_at
            else state,
            view.image
            or view.template.slug + (f"@{view.template.version}" if view.template.version_id else ""),
            f"{view.caps.memory_mib} MiB",
            when(view.created_at),
        )

    print_table(("KEY", "STATE", "TEMPLATE", "MEMORY", "CREATED"), map(row, views))


app.command("exec")(execute)
app.command()(follow)
app.command()(cancel)
app.command()(desktop.view)
app.command()(desktop.screenshot)
app.command("cp")(copy)


@app.command()
def suspend(
    key: Key,
    durable: Annotated[
        bool, typer.Option("--durable", help="Wait until it would survive a power cut.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Give up its processes if they cannot be saved.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Save a workspace's memory and processes, and stop it."""
    with connect(as_json) as client:
        workspace = client.get(key)
        workspace.suspend(durable=durable, force=force)
        show(workspace, "Suspended", as_json)


@app.command()
def resume(key: Key, as_json: Json = False) -> None:
    """Start a suspended workspace where it left off."""
    with connect(as_json) as client:
        workspace = client.get(key)
        show(workspace, "Resumed" if workspace.resume() else "Already running:", as_json)


@app.command()
def fork(
    key: Key,
    new_keys: Annotated[
        list[str], typer.Argument(help="The copy's key. Several keys get copies of the same instant.")
    ],
    labels: Labels = None,
    as_json: Json = False,
) -> None:
    """Copy a workspace with its files, memory and processes."""
    with connect(as_json) as client:
        source = client.get(key)
        given = parse_pairs("--label", labels)
        if len(new_keys) == 1:
            show(source.fork(new_keys[0], labels=given), f"Forked {key} to", as_json)
        elif as_json:
            print_json([one.view.model_dump(mode="json") for one in source.fork_many(new_keys, labels=given)])
        else:
            for one in source.fork_many(new_keys, labels=given):
                show(one, f"Forked {key} to", as_json)


@app.command("rm")
def remove(key: Key, as_json: Json = False) -> None:
    """Delete a workspace and its files for good."""
    with connect(as_json) as client:
        workspace = client.get(key)
        workspace.delete()
        show(workspace, "Deleted", as_json)


for command in (
    link,
    code.code,
    code.contexts,
    watching.commands,
    watching.logs,
    watching.watch,
    watching.stats,
    terminal.shell,
    terminal.ps,
    terminal.kill,
    ports.expose,
    ports.ports,
    ports.unexpose,
    ports.forward,
    workspace_state.checkpoint,
    workspace_state.checkpoints,
    workspace_state.rollback,
    workspace_state.reset,
    workspace_state.resize,
    workspace_state.upgrade,
    workspace_state.changes,
    workspace_state.keepalive,
    volumes.attach,
    volumes.detach,
    revisions.revisions,
    revisions.diff,
    revisions.restore,
    templates.save,
):
    app.command()(command)
app.command("secrets")(secrets.bind)
app.command("set")(workspace_state.set_policies)
