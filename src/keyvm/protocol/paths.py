"""Paths and file errors, the same in a guest and in a file-first workspace's tree."""

import errno
import posixpath
import re

from keyvm.protocol.messages import RefusalError

# A base that has named pipes lists their paths in this file, each followed by a NUL.
PIPES_FILE = "/var/lib/keyvm/pipes"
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
_SPELLED_BYTE = re.compile("\ufffd([89A-F][0-9A-F])".encode())
_NEEDS_SPELLING = re.compile("[\udc80-\udcff]|\ufffd(?=[89A-F][0-9A-F])")


def resolve(path: str, home: str) -> str:
    """Make a path absolute. `..` is left to the kernel, which knows about links."""
    if path == "~" or path.startswith("~/"):
        path = path[2:]
    parts = posixpath.join(home, path).split("/")
    return "/" + "/".join(part for part in parts if part not in ("", "."))


def as_text(name: str | bytes) -> str:
    """Spell a file's name as valid Unicode, in a way that no other name is spelled.

    A byte that is not UTF-8 becomes U+FFFD and two hexadecimal digits. A real U+FFFD that happens to be
    followed by such digits is spelled as its three bytes.
    """

    def spell(found: re.Match[str]) -> str:
        return "".join(f"\ufffd{byte:02X}" for byte in found[0].encode(errors="surrogateescape"))

    return _NEEDS_SPELLING.sub(
        spell, name if isinstance(name, str) else name.decode(errors="surrogateescape")
    )


def from_text(text: str) -> str:
    """Return the name that `as_text` spells so, in the form that Python's file functions take."""
    name = _SPELLED_BYTE.sub(lambda found: bytes([int(found[1], 16)]), text.encode())
    return name.decode(errors="surrogateescape")


def holds_mount(path: str, mount_point: str) -> RefusalError:
    where = "is a mount point" if path == mount_point else f"holds the mount point {as_text(mount_point)}"
    return RefusalError(
        "conflict",
        "mount_point",
        f"{as_text(path)} {where}, so it cannot be deleted. Nothing was changed.",
        "Delete the entries in it one by one, or detach or unmount it first.",
        mount_point=as_text(mount_point),
    )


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
