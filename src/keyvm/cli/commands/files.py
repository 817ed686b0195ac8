"""`keyvm ws cp` and `link`: files into and out of a workspace."""

import contextlib
import os
import posixpath
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from keyvm.cli.options import Key
from keyvm.cli.output import Json, connect, in_units, print_json, print_result
from keyvm.common.errors import KeyvmError

if TYPE_CHECKING:
    from keyvm.client import Workspace
    from keyvm.client.folders import OnProgress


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
    source: Annotated[str, typer.Argument(help="A local path, or KEY:PATH.")],
    target: Annotated[str, typer.Argument(help="KEY:PATH, or a local path. It may be a folder.")],
    key: Annotated[str | None, typer.Option(help="Name the key here, and write its side as :PATH.")] = None,
    recursive: Annotated[
        bool, typer.Option("--recursive", "-r", help="Copy a folder, as cp -r does.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Copy a file or a folder into or out of a workspace."""
    remote_source = _remote(source, key)
    remote_target = _remote(target, key)
    remote = remote_source or remote_target
    if not remote or (remote_source and remote_target):
        raise typer.BadParameter(
            "Exactly one side must be KEY:PATH. Start a local path that has a colon with ./"
        )
    with connect(as_json) as client:
        workspace = client.get(remote.key)
        is_folder = _is_folder(workspace, remote.path) if remote_source else os.path.isdir(source)
        if is_folder and not recursive:
            raise KeyvmError(
                "bad_request", f"{source} is a folder.", reason="is_a_directory", hint="Add -r to copy it."
            )
        try:
            with _progress_shown() as show:
                if remote_source:
                    written, size = _download(workspace, remote.path, target, show)
                else:
                    written, size = _upload(workspace, source, remote.path, show)
        except OSError as error:
            raise KeyvmError(
                "bad_request",
                f"{error.strerror}: {target if remote_source else source}.",
                reason="local_file",
                hint="Check the local path.",
            ) from error
    if as_json:
        print_json({"path": written, "bytes": size})
    else:
        print(f"Copied {size} bytes to {written}")


@contextlib.contextmanager
def _progress_shown() -> Iterator["OnProgress"]:
    from rich.console import Console

    with Console(stderr=True).status("Copying") as status:
        yield lambda done: status.update(
            f"Copied {in_units(done.bytes)}" + f" in {done.files} files" * bool(done.files)
        )


def _name_inside(source: str) -> str:
    """Return the name under which the source goes into a folder. As for cp, `FOLDER/.` means its content."""
    name = posixpath.basename(source.replace(os.sep, "/").rstrip("/"))
    return "" if name in (".", "..", "~") else name


def _download(workspace: "Workspace", path: str, target: str, show: "OnProgress") -> tuple[str, int]:
    if target.endswith(("/", os.sep)) or os.path.isdir(target):
        target = os.path.join(target, _name_inside(path))
        if os.path.islink(target):
            # An earlier copy from the guest may have put it there.
            message = f"{target} is a link, and the copy would be written where it leads."
            raise KeyvmError(
                "conflict", message, reason="unsafe_archive", hint="Remove it, or name that place."
            )
    return target, workspace.files.download(path, target, on_progress=show)


def _upload(workspace: "Workspace", source: str, path: str, show: "OnProgress") -> tuple[str, int]:
    mode = None if os.path.isdir(source) else f"{stat.S_IMODE(os.stat(source).st_mode) & 0o777:04o}"
    if path.endswith("/") or _is_folder(workspace, path):
        path = posixpath.join(path, _name_inside(source))
    written = workspace.files.upload(source, path, mode=mode, on_progress=show)
    return written.path, written.bytes_written


def link(
    key: Key,
    path: Annotated[str, typer.Argument(help="A file of the workspace.")],
    upload: Annotated[bool, typer.Option("--upload", help="Make a link to PUT the file to.")] = False,
    ttl_seconds: Annotated[
        int | None, typer.Option(help="How long the link works. Default: an hour.")
    ] = None,
    max_bytes: Annotated[int | None, typer.Option(help="The most that an upload may have.")] = None,
    as_json: Json = False,
) -> None:
    """Print a link with which anyone can download, or upload, one file."""
    with connect(as_json) as client:
        made = client.get(key).files.link(path, upload=upload, ttl_seconds=ttl_seconds, max_bytes=max_bytes)
    print_result(made, as_json, made.url)


def _is_folder(workspace: "Workspace", path: str) -> bool:
    try:
        return workspace.files.stat(path).type == "directory"
    except KeyvmError as error:
        if error.reason != "path_not_found":
            raise
        return False
