"""Making appends atomic across all names of a file.

gVisor appends by asking for the size and then writing at that offset, under a lock that covers one name. Two
names of a file, two machines or the host could therefore write at the same offset. The guard sets O_APPEND
on the host's descriptor for that write, and Linux then ignores the offset.
"""

import fcntl
import os

from keyvm.runtimes.gvisor.write_guard.kernel import Kernel


class Appends:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        # This maps each descriptor that is about to append to its file's inode number and size.
        self._announced: dict[int, tuple[int, int]] = {}
        # The guest's descriptors for one name share one of the host's, so the flag must be cleared again.
        self._flagged: set[int] = set()

    def announce(self, descriptor: int) -> None:
        status = self._kernel.stat(descriptor)
        self._announced[descriptor] = status.st_ino, status.st_size

    def before_write(self, descriptor: int, offset: int, status: os.stat_result) -> bool:
        """Set or clear O_APPEND for a write, and tell whether it is an append."""
        inode, size = self._announced.pop(descriptor, (None, 0))
        # An append of nothing is announced too, and the write that follows it may be any other.
        appends = inode == status.st_ino and size <= offset <= max(size, status.st_size)
        if appends or descriptor in self._flagged:
            copy = self._kernel.duplicate(descriptor)
            try:
                flags = fcntl.fcntl(copy, fcntl.F_GETFL)
                fcntl.fcntl(copy, fcntl.F_SETFL, flags | os.O_APPEND if appends else flags & ~os.O_APPEND)
            finally:
                os.close(copy)
            (self._flagged.add if appends else self._flagged.discard)(descriptor)
        return appends
