"""Finding what has changed since a mark, and sending that."""

import asyncio
import collections
import errno
import os
import stat
import tarfile
from collections.abc import Iterator

from keyvm.guest.layers.channel import Channel
from keyvm.guest.layers.conflicts import Facts, fingerprints
from keyvm.guest.layers.holes import data_runs
from keyvm.guest.layers.open_files import Tracker
from keyvm.guest.root_disk import mount_points
from keyvm.protocol import layers, methods
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Fields, Message, Request
from keyvm.protocol.paths import as_text

# Each machine has its own version of these paths.
_OWN = ("/etc/hostname", "/etc/hosts", "/etc/machine-id", "/etc/resolv.conf", "/var/lib/keyvm")
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
    stat.S_IFCHR: tarfile.CHRTYPE,
    stat.S_IFBLK: tarfile.BLKTYPE,
}
Stamp = tuple[Facts, int, int]
Found = dict[str, os.stat_result]


def _stamp(status: os.stat_result) -> Stamp:
    """Include the inode, since renaming a folder can put another file with the same times at a path."""
    return Facts.of(status), status.st_ino, status.st_ctime_ns


def _inode(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _walk(left_out: set[str]) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each folder before its content. Leave out sockets, which mean nothing without their process."""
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


def _xattrs(path: str) -> dict[str, bytes]:
    try:
        names = os.listxattr(path, follow_symlinks=False)
        return {name: os.getxattr(path, name, follow_symlinks=False) for name in names}
    except OSError as error:
        if error.errno == errno.ENOTSUP:
            return {}
        raise


def _header(path: str, status: os.stat_result) -> tarfile.TarInfo:
    header = tarfile.TarInfo(path[1:])
    header.type = _TYPES[stat.S_IFMT(status.st_mode)]
    header.mode = stat.S_IMODE(status.st_mode)
    header.uid = status.st_uid
    header.gid = status.st_gid
    header.pax_headers = {"atime": layers.time_header(status.st_atime_ns), layers.HAS_ALL_XATTRS: "1"}
    layers.set_mtime(header, status.st_mtime_ns)
    layers.set_xattrs(header, _xattrs(path))
    if header.issym():
        header.linkname = os.readlink(path)
    elif header.ischr() or header.isblk():
        header.devmajor = os.major(status.st_rdev)
        header.devminor = os.minor(status.st_rdev)
    return header


def _deletion(path: str) -> tarfile.TarInfo:
    folder, name = os.path.split(path[1:])
    header = tarfile.TarInfo(os.path.join(folder, layers.WHITEOUT + name))
    header.pax_headers = {layers.IS_DELETION: "1"}
    return header


def _with_fingerprint(header: tarfile.TarInfo, fingerprint: int | None) -> tarfile.TarInfo:
    if fingerprint is not None:
        header.pax_headers = {**header.pax_headers, layers.BEFORE: str(fingerprint)}
    return header


def _send_file(channel: Channel, path: str, header: tarfile.TarInfo) -> int:
    """Return the number of bytes that were sent, which leaves out the holes."""
    with open(path, "rb", buffering=0) as file:
        runs = data_runs(file.fileno(), header.size)
        channel.write(layers.encode_header(header, runs))
        for start, size in layers.chunks_of_runs(runs):
            if len(chunk := os.pread(file.fileno(), size, start)) < size:
                raise OSError(errno.EIO, "The file shrank while it was read", path)
            channel.write(chunk)
    stored = sum(length for _, length in runs)
    channel.write(layers.padding(stored))
    return stored


class Exporter:
    def __init__(self) -> None:
        self._marked: dict[str, Stamp] = {}
        self._tracker = Tracker([])

    def _left_out(self, fields: methods.LayerScope) -> set[str]:
        mounts = set(map(os.fsdecode, mount_points())) - set(fields.get("through", ()))
        return {*_OWN, *mounts, *fields.get("without", ())}

    async def mark(self, request: Request[methods.LayerScope], _: Stream) -> Message:
        self._tracker = Tracker(request.fields.get("open_files", []))
        found = _walk(self._left_out(request.fields))
        self._marked = await asyncio.to_thread(lambda: {path: _stamp(status) for path, status in found})
        return Message({})

    async def export(self, request: Request[methods.LayerScope], stream: Stream) -> Message:
        """Send the changes since the mark, or every file without one, and then the counts. Move the mark."""
        left_out = self._left_out(request.fields)
        with_fingerprints = request.fields.get("with_fingerprints", False)
        counts = await asyncio.to_thread(self._write, Channel(stream), left_out, with_fingerprints)
        outermost = (path for path in left_out if not path.startswith(tuple(f"{one}/" for one in left_out)))
        return Message(counts | {"excluded_paths": sorted(map(as_text, outermost))})

    def _deleted(self, found: Found, folders: set[str]) -> list[str]:
        """Return the deleted paths, without those that were inside a deleted folder."""
        return sorted(path for path in self._marked.keys() - found.keys() if os.path.dirname(path) in folders)

    def _changed(self, found: Found, deleted: list[str]) -> set[str]:
        inodes = {
            _inode(status) for path, status in found.items() if self._marked.get(path) != _stamp(status)
        }
        # A file is applied as a new one, so each of its names has to be linked to it again.
        changed = {path for path, status in found.items() if _inode(status) in inodes}
        # Applying an entry moves the times of its folder, which are then set back.
        return changed | set(map(os.path.dirname, [*changed, *deleted]))

    def _write(self, channel: Channel, left_out: set[str], with_fingerprints: bool) -> Fields:
        found = dict(_walk(left_out))
        folders = {"/", *(path for path, status in found.items() if stat.S_ISDIR(status.st_mode))}
        deleted = self._deleted(found, folders)
        changed = self._changed(found, deleted)
        replaced = self._marked.keys() - (found.keys() - changed) if with_fingerprints else ()
        before = fingerprints({path: self._marked[path][0] for path in replaced}, folders)
        if open_files := self._tracker.finish({path: found[path] for path in changed & found.keys()}):
            channel.write(tarfile.TarInfo.create_pax_global_header({layers.OPEN_FILES: open_files}))
        counts = collections.Counter(removed=len(deleted))
        first_names: dict[tuple[int, int], str] = {}
        for path in deleted:
            channel.write(layers.encode_header(_with_fingerprint(_deletion(path), before.get(path))))
        for path, status in found.items():
            if path not in changed:
                continue
            header = _with_fingerprint(_header(path, status), before.get(path))
            counts["written_dirs" if header.isdir() else "written_files"] += 1
            if not header.isdir() and first_names.setdefault(_inode(status), path) != path:
                header.type = tarfile.LNKTYPE
                header.linkname = first_names[_inode(status)][1:]
            if header.isreg() and status.st_size:
                header.size = status.st_size
                counts["written_bytes"] += _send_file(channel, path, header)
            else:
                channel.write(layers.encode_header(header))
        channel.write(layers.END_OF_ARCHIVE)
        channel.flush()
        self._marked = {path: _stamp(status) for path, status in found.items()}
        return dict(counts)


_EXPORTER = Exporter()
mark = _EXPORTER.mark
export = _EXPORTER.export
