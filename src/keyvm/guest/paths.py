"""Paths, file descriptions and file errors, as /v1 shows them."""

import errno
import hashlib
import io
import os
import stat

from keyvm.protocol.messages import Fields, RefusalError
from keyvm.protocol.paths import as_text

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
_LATEST_TIME = 253402300799  # The end of the year 9999.


def describe(path: str, status: os.stat_result) -> Fields:
    return {
        "path": as_text(path),
        "name": as_text(os.path.basename(path)),
        "type": _TYPES.get(stat.S_IFMT(status.st_mode), "other"),
        "size": status.st_size,
        "mode": f"{stat.S_IMODE(status.st_mode):04o}",
        "uid": status.st_uid,
        "gid": status.st_gid,
        "modified_at": min(max(status.st_mtime, 0), _LATEST_TIME),
    }


def require_regular(path: str, status: os.stat_result) -> None:
    """Refuse all but a regular file, since a pipe or a device could block for ever or never end."""
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(status.st_mode):
        raise RefusalError(
            "conflict", "not_a_regular_file", f"{as_text(path)} is not a regular file.", "Use a command."
        )


def open_regular(path: str) -> io.BufferedReader:
    require_regular(path, os.stat(path))
    return open(path, "rb")


def revision_of(path: str) -> str:
    with open_regular(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
