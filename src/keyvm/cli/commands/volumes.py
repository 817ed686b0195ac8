"""`keyvm volume`, and `keyvm ws attach` and `detach`."""

import re
from typing import Annotated

import typer

from keyvm.cli.options import Key
from keyvm.cli.output import Json, connect, in_units, print_list, print_result, show, when

app = typer.Typer(no_args_is_help=True, help="Folders that several workspaces share.")
Name = Annotated[str, typer.Argument(help="The volume's name.")]


def parse_volumes(texts: list[str]) -> dict[str, dict[str, str]]:
    volumes = {}
    for text in texts:
        parts = re.fullmatch(r"([^:]+):(/.*?)(?::(ro|rw))?", text.strip(), re.IGNORECASE)
        if not parts or parts[2] in volumes:
            raise typer.BadParameter(
                "Write it as data:/data or data:/data:ro, each path once.", param_hint="NAME:PATH"
            )
        volumes[parts[2]] = {"name": parts[1], "mode": (parts[3] or "rw").lower()}
    return volumes


@app.command("open")
def open_volume(
    name: Name,
    quota_gib: Annotated[
        int | None, typer.Option(help="How much it may hold. Default for a new one: 1.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Create a volume, or change its quota."""
    with connect(as_json) as client:
        volume = client.volumes.open(name, quota_gib=quota_gib)
    print_result(
        volume, as_json, f"{volume.name} has {in_units(volume.usage.used_bytes)} of {volume.quota_gib} GiB"
    )


@app.command("ls")
def list_volumes(as_json: Json = False) -> None:
    """List the volumes, with their measured use."""
    with connect(as_json) as client:
        found = client.volumes.list(include_org_shared=True)
    rows = (
        (one.name, in_units(one.usage.used_bytes), f"{one.quota_gib} GiB", when(one.created_at))
        for one in found
    )
    print_list(found, as_json, ("NAME", "USED", "QUOTA", "CREATED"), rows)


@app.command("rm")
def remove(
    name: Name,
    force: Annotated[bool, typer.Option("--force", help="Delete it even while it is attached.")] = False,
) -> None:
    """Delete a volume and its files for good."""
    with connect(as_json=False) as client:
        client.volumes.delete(name, force=force)
    print(f"Deleted {name}")


def attach(
    key: Key, volume: Annotated[str, typer.Argument(metavar="NAME:PATH[:ro]")], as_json: Json = False
) -> None:
    """Mount a volume in a workspace."""
    ((path, wanted),) = parse_volumes([volume]).items()
    with connect(as_json) as client:
        (workspace := client.get(key)).attach(wanted["name"], path, mode=wanted["mode"])
        show(workspace, f"Attached {wanted['name']} to", as_json)


def detach(key: Key, name: Name, as_json: Json = False) -> None:
    """Take a volume out of a workspace. Its files stay in the volume."""
    with connect(as_json) as client:
        (workspace := client.get(key)).detach(name)
        show(workspace, f"Detached {name} from", as_json)
