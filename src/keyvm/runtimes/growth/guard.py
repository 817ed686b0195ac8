"""The growth guard, a program that stops a process once its memory passes a limit, and tells the daemon.

It is apart from the daemon so that a busy event loop cannot delay it, and so that it can stop every watched
machine if the daemon dies. Its standard input is a socket. Each message on it is an id and a limit in bytes,
with the descriptors of a gauge: a pidfd, the process's `statm`, and its files in memory. A limit of 0 lets
the process run on, and a message without descriptors forgets it.
"""

import contextlib
import os
import select
import signal
import socket
import time
from collections.abc import Sequence

_LOOK_SECONDS = 0.02
_MAX_DESCRIPTORS = 16
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


def read_gauge(gauge: Sequence[int]) -> int:
    """Return a number of bytes that rises at least as fast as the machine's memory. It takes microseconds."""
    _, statm, *files = gauge
    resident = int(os.pread(statm, 128, 0).split()[1]) * _PAGE_BYTES
    return resident + sum(os.fstat(file).st_blocks * 512 for file in files)


def _send_signal(gauge: Sequence[int], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(gauge[0], number)


class _Guard:
    def __init__(self, daemon: socket.socket) -> None:
        self._daemon = daemon
        self.gauges: dict[bytes, list[int]] = {}
        self._limits: dict[bytes, int] = {}

    def _take_order(self) -> None:
        message, gauge, _, _ = socket.recv_fds(self._daemon, 64, _MAX_DESCRIPTORS)
        if not message:
            raise ConnectionResetError
        name, limit = message.split()
        self._limits.pop(name, None)
        earlier = self.gauges.pop(name, [])
        if gauge or earlier:
            _send_signal(gauge or earlier, signal.SIGCONT)
        for descriptor in earlier:
            os.close(descriptor)
        if gauge:
            self.gauges[name] = gauge
        if int(limit):
            self._limits[name] = int(limit)

    def _look(self) -> None:
        for name, limit in list(self._limits.items()):
            with contextlib.suppress(ProcessLookupError):
                if read_gauge(self.gauges[name]) > limit:
                    _send_signal(self.gauges[name], signal.SIGSTOP)
                    del self._limits[name]
                    self._daemon.send(name)

    def run(self) -> None:
        looked_at = 0.0
        while True:
            if select.select([self._daemon], [], [], _LOOK_SECONDS if self._limits else None)[0]:
                self._take_order()
            if time.monotonic() >= looked_at + _LOOK_SECONDS:
                self._look()
                looked_at = time.monotonic()


def main() -> None:
    guard = _Guard(socket.socket(fileno=0))
    with contextlib.suppress(ConnectionError):
        guard.run()
    # Nobody is left to make room for these machines. The next daemon lets them run again.
    for gauge in guard.gauges.values():
        _send_signal(gauge, signal.SIGSTOP)


if __name__ == "__main__":
    main()
