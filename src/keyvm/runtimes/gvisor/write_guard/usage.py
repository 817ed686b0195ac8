"""Measuring what a machine's files take on the host."""

import os
import stat
from collections.abc import Iterator

from keyvm.runtimes.gvisor.paths import UPPER_IN_JAIL
from keyvm.runtimes.gvisor.write_guard.kernel import Kernel

BLOCK = 4096


def find(folder: str, *expression: str) -> Iterator[bytes]:
    """Yield the entries that find(1) prints, each of which ends in a zero byte. It copes with any depth."""
    reader, writer = os.pipe()
    streams = [(os.POSIX_SPAWN_DUP2, writer, 1), (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
    with open(reader, "rb", buffering=0) as output:
        try:
            pid = os.posix_spawnp(
                "find", ["find", folder, "-xdev", *expression], os.environ, file_actions=streams
            )
        finally:
            os.close(writer)
        rest = b""
        while more := output.read(1 << 16):
            *entries, rest = (rest + more).split(b"\0")
            yield from entries
    os.waitpid(pid, 0)


def used_bytes(kernel: Kernel) -> int:
    """Return the bytes in use. Every file counts as one block at least, which also limits their number."""
    total = 0
    linked: dict[int, int] = {}
    for entry in find(kernel.jail + UPPER_IN_JAIL, "-printf", r"%y %b %n %i\0"):
        kind, blocks, links, inode = entry.split()
        size = max(int(blocks) * 512, BLOCK)
        if kind == b"d" or links == b"1":
            total += size
        else:
            linked[int(inode)] = size
    # This comes second, so that it has the files that were deleted before `find` reached them.
    for _, status in kernel.open_files():
        if status.st_dev == kernel.disk_device and stat.S_ISREG(status.st_mode) and not status.st_nlink:
            linked[status.st_ino] = status.st_blocks * 512
    return max(total + sum(linked.values()), BLOCK)
