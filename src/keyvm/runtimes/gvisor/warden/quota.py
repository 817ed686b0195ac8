"""Holding a machine's own layer to the size of its disk.

Each write is counted before it happens, and nothing is subtracted, so the count is never below what the files
take. The files themselves are measured only when the count reaches the size, and for `df`.
"""

import errno
import json
import mmap
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator

from keyvm.runtimes.gvisor.warden.kernel import Kernel

BLOCK = 4096
# A rename may still add to a folder on a full disk, since that is how programs clean up.
_RESERVE_BYTES = 16 << 20
# Measuring for `df` takes at most this share of the time, after a first second's worth.
_SHARE_OF_TIME = 0.05
_MOST_CREDIT_SECONDS = 1.0
_PATIENCE_SECONDS = 0.1


def find(folder: str, *expression: str) -> Iterator[bytes]:
    """Yields the entries that find(1) prints, each of which ends in a zero byte. It copes with any depth."""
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


class Quota:
    def __init__(self, kernel: Kernel, device: int, description: str, upper: str, usage: str) -> None:
        self._kernel = kernel
        self._device = device
        self._description = description
        self._upper = upper
        self.size = self._read_size()
        # These outlive the process, so that a wake need not measure. The first is the count, which is 0 for a
        # disk that was never measured. The second is the least that the files have taken.
        with open(usage, "r+b") as file:
            file.truncate(16)
            self._count = memoryview(mmap.mmap(file.fileno(), 16)).cast("q")
        self.before_measuring: Callable[[], None] = lambda: None
        # How far the count was too high at the last look for `df`.
        self._excess = 0
        self._measurements = 0
        self._looking: threading.Thread | None = None
        self._credit = _MOST_CREDIT_SECONDS
        self._credited_at = time.monotonic()

    def _read_size(self) -> int:
        """A resize changes the machine's description while it runs."""
        with open(self._description) as file:
            return int(json.load(file)["blueprint"]["disk_gib"]) << 30

    @property
    def room(self) -> int:
        """The files may leave more than this, but not less."""
        return self.size - self._count[0]

    @property
    def overrun(self) -> int:
        """A disk that was already too full when its size began to hold is not blamed for that."""
        return self._count[0] - max(self.size, self._count[1])

    def _used_bytes(self) -> int:
        """Counts every file as one block at least, which also limits how many there can be."""
        total = 0
        for entry in find(self._upper, "-printf", r"%y %b %n\0"):
            kind, blocks, links = entry.split()
            total += max(int(blocks) * 512, BLOCK) // (1 if kind == b"d" else int(links))
        deleted = {
            status.st_ino: status.st_blocks * 512
            for _, status in self._kernel.open_files()
            if status.st_dev == self._device and stat.S_ISREG(status.st_mode) and not status.st_nlink
        }
        return max(total + sum(deleted.values()), BLOCK)

    def measure(self) -> None:
        """The guest cannot hide files meanwhile, since its renames and writes wait for the warden."""
        self.before_measuring()
        self.size = self._read_size()
        self._count[0] = self._used_bytes()
        self._count[1] = min(self._count[1] or self._count[0], self._count[0])
        self._excess = 0
        self._measurements += 1

    def require_count(self) -> None:
        if not self._count[0]:
            self.measure()

    def add(self, size: int) -> None:
        """Counts what has been written already."""
        self._count[0] += size

    def take(self, size: int, *, from_reserve: bool = False) -> int:
        """Counts what is about to be written. Returns ENOSPC if there is no room for it, or else 0."""
        self.require_count()
        needed = size - _RESERVE_BYTES * from_reserve
        if needed > self.room:
            self.measure()
            if needed > self.room:
                return errno.ENOSPC
        self._count[0] += size
        return 0

    def _look(self) -> None:
        started = time.monotonic()
        count = self._count[0]
        measurements = self._measurements
        used = self._used_bytes()
        if measurements == self._measurements:
            self._excess = max(count - used, 0)
        self._credit -= time.monotonic() - started

    def space(self) -> tuple[int, int]:
        """Returns the size and the free bytes. On a large disk with room to spare, a deletion shows late."""
        self.size = self._read_size()
        now = time.monotonic()
        self._credit = min(self._credit + (now - self._credited_at) * _SHARE_OF_TIME, _MOST_CREDIT_SECONDS)
        self._credited_at = now
        if not self._count[0] or self.room + self._excess < self.size // 16:
            self.measure()
        elif self._credit > 0 and not (self._looking and self._looking.is_alive()):
            self._looking = threading.Thread(target=self._look, daemon=True)
            self._looking.start()
            self._looking.join(_PATIENCE_SECONDS)
        return self.size, max(self.room + self._excess, 0)
