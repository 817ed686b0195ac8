"""The daemon's end of the growth guard."""

import asyncio
import contextlib
import contextvars
import itertools
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from keyvm.runtimes.contract import GrowthListener
from keyvm.runtimes.growth import guard

# Two processors fill about this much between two of the guard's looks.
_HOSTS_LAST_BYTES = 128 << 20
_log = logging.getLogger(__name__)


@dataclass
class _Limit:
    guard: "GrowthGuard"
    name: bytes
    gauge: list[int]
    most_bytes: int
    listener: GrowthListener
    allowance: int = 0
    stop_at: int = 0

    def _send(self, allowance: int, stop_at: int) -> None:
        self.allowance = allowance
        self.stop_at = stop_at
        self.guard.send(self)

    def _bytes_with(self, more_mib: int) -> int:
        """Return the limit, or this much more than the machine has now if that is higher."""
        with contextlib.suppress(ProcessLookupError):
            return max(self.most_bytes, guard.read_gauge(self.gauge) + (more_mib << 20))
        return self.most_bytes

    def enforce(self, margin_mib: int) -> None:
        self._send(self.most_bytes, self.most_bytes - (margin_mib << 20))

    def allow(self, mib: int) -> None:
        most_bytes = self._bytes_with(mib)
        self._send(most_bytes, most_bytes)

    def relax(self) -> None:
        self._send(self._bytes_with(0), 0)

    def close(self) -> None:
        gauge = self.gauge
        self.gauge = []
        self.guard.send(self)
        for descriptor in gauge:
            os.close(descriptor)


class GrowthGuard:
    """The guard's process starts with the first limit, and is started again if it is killed."""

    def __init__(self) -> None:
        self._limits: dict[bytes, _Limit] = {}
        self._names = itertools.count()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def limit(self, pid: int, files: Sequence[int], mib: int, listener: GrowthListener) -> _Limit:
        """Make a limit for a process and its files in memory, `mib` above what they take now."""
        with contextlib.ExitStack() as unless_made:
            gauge = []
            for opened in itertools.chain(_open_process(pid), map(os.dup, files)):
                unless_made.callback(os.close, opened)
                gauge.append(opened)
            most_bytes = guard.read_gauge(gauge) + (mib << 20)
            self._start()
            unless_made.pop_all()
        return _Limit(self, b"%d" % next(self._names), gauge, most_bytes, listener)

    def send(self, limit: _Limit) -> None:
        if limit.gauge:
            self._limits[limit.name] = limit
        else:
            self._limits.pop(limit.name, None)
        order = b"%s %d %d" % (limit.name, limit.allowance, limit.stop_at)
        # A guard that has died gets every limit again once it is restarted.
        with contextlib.suppress(ConnectionError):
            if self._running:
                socket.send_fds(self._running[1], [order], limit.gauge)

    def _start(self) -> None:
        if self._running:
            return
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            program = [sys.executable, "-I", "-S", guard.__file__, str(_HOSTS_LAST_BYTES)]
            process = subprocess.Popen(program, stdin=theirs.fileno(), start_new_session=True, cwd="/")
        self._running = process, ours
        # The log must not put what the guard reports down to the request that happened to start it.
        contextvars.Context().run(asyncio.get_running_loop().add_reader, ours, self._receive, ours)
        for limit in list(self._limits.values()):
            self.send(limit)

    def _receive(self, connection: socket.socket) -> None:
        message = b""
        with contextlib.suppress(ConnectionError):
            message = connection.recv(64)
        name, _, outcome = message.partition(b" ")
        limit = self._limits.get(name)
        if not message:
            _log.warning("the growth guard has ended, and is started again")
            self.close()
            self._start()
        elif limit and outcome == guard.ENDED:
            limit.listener.on_ended()
        # A report of any other mark has crossed the order that lets the machine run on.
        elif limit and outcome == b"%d" % limit.stop_at:
            limit.listener.on_stopped()

    def close(self) -> None:
        """End the guard, which stops every machine that still has a limit."""
        if self._running:
            process, connection = self._running
            self._running = None
            asyncio.get_running_loop().remove_reader(connection)
            connection.close()
            process.wait()


def _open_process(pid: int) -> Iterator[int]:
    yield os.pidfd_open(pid)
    yield os.open(f"/proc/{pid}/task", os.O_RDONLY)
    yield os.open(f"/proc/{pid}/statm", os.O_RDONLY)
