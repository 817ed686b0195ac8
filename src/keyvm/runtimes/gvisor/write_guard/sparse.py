"""Files with holes, which a guest can fill through a memory mapping without any system call."""

import contextlib
import os
import signal
import threading
import time
from dataclasses import dataclass

from keyvm.runtimes.gvisor.write_guard.kernel import Kernel
from keyvm.runtimes.gvisor.write_guard.quota import Quota

# This far past the disk's size, the processes that write are ended. At _MOST_BYTES, the machine is.
_TOLERATED_BYTES = 16 << 20
_MOST_BYTES = 192 << 20
# No guest can fill holes this fast on one processor.
_FILLED_PER_SECOND = 2 << 30
_SHORTEST_SECONDS = 0.01
_LONGEST_SECONDS = 1.0
_FORGET_SECONDS = 2.0
_MANY_FILES = 256


@dataclass
class _Watched:
    descriptor: int
    blocks: int


class SparseFiles:
    def __init__(self, kernel: Kernel, quota: Quota) -> None:
        self._kernel = kernel
        self._quota = quota
        self._files: dict[int, _Watched] = {}
        self._next_check = 0.0
        self._next_forgetting = 0.0
        self._kept = 0
        self._ending_writers: threading.Thread | None = None

    def watch(self, path: str, status: os.stat_result, *, follows: bool = True) -> None:
        """Start to watch a file. Call this before it gains a hole, or is opened for writing with one."""
        if status.st_ino not in self._files:
            self._quota.require_count()
            if len(self._files) > self._kept + _MANY_FILES:
                self.forget_closed()
            descriptor = os.open(path, os.O_PATH if follows else os.O_PATH | os.O_NOFOLLOW)
            self._files[status.st_ino] = _Watched(descriptor, status.st_blocks)
            self._next_forgetting = max(self._next_forgetting, time.monotonic() + _SHORTEST_SECONDS)

    def has_overrun(self) -> bool:
        if self._quota.overrun > _TOLERATED_BYTES:
            self._quota.measure()
        return self._quota.overrun > _TOLERATED_BYTES

    def _count_growth(self) -> list[_Watched]:
        grown = []
        for file in self._files.values():
            blocks = os.fstat(file.descriptor).st_blocks
            if blocks > file.blocks:
                self._quota.add((blocks - file.blocks) * 512)
                grown.append(file)
            file.blocks = blocks
        return grown

    def forget_closed(self) -> None:
        """Stop watching closed files, since the guard's own descriptor would keep a deleted file's space."""
        held = {status.st_ino for _, status in self._kernel.open_files()} if self._files else set()
        self._count_growth()
        for inode in self._files.keys() - held:
            os.close(self._files.pop(inode).descriptor)
        self._kept = len(self._files)
        self._next_forgetting = time.monotonic() + _FORGET_SECONDS

    def check(self) -> float | None:
        """Count the files' growth. Return the seconds until the next check, or None if no file is watched."""
        if not self._files:
            return None
        now = time.monotonic()
        if now >= self._next_check:
            grown = self._count_growth()
            if grown and self._quota.overrun > _TOLERATED_BYTES:
                self._stop_growth(grown)
            if now >= self._next_forgetting:
                self.forget_closed()
            seconds = self._quota.room / _FILLED_PER_SECOND / len(os.sched_getaffinity(0))
            self._next_check = now + min(max(seconds, _SHORTEST_SECONDS), _LONGEST_SECONDS)
        return self._next_check - now

    def _stop_growth(self, grown: list[_Watched]) -> None:
        names = {os.path.basename(os.readlink(f"/proc/self/fd/{file.descriptor}")) for file in grown}
        with self._kernel.stopped():
            self._quota.measure()
            if self._quota.overrun > _MOST_BYTES:
                self._kernel.kill()
        if self._quota.overrun > _TOLERATED_BYTES and not (
            self._ending_writers and self._ending_writers.is_alive()
        ):
            self._ending_writers = threading.Thread(target=self._end_writers, args=[names], daemon=True)
            self._ending_writers.start()

    def _end_writers(self, names: set[str]) -> None:
        """Send SIGBUS to the processes that map these files for writing, as Linux does on a full disk."""
        with contextlib.suppress(OSError):
            for process in self._kernel.call("ProcfsDump"):
                shared = (
                    one
                    for one in process.get("maps", ())
                    if one["permissions"]["Write"] and one["private"] == "s"
                )
                if any(os.path.basename(one.get("pathname", "")) in names for one in shared):
                    pid = process["status"]["pid"]
                    delivery = {"CID": "machine", "Signo": signal.SIGBUS, "PID": pid, "Mode": 0}
                    self._kernel.call("Signal", delivery)
