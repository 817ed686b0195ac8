"""`keyvm ws cp`: one file into or out of a workspace."""

import os
import posixpath
import stat
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from keyvm.cli.output import Json, connect, print_json
from keyvm.common.errors import KeyvmError

if TYPE_CHECKING:
    from keyvm.client import Workspace


class _Remote(NamedTuple):
    key: str
    path: str


def _remote(place: str, key: str | None) -> _Remote | None:
    if key is not None:
        return _Remote(key, place[1:] or ".") if place.startswith(":") else None
    named, colon, path = place.partition(":")
    if not colon or os.path.isabs(place) or place.startswith(("./", "../")):
        return None
    return _Remote(named, path or ".")


def copy(
    source: Annotated[str, typer.Argument(help="A local file, or KEY:PATH.")],
    target: Annotated[str, typer.Argument(help="KEY:PATH, or a local path. It may be a folder.")],
    key: Annotated[str | None, typer.Option(help="Name the key here, and write its side as :PATH.")] = None,
    as_json: Json = False,
) -> None:
    """Copy a file into or out of a workspace."""
    remote_source = _remote(source, key)
    remote_target = _remote(target, key)
    remote = remote_source or remote_target
    if not remote or (remote_source and remote_target):
        raise typer.BadParameter(
            "Exactly one side must be KEY:PATH. Start a local path that has a colon with ./"
        )
    with connect(as_json) as client:
        workspace = client.get(remote.key)
        try:
            if remote_source:
                written, size = _download(workspace, remote.path, target)
            else:
                written, size = _upload(workspace, Path(source), remote.path)
        except OSError as error:
            raise KeyvmError(
                "bad_request",
                f"{error.strerror}: {target if remote_source else source}.",
                reason="local_file",
                hint="Check the local path. To copy a folder, pipe tar through `keyvm ws exec`.",
            ) from error
    if as_json:
        print_json({"path": written, "bytes": size})
    else:
        print(f"Copied {size} bytes to {written}")


def _download(workspace: "Workspace", path: str, target: str) -> tuple[str, int]:
    if target.endswith(("/", os.sep)) or os.path.isdir(target):
        target = os.path.join(target, posixpath.basename(path))
    return target, workspace.files.download(path, target)


def _upload(workspace: "Workspace", source: Path, path: str) -> tuple[str, int]:
    mode = f"{stat.S_IMODE(source.stat().st_mode) & 0o777:04o}"
    if path.endswith("/") or _is_folder(workspace, path):
        path = posixpath.join(path, source.name)
    written = workspace.files.upload(source, path, mode=mode)
    return written.path, written.bytes_written


def _is_folder(workspace: "Workspace", path: str) -> bool:
    try:
        return workspace.files.stat(path).type == "directory"
    except KeyvmError as error:
        if error.reason != "path_not_found":
            raise
        return False
