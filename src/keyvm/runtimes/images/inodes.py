"""Giving the inodes of a new ext4 image what mke2fs does not take from a tar file.

mke2fs keeps whole seconds from 1970 to 2038, and no extended attribute but capabilities. debugfs sets the
rest. It is told inode numbers, since its commands cannot hold every name.
"""

import re
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from keyvm.common.errors import KeyvmError
from keyvm.protocol import layers
from keyvm.runtimes.host.jail import jail_command
from keyvm.runtimes.images.oci import refusals
from keyvm.runtimes.images.oci.tree import split
from keyvm.runtimes.images.oci.worker import serve

_ROOT_INODE = 2
_BILLION = 1_000_000_000
# debugfs repeats each command, and `ls -p` then prints /INODE/MODE/UID/GID/NAME/SIZE/ for each entry.
_LISTED = re.compile(rb"debugfs: ls -p <(\d+)>\n|/(\d+)/\d+/-?\d+/-?\d+/([^/]*)/\d*/\n")
Parts = tuple[bytes, ...]


def _has_plain_time(nanoseconds: int) -> bool:
    return nanoseconds % _BILLION == 0 and 0 <= nanoseconds < _BILLION << 31


def needs_more(member: tarfile.TarInfo) -> bool:
    """Tell whether mke2fs alone would lose something of this entry."""
    has_xattrs = bool(layers.xattrs_of(member).keys() - {layers.CAPABILITIES})
    return not member.islnk() and (has_xattrs or not _has_plain_time(layers.time_of(member)))


def members_of(archive: Path) -> Iterator[tarfile.TarInfo]:
    with tarfile.open(archive, "r:", encoding="utf-8") as entries:
        while member := entries.next():
            entries.members.clear()  # type: ignore[attr-defined]
            yield member


class _Debugfs:
    def __init__(self, tools: Path, image: Path, scratch: Path) -> None:
        self._scratch = scratch
        self._jail = jail_command(tools, readable={"/scratch": scratch}, writable={"/image": image})
        self._value_files: dict[bytes, int] = {}

    def run(self, commands: Iterable[bytes]) -> bytes:
        with (self._scratch / "commands").open("wb") as file:
            file.writelines(command + b"\n" for command in commands)
        argv = [*self._jail, "--die-with-parent", "--", "debugfs", "-w", "-f", "/scratch/commands", "/image"]
        ended = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True)
        # Its exit code ignores a command that fails, and its first line is its version.
        complaints = ended.stderr.decode(errors="replace").splitlines()
        if ended.returncode or complaints[1:]:
            message = f"debugfs failed: {refusals.printable(' '.join(complaints[:3]))}"
            hint = (
                "Check that the host's disk has room, and that no file has over 4 KB of extended attributes."
            )
            raise KeyvmError("dependency_unavailable", message, reason="tool_failed", hint=hint)
        return ended.stdout

    def find_inodes(self, paths: set[Parts]) -> dict[Parts, int]:
        """Descend through the image one level at a time."""
        folders = {path[:depth] for path in paths for depth in range(len(path))}
        inodes: dict[Parts, int] = {(): _ROOT_INODE}
        level: dict[int, Parts] = {_ROOT_INODE: ()}
        while level:
            below: dict[int, Parts] = {}
            folder: Parts = ()
            for listed in _LISTED.finditer(self.run(b"ls -p <%d>" % inode for inode in level)):
                if listed[1]:
                    folder = level[int(listed[1])]
                # An entry that is not in use has the inode 0.
                elif inode := int(listed[2]):
                    inodes[path := (*folder, listed[3])] = inode
                    if path in folders:
                        below[inode] = path
            level = below
        return inodes

    def commands_for(self, inode: int, member: tarfile.TarInfo) -> Iterator[bytes]:
        seconds, nanoseconds = divmod(layers.time_of(member), _BILLION)
        # ext4 has 32 signed bits for the seconds, and counts their overflows below the nanoseconds.
        overflows = (seconds + (1 << 31)) >> 32
        yield b"set_inode_field <%d> mtime_lo %d" % (inode, seconds & 0xFFFF_FFFF)
        yield b"set_inode_field <%d> mtime_extra %d" % (inode, nanoseconds << 2 | overflows)
        for name, value in layers.xattrs_of(member).items():
            if value not in self._value_files:
                self._value_files[value] = len(self._value_files)
                (self._scratch / str(self._value_files[value])).write_bytes(value)
            quoted = layers.raw(name).replace(b'"', b'""')
            yield b'ea_set -f /scratch/%d <%d> "%s"' % (self._value_files[value], inode, quoted)


def _path_of(member: tarfile.TarInfo) -> Parts:
    return tuple(split(layers.raw(member.name)))


def _complete(tools: Path, archive: Path, image: Path, scratch: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        debugfs = _Debugfs(tools, image, Path(folder))
        inodes = debugfs.find_inodes({_path_of(one) for one in members_of(archive) if needs_more(one)})
        debugfs.run(
            command
            for member in members_of(archive)
            if needs_more(member)
            for command in debugfs.commands_for(inodes[_path_of(member)], member)
        )
    return {}


if __name__ == "__main__":
    serve(lambda *paths: _complete(*map(Path, paths)))
