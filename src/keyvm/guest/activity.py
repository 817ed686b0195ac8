"""Telling real work from processes that only wait."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable

from keyvm.guest.commands import Commands
from keyvm.guest.journal import Journal
from keyvm.guest.memory import Memory
from keyvm.guest.network import inbound
from keyvm.guest.network.service import Network
from keyvm.guest.process_groups import Supervisor
from keyvm.guest.session import Session
from keyvm.protocol import methods
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Message, Request

_SAMPLE_SECONDS = 1
# Using this share of one processor counts as work. Servers that poll while they wait stay below it.
_BUSY_SHARE = 0.1


def _sockets_of(session: Session) -> set[str]:
    found = set()
    for pid in session.pids():
        with contextlib.suppress(OSError):
            for name in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    found.add(os.readlink(f"/proc/{pid}/fd/{name}"))
    return found


def _seconds_granted() -> float:
    """Read a clock that stops while a crowded host withholds the processor, which is no sign of idleness."""
    with open("/proc/stat") as counters:
        stolen_ticks = int(counters.readline().split()[8])
    return time.monotonic() - stolen_ticks / os.sysconf("SC_CLK_TCK")


class Activity:
    def __init__(
        self, supervisor: Supervisor, commands: Commands, network: Network, memory: Memory, journal: Journal
    ) -> None:
        self._journal = journal
        self.has_cells: Callable[[], bool] = lambda: False
        self._supervisor = supervisor
        self._commands = commands
        self._network = network
        self._memory = memory
        self._last_work = 0.0
        self._is_busy = False
        self._sampled = asyncio.Event()
        self._sampling: asyncio.Task[None] | None = None

    def watch(self) -> None:
        if not self._sampling or self._sampling.done():
            self._sampling = asyncio.create_task(self._sample())

    async def _sample(self) -> None:
        # The command that has just ended needs no sample, nor any delay to its answer.
        await asyncio.sleep(0.05)
        used = self._supervisor.cpu_seconds()
        granted = _seconds_granted()
        while self._supervisor.any_user_process():
            await asyncio.sleep(_SAMPLE_SECONDS)
            used_before = used
            granted_before = granted
            used = self._supervisor.cpu_seconds()
            granted = _seconds_granted()
            self._is_busy = used - used_before > max(0, granted - granted_before) * _BUSY_SHARE
            if self._is_busy:
                self._last_work = time.monotonic()
            self._journal.look_at_ports()
            self._sampled.set()
        self._is_busy = False
        self._sampled.set()

    async def usage(self, _: object, __: Stream) -> Message:
        disk = await asyncio.to_thread(os.statvfs, "/")
        used = (disk.f_blocks - disk.f_bfree) * disk.f_frsize
        return Message(
            {"memory_used_bytes": max(self._supervisor.used_mib(), 0) << 20, "disk_used_bytes": used}
        )

    async def report(self, request: Request[methods.ExposedPorts], _: Stream) -> Message:
        """Report how long no command has run, and how long nothing at all has worked."""
        if self._supervisor.any_user_process():
            self._sampled.clear()
            self.watch()
            await self._sampled.wait()
        now = time.monotonic()
        running = self._commands.running_commands()
        exposed = request.fields["exposed_ports"] if running else []
        listeners = inbound.listeners() if exposed else []
        sockets = {f"socket:[{one.inode}]" for one in listeners if one.port in exposed}
        is_working = self._is_busy or self._network.connections
        last_work = now if is_working else max(self._last_work, self._network.last_closed)
        last_command = self._commands.last_end
        if self.has_cells() or any(not sockets or not sockets & _sockets_of(session) for session in running):
            last_command = now
        elif running:
            last_command = max(last_command, last_work)
        if self._memory.will_shrink:
            last_work = now
        return Message(
            {"since_command": now - last_command, "since_work": now - max(last_work, last_command)}
        )
