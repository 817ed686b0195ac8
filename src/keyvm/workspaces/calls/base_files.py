"""The files of a template or an image, as the host reads them from the base's archive."""

import functools
import hashlib
import io
import stat
import tarfile
from pathlib import Path
from typing import NamedTuple

from keyvm.protocol.layers import raw

_TAR_TYPES = {tarfile.DIRTYPE: stat.S_IFDIR, tarfile.SYMTYPE: stat.S_IFLNK}


class BaseFile(NamedTuple):
    path: bytes
    mode: int
    uid: int
    gid: int
    size: int
    modified: int
    target: bytes | None
    # The file's header is at this place in the archive.
    offset: int


@functools.lru_cache(maxsize=1)
def list_base(archive: Path) -> list[BaseFile]:
    """Return every entry, in the order of its path's bytes."""
    files: dict[bytes, BaseFile] = {}
    with tarfile.open(archive, "r:", encoding="utf-8") as members:
        while member := members.next():
            members.members.clear()  # type: ignore[attr-defined]
            path, linked = (
                b"/" + raw(name).removeprefix(b"./").strip(b"/") for name in (member.name, member.linkname)
            )
            mode = member.mode & 0o7777 | (stat.S_IFREG if member.isreg() else _TAR_TYPES.get(member.type, 0))
            target = raw(member.linkname) if member.issym() else None
            files[path] = BaseFile(
                path, mode, member.uid, member.gid, member.size, int(member.mtime), target, member.offset
            )
            if member.islnk() and linked in files:
                files[path] = files[linked]._replace(path=path)
    return sorted(file for file in files.values() if file.path not in (b"/", b"/."))


def hash_of(archive: Path, file: BaseFile) -> str:
    with archive.open("rb") as whole:
        whole.seek(file.offset)
        with tarfile.open(fileobj=whole, mode="r:") as members:
            member = members.next()
            content = member and members.extractfile(member)
            assert isinstance(content, io.BufferedReader)
            return hashlib.file_digest(content, "sha256").hexdigest()
