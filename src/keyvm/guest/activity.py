"""Telling real work from processes that only wait."""

import asyncio
import contextlib
import os
import time

from keyvm.guest.commands import Commands
from keyvm.guest.memory import Memory
from keyvm.guest.network import inbound
from keyvm.guest.network.service import Network
from keyvm.guest.session import Session
from keyvm.guest.supervision import Supervisor
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Message

_SAMPLE_SECONDS = 1
# Of one processor. Servers that poll while they wait stay below it.
_BUSY_SHARE = 0.1


def _sockets_of(session: Session) -> set[str]:
    found = set()
    for pid in session.pids():
        with contextlib.suppress(OSError):
            for name in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    found.add(os.readlink(f"/proc/{pid}/fd/{name}"))
    return found


class Activity:
    def __init__(self, supervisor: Supervisor, commands: Commands, network: Network, memory: Memory) -> None:
        self._supervisor = supervisor
        self._commands = commands
        self._network = network
        self._memory = memory
        self._last_work = 0.0
        self._sampled = asyncio.Event()
        self._sampling: asyncio.Task[None] | None = None

    def watch(self) -> None:
        if not self._sampling or self._sampling.done():
            self._sampling = asyncio.create_task(self._sample())

    async def _sample(self) -> None:
        # The command that has just ended needs no sample, nor any delay to its answer.
        await asyncio.sleep(0.05)
        used, at = self._supervisor.cpu_seconds(), time.monotonic()
        while self._supervisor.any_user_process():
            await asyncio.sleep(_SAMPLE_SECONDS)
            used_before, before = used, at
            used, at = self._supervisor.cpu_seconds(), time.monotonic()
            if used - used_before > (at - before) * _BUSY_SHARE:
                self._last_work = at
            self._sampled.set()
        self._sampled.set()

    async def report(self, request: Message, _: Stream) -> Message:
        """How long no command has run, and how long nothing at all has worked."""
        if self._supervisor.any_user_process():
            self._sampled.clear()
            self.watch()
            await self._sampled.wait()
        now, running = time.monotonic(), self._commands.running_commands()
        exposed = request.fields["exposed_ports"] if running else []
        listeners = inbound.listeners() if exposed else []
        sockets = {f"socket:[{one.inode}]" for one in listeners if one.port in exposed}
        last_work = now if self._network.connections else max(self._last_work, self._network.last_closed)
        last_command = self._commands.last_end
        if any(not sockets or not sockets & _sockets_of(session) for session in running):
            last_command = now
        elif running:
            last_command = max(last_command, last_work)
        if self._memory.will_shrink:
            last_work = now
        return Message(
            {"since_command": now - last_command, "since_work": now - max(last_work, last_command)}
        )
