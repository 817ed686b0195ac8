"""Paths and file errors, the same in a guest and in a file-first workspace's tree."""

import errno
import posixpath

from keyvm.protocol.messages import RefusalError

_FULL = ("workspace_disk_full", "disk_full", "Delete files in the workspace and try again.")
_READ_ONLY = ("conflict", "read_only_path", "Write somewhere else.")
_REFUSALS = {
    errno.ENOENT: ("not_found", "path_not_found", "Check the path by listing its folder."),
    errno.ENOTDIR: ("conflict", "not_a_directory", "A part of the path is a file."),
    errno.EISDIR: ("conflict", "is_a_directory", "Name a file, or list the directory."),
    errno.ENOTEMPTY: ("conflict", "directory_not_empty", "Set recursive to delete all that is in it."),
    errno.ENAMETOOLONG: ("validation_failed", "invalid_path", "A name can have 255 bytes."),
    errno.ENOSPC: _FULL,
    errno.EDQUOT: _FULL,
    errno.EROFS: _READ_ONLY,
}


def resolve(path: str, home: str) -> str:
    """`..` is left to the kernel, which knows about links."""
    if path == "~" or path.startswith("~/"):
        path = path[2:]
    parts = posixpath.join(home, path).split("/")
    return "/" + "/".join(part for part in parts if part not in ("", "."))


def as_text(name: str) -> str:
    return name.encode(errors="surrogateescape").decode(errors="replace")


def refusal_for(error: OSError, path: str | None) -> RefusalError:
    code, reason, hint = _REFUSALS.get(
        error.errno or 0, ("conflict", "io_error", "Look at it with a command.")
    )
    message = f"{error.strerror}: {as_text(path)}" if path else as_text(str(error))
    return RefusalError(code, reason, message + ".", hint)


def past_the_end(size: int) -> RefusalError:
    return RefusalError(
        "range_not_satisfiable",
        "offset_past_end",
        f"The file has only {size} bytes.",
        "Use a smaller offset.",
    )
