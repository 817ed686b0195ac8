"""The growth guard, a program that stops processes which take too much memory, and tells the daemon.

It is apart from the daemon so that a busy event loop cannot delay it, and so that it can stop every watched
machine if the daemon dies. Its standard input is a socket. Each message on it is an id, an allowance in
bytes, and the bytes at which to stop the process, or 0 to let it run. With it come the descriptors of a
gauge: a pidfd, the process's `task` folder and `statm`, and its files in memory. A message without any
forgets the process.

The argument is a number of bytes. Once the host has fewer left, the guard ends a process that has grown far
although it was stopped or should stand still, before the host's kernel would end one of its own choosing.
"""

import contextlib
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

ENDED = b"ended"
_LOOK_SECONDS = 0.02
_MAX_DESCRIPTORS = 16
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# A process that is no further past its allowance is not why the host is short.
_EXCUSED_BYTES = 64 << 20
# What a process takes until it has been stopped this often is added to its allowance.
_EXCUSED_STOPS = 3
_EXIT_SECONDS = 1


def read_gauge(gauge: Sequence[int]) -> int:
    """Return a number of bytes that rises as fast as the machine's memory. It takes microseconds."""
    _, _, statm, *files = gauge
    resident, shared = map(int, os.pread(statm, 128, 0).split()[1:3])
    # The pages of the files that the process has mapped would otherwise count twice.
    pages = resident - shared if files else resident
    return pages * _PAGE_BYTES + sum(os.fstat(file).st_blocks * 512 for file in files)


def _read_fields(path: str) -> dict[bytes, bytes]:
    with open(path, "rb") as lines:
        return {words[0]: words[1] for words in map(bytes.split, lines) if len(words) > 1}


def _bytes_left_on_host() -> int:
    kib = _read_fields("/proc/meminfo")
    return int(kib[b"MemAvailable:"]) + int(kib[b"SwapFree:"]) << 10


def _children(threads: str) -> Iterator[int]:
    with contextlib.suppress(OSError):
        for thread in os.listdir(threads):
            with contextlib.suppress(OSError), open(f"{threads}/{thread}/children") as children:
                yield from map(int, children.read().split())


def _interrupt_guest(threads: str, parents_filters: int = sys.maxsize) -> None:
    """Halt a gVisor guest's processes, which can fill the memory that they have mapped without its kernel.

    SIGCHLD is gVisor's own signal for that, and makes a process wait for the kernel. Any signal to a process
    that the kernel is still setting up, or to one that makes others, can crash the kernel. Those that run the
    guest's code are told apart by one more seccomp filter, which they get last, while they are still traced.
    """
    for pid in _children(threads):
        with contextlib.suppress(OSError):
            status = _read_fields(f"/proc/{pid}/status")
            filters = int(status[b"Seccomp_filters:"])
            if filters > parents_filters and (status[b"TracerPid:"], status[b"State:"]) == (b"0", b"R"):
                os.kill(pid, signal.SIGCHLD)
            _interrupt_guest(f"/proc/{pid}/task", filters)


@dataclass
class _Watched:
    gauge: list[int]
    allowance: int
    stop_at: int
    taken: int = 0
    stops: int = 0

    def look(self) -> bool:
        """Stop the process if it has grown past its mark, and tell whether that is news."""
        before = self.taken
        with contextlib.suppress(ProcessLookupError):
            self.taken = read_gauge(self.gauge)
        if not 0 < self.stop_at < self.taken or self.taken <= before:
            return False
        # The runtime may have continued the process since the last time.
        self.stop()
        if self.stops:
            _interrupt_guest(f"/proc/self/fd/{self.gauge[1]}")
        self.stops += 1
        if self.stops <= _EXCUSED_STOPS:
            self.allowance = max(self.allowance, self.taken)
        return self.stops == 1

    def stop(self) -> None:
        """Stop the process by way of its second thread, which idles. The first may be deep in a long call."""
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            for thread in os.listdir(self.gauge[1])[:2][-1:]:
                os.kill(int(thread), signal.SIGSTOP)

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self.gauge[0], number)

    def end(self) -> None:
        """Kill the process, and return once the host has its memory back."""
        self.send_signal(signal.SIGKILL)
        process, _, _, *files = self.gauge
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
            if earlier.stops:
                earlier.send_signal(signal.SIGCONT)
            earlier.close()
        if gauge:
            self.watched[name] = _Watched(gauge, int(allowance), int(stop_at))
            # An earlier guard may have stopped the process, and the next order must then continue it.
            self._look_at(name)

    def _look_at(self, name: bytes) -> int:
        """Return how far the process is past its allowance."""
        one = self.watched[name]
        if one.look():
            self._daemon.send(b"%s %d" % (name, one.stop_at))
        return one.taken - one.allowance

    def _look(self) -> None:
        excess, worst = max(((self._look_at(name), name) for name in self.watched), default=(0, b""))
        is_due = excess > _EXCUSED_BYTES and _bytes_left_on_host() < self._last_bytes
        # An order that is waiting may allow what the process has taken.
        if is_due and not select.select([self._daemon], [], [], 0)[0]:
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
        one.stop()
    for one in guard.watched.values():
        # Until the kernel has stopped, it would let the guest's processes go on.
        time.sleep(_LOOK_SECONDS / len(guard.watched))
        _interrupt_guest(f"/proc/self/fd/{one.gauge[1]}")


if __name__ == "__main__":
    main()
