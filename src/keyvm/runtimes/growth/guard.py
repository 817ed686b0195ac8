"""The growth guard, a program that keeps processes within their allowances of memory, and tells the daemon.

It is apart from the daemon so that a busy event loop cannot delay it, and so that it can stop every watched
machine if the daemon dies. Its standard input is a socket. Each message on it is an id, an allowance in
bytes, and the bytes at which to stop the process, or 0 to let it run. With it come the descriptors of a
gauge: a pidfd, the process's `statm`, and its files in memory. A message without any forgets the process.

The argument is a number of bytes. Once the host has fewer left, the guard ends the process that is furthest
past its allowance, before the host's kernel would end one of its own choosing.
"""

import contextlib
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

STOPPED = b"stopped"
ENDED = b"ended"
_LOOK_SECONDS = 0.02
_MAX_DESCRIPTORS = 16
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# If all processes together are no further past their allowances, they are not why the host is short.
_EXCUSED_BYTES = 64 << 20
_EXIT_SECONDS = 1


def read_gauge(gauge: Sequence[int]) -> int:
    """Return a number of bytes that rises as fast as the machine's memory. It takes microseconds."""
    _, statm, *files = gauge
    resident, shared = map(int, os.pread(statm, 128, 0).split()[1:3])
    # The pages of the files that the process has mapped would otherwise count twice.
    pages = resident - shared if files else resident
    return pages * _PAGE_BYTES + sum(os.fstat(file).st_blocks * 512 for file in files)


def _bytes_left_on_host() -> int:
    with open("/proc/meminfo", "rb") as lines:
        kib = dict(line.split()[:2] for line in lines)
    return int(kib[b"MemAvailable:"]) + int(kib[b"SwapFree:"]) << 10


@dataclass
class _Watched:
    gauge: list[int]
    allowance: int
    stop_at: int
    is_stopped: bool = False

    def read(self) -> int:
        with contextlib.suppress(ProcessLookupError):
            return read_gauge(self.gauge)
        return 0

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self.gauge[0], number)

    def end(self) -> None:
        """Kill the process, and return once the host has its memory back."""
        self.send_signal(signal.SIGKILL)
        process, _, *files = self.gauge
        select.select([process], [], [], _EXIT_SECONDS)
        # The daemon has these files open too, which would keep their pages.
        for file in files:
            os.ftruncate(file, 0)

    def close(self) -> None:
        for descriptor in self.gauge:
            os.close(descriptor)


class _Guard:
    def __init__(self, daemon: socket.socket, last_bytes: int) -> None:
        self._daemon = daemon
        self._last_bytes = last_bytes
        self.watched: dict[bytes, _Watched] = {}

    def _take_order(self) -> None:
        message, gauge, _, _ = socket.recv_fds(self._daemon, 64, _MAX_DESCRIPTORS)
        if not message:
            raise ConnectionResetError
        name, allowance, stop_at = message.split()
        if earlier := self.watched.pop(name, None):
            # Any other process that is stopped has been frozen by its runtime.
            if earlier.stop_at:
                earlier.send_signal(signal.SIGCONT)
            earlier.close()
        if gauge:
            self.watched[name] = _Watched(gauge, int(allowance), int(stop_at))

    def _look(self) -> None:
        excesses = {}
        for name, one in self.watched.items():
            taken = one.read()
            excesses[name] = max(0, taken - one.allowance)
            if 0 < one.stop_at < taken and not one.is_stopped:
                one.send_signal(signal.SIGSTOP)
                one.is_stopped = True
                self._daemon.send(b"%s %s" % (name, STOPPED))
        if sum(excesses.values()) > _EXCUSED_BYTES and _bytes_left_on_host() < self._last_bytes:
            worst = max(excesses, key=excesses.__getitem__)
            self._daemon.send(b"%s %s" % (worst, ENDED))
            with contextlib.closing(self.watched.pop(worst)) as one:
                one.end()

    def run(self) -> None:
        looked_at = 0.0
        while True:
            if select.select([self._daemon], [], [], _LOOK_SECONDS if self.watched else None)[0]:
                self._take_order()
            if time.monotonic() >= looked_at + _LOOK_SECONDS:
                self._look()
                looked_at = time.monotonic()


def main() -> None:
    guard = _Guard(socket.socket(fileno=0), int(sys.argv[1]))
    with contextlib.suppress(ConnectionError):
        guard.run()
    # Nobody is left to make room for these machines. The next daemon lets them run again.
    for one in guard.watched.values():
        one.send_signal(signal.SIGSTOP)


if __name__ == "__main__":
    main()
