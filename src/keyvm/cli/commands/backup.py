"""`keyvm export`, `keyvm import` and `keyvm backup`."""

from pathlib import Path
from typing import Annotated

import typer

from keyvm.cli.options import Key
from keyvm.cli.output import Json, connect, in_units, print_json, print_result, tell


def export(
    key: Key, file: Annotated[Path, typer.Argument(help="A new file.")], as_json: Json = False
) -> None:
    """Write a workspace, with its memory and checkpoints, to a file. It stays here too."""
    with connect(as_json) as client:
        written = client.export_workspace(key, file)
    print_result(written, as_json, f"Exported {key} to {written.path}, {in_units(written.bytes)}")


def import_workspace(
    file: Annotated[Path, typer.Argument(help="A file from `keyvm export`, made by someone you trust.")],
    key: Annotated[str | None, typer.Option(help="Use this key in place of the exported one.")] = None,
    as_json: Json = False,
) -> None:
    """Create a workspace from an export. Its processes resume at the first call."""
    with connect(as_json) as client:
        imported = client.import_workspace(file, key=key)
    if as_json:
        return print_json(imported.model_dump(mode="json"))
    if imported.left_out:
        tell(f"It comes without {', '.join(imported.left_out)}.")
    return print(f"Imported {imported.workspace.workspace_key}")


def backup(folder: Annotated[Path, typer.Argument(help="A new folder.")], as_json: Json = False) -> None:
    """Copy the home while its workspaces run. To restore it, use the copy as KEYVM_HOME."""
    with connect(as_json) as client:
        written = client.backup(folder)
    print_result(written, as_json, f"Backed up to {written.path}, {in_units(written.bytes)}")
