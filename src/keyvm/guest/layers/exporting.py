"""Finding what has changed since a mark, and sending that."""

import asyncio
import collections
import contextlib
import os
import stat
import tarfile
from collections.abc import Iterator
from typing import IO, cast

from keyvm.guest.layers.format import CAPABILITIES, CHUNK_BYTES, IS_DELETION, WHITEOUT, XATTR, Pipe
from keyvm.guest.walking import mount_points
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Fields, Message

# Each machine has its own.
_OWN = ("/etc/hostname", "/etc/hosts", "/etc/machine-id", "/etc/resolv.conf", "/var/lib/keyvm")
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}
Stamp = tuple[int, ...]


def _stamp(status: os.stat_result) -> Stamp:
    """With the inode, since renaming a folder can put another file of the same size and times at a path."""
    content = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return status.st_mode, status.st_uid, status.st_gid, *(() if stat.S_ISDIR(status.st_mode) else content)


def _walk(left_out: set[str]) -> Iterator[tuple[str, os.stat_result]]:
    """Every folder comes before its content. Sockets and devices mean nothing elsewhere."""
    folders = ["/"]
    while folders:
        with os.scandir(folders.pop()) as entries:
            for entry in sorted(entries, key=lambda one: one.name):
                if entry.path not in left_out:
                    status = entry.stat(follow_symlinks=False)
                    if stat.S_IFMT(status.st_mode) in _TYPES:
                        yield entry.path, status
                    if stat.S_ISDIR(status.st_mode):
                        folders.append(entry.path)


def _header(path: str, status: os.stat_result) -> tarfile.TarInfo:
    header = tarfile.TarInfo(path[1:])
    header.type, header.mode = _TYPES[stat.S_IFMT(status.st_mode)], stat.S_IMODE(status.st_mode)
    header.uid, header.gid, header.mtime = status.st_uid, status.st_gid, status.st_mtime
    if header.issym():
        header.linkname = os.readlink(path)
    elif header.isreg() and status.st_mode & 0o111:
        with contextlib.suppress(OSError):
            header.pax_headers = {XATTR + CAPABILITIES: os.fsdecode(os.getxattr(path, CAPABILITIES))}
    return header


def _deletion(path: str) -> tarfile.TarInfo:
    folder, name = os.path.split(path[1:])
    header = tarfile.TarInfo(os.path.join(folder, WHITEOUT + name))
    header.pax_headers = {IS_DELETION: "1"}
    return header


class Exporter:
    def __init__(self) -> None:
        self._marked: dict[str, Stamp] = {}

    def _left_out(self, fields: Fields) -> set[str]:
        mounts = set(map(os.fsdecode, mount_points())) - set(fields.get("through", ()))
        return {*_OWN, *mounts, *fields.get("without", ())}

    async def mark(self, request: Message, _: Stream) -> Message:
        found = _walk(self._left_out(request.fields))
        self._marked = await asyncio.to_thread(lambda: {path: _stamp(status) for path, status in found})
        return Message({})

    async def export(self, request: Message, stream: Stream) -> Message:
        """The tar file in chunks, then its counts. It moves the mark; without one, everything is new."""
        left_out = self._left_out(request.fields)
        counts = await asyncio.to_thread(self._write, Pipe(stream), left_out)
        outermost = (path for path in left_out if not path.startswith(tuple(f"{one}/" for one in left_out)))
        return Message(counts | {"excluded_paths": sorted(outermost)})

    def _write(self, pipe: Pipe, left_out: set[str]) -> Fields:
        found, counts = dict(_walk(left_out)), collections.Counter[str]()
        first_names: dict[tuple[int, int], str] = {}
        with tarfile.open(fileobj=cast(IO[bytes], pipe), mode="w|", bufsize=CHUNK_BYTES) as archive:
            archive.copybufsize = CHUNK_BYTES  # type: ignore[attr-defined]
            for path in sorted(self._marked.keys() - found.keys()):
                folder = os.path.dirname(path)
                if folder == "/" or (folder in found and stat.S_ISDIR(found[folder].st_mode)):
                    archive.addfile(_deletion(path))
                    counts["removed"] += 1
            for path, status in found.items():
                if self._marked.get(path) == _stamp(status):
                    continue
                header = _header(path, status)
                counts["written_dirs" if header.isdir() else "written_files"] += 1
                if header.isreg() and status.st_nlink > 1:
                    first = first_names.setdefault((status.st_dev, status.st_ino), header.name)
                    if first != header.name:
                        header.type, header.linkname = tarfile.LNKTYPE, first
                header.size = status.st_size if header.isreg() else 0
                with open(path, "rb") if header.size else contextlib.nullcontext() as content:
                    archive.addfile(header, content)
                counts["written_bytes"] += header.size
                archive.members.clear()  # type: ignore[attr-defined]
        self._marked = {path: _stamp(status) for path, status in found.items()}
        return dict(counts)


_EXPORTER = Exporter()
mark, export = _EXPORTER.mark, _EXPORTER.export
