"""Holding a machine's own layer to the size of its disk.

Each write is counted before it happens, and nothing is subtracted, so the count is never below what the files
take. The files themselves are measured only when the count reaches the size, and for `df`.
"""

import contextlib
import errno
import json
import os
import struct
import threading
import time
from collections.abc import Callable

from keyvm.runtimes.gvisor.write_guard.kernel import Kernel
from keyvm.runtimes.gvisor.write_guard.usage import used_bytes
from keyvm.runtimes.sharing.seccomp import Held

# A rename may still add to a folder on a full disk, since that is how programs clean up.
_RESERVE_BYTES = 16 << 20
# The stored count runs ahead by this much, so that few writes have to change it.
_LEAD_BYTES = 1 << 20
_STORED = struct.Struct("<qq")
_LARGE_BYTES = 64 << 10
_WRITING_SECONDS = 2
# Measuring for `df` takes at most this share of the time, after a first second's worth.
_SHARE_OF_TIME = 0.05
_MOST_CREDIT_SECONDS = 1.0
_PATIENCE_SECONDS = 0.1


class Quota:
    def __init__(
        self, kernel: Kernel, description: str, usage: str, before_measuring: Callable[[], None]
    ) -> None:
        self._kernel = kernel
        self._description = description
        self._before_measuring = before_measuring
        self.size = self._read_size()
        # The count outlives the process, so that a wake need not measure. It is 0 before the first time.
        self._usage = os.open(usage, os.O_RDWR)
        stored = os.read(self._usage, _STORED.size).ljust(_STORED.size, b"\0")
        self._count: int = _STORED.unpack(stored)[0]
        self._least_used: int = _STORED.unpack(stored)[1]
        self._stored_count = self._count
        # This maps each thread of the kernel to its last call and the bytes that the call may add.
        self._granted: dict[int, tuple[Held, int]] = {}
        self._call: Held | None = None
        # The count was too high by this much when the files were last measured for `df`.
        self._excess = 0
        self._measurements = 0
        self._looking: threading.Thread | None = None
        self._credit = _MOST_CREDIT_SECONDS
        self._credited_at = time.monotonic()

    def _read_size(self) -> int:
        """Read the disk's size from the machine's description, which a resize changes while it runs."""
        with open(self._description) as file:
            return int(json.load(file)["blueprint"]["disk_gib"]) << 30

    def _store(self) -> None:
        self._stored_count = self._count + _LEAD_BYTES
        # The host's own disk may be full.
        with contextlib.suppress(OSError):
            os.pwrite(self._usage, _STORED.pack(self._stored_count, self._least_used), 0)

    @property
    def room(self) -> int:
        """Return the bytes that are certainly free. The true figure may be higher."""
        return self.size - self._count

    @property
    def overrun(self) -> int:
        """Return the bytes over the size, apart from any that the disk had before the size was enforced."""
        return self._count - max(self.size, self._least_used)

    def begin(self, call: Held) -> None:
        """Note the call for which `take` grants room from now on."""
        self._call = call
        self._granted.pop(call.thread, None)

    def _unfinished_bytes(self) -> int:
        """Return the bytes of writes under way. Wait for large ones, which could all get the same room."""
        give_up_at = time.monotonic() + _WRITING_SECONDS
        while True:
            self._granted = {
                thread: grant
                for thread, grant in self._granted.items()
                if self._kernel.may_be_inside(grant[0])
            }
            sizes = [size for _, size in self._granted.values()]
            if max(sizes, default=0) < _LARGE_BYTES or time.monotonic() > give_up_at:
                return sum(sizes)
            time.sleep(0.001)

    def measure(self) -> None:
        """Count the files anew. The guest cannot hide any meanwhile, since its renames and writes wait."""
        self._before_measuring()
        self.size = self._read_size()
        self._count = self._unfinished_bytes() + used_bytes(self._kernel)
        self._least_used = min(self._least_used or self._count, self._count)
        self._excess = 0
        self._measurements += 1
        self._store()

    def require_count(self) -> None:
        if not self._count:
            self.measure()

    def add(self, size: int) -> None:
        """Count what has been written already."""
        self._count += size
        if self._count > self._stored_count:
            self._store()

    def take(self, size: int, *, from_reserve: bool = False) -> int:
        """Count what is about to be written. Returns ENOSPC if there is no room for it, or else 0."""
        assert self._call
        needed = size - _RESERVE_BYTES * from_reserve
        if needed > self.room or not self._count:
            self.measure()
            if needed > self.room:
                return errno.ENOSPC
        _, earlier = self._granted.get(self._call.thread, (None, 0))
        self._granted[self._call.thread] = self._call, earlier + size
        self.add(size)
        return 0

    def _look(self) -> None:
        started = time.monotonic()
        count = self._count
        measurements = self._measurements
        used = used_bytes(self._kernel)
        if measurements == self._measurements:
            self._excess = max(count - used, 0)
        self._credit -= time.monotonic() - started

    def space(self) -> tuple[int, int]:
        """Return the size and the free bytes. On a large disk with room to spare, a deletion shows late."""
        self.size = self._read_size()
        now = time.monotonic()
        self._credit = min(self._credit + (now - self._credited_at) * _SHARE_OF_TIME, _MOST_CREDIT_SECONDS)
        self._credited_at = now
        if not self._count or self.room + self._excess < self.size // 16:
            self.measure()
        elif self._credit > 0 and not (self._looking and self._looking.is_alive()):
            self._looking = threading.Thread(target=self._look, daemon=True)
            self._looking.start()
            self._looking.join(_PATIENCE_SECONDS)
        return self.size, max(self.room + self._excess, 0)
