"""A template's services: commands that are started again when they end."""

import asyncio
import time

from keyvm.guest.commands import Commands
from keyvm.guest.network import inbound
from keyvm.guest.process_groups import Supervisor
from keyvm.guest.session import STREAMS, Session
from keyvm.protocol import methods
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Message, Request

_FIRST_DELAY_SECONDS = 0.5
_LONGEST_DELAY_SECONDS = 30
_TAIL_BYTES = 2000


class _Service:
    def __init__(self, commands: Commands, fields: methods.Command) -> None:
        self.fields = fields
        self.session: Session | None = None
        # This is the newest session that has ended since the host last asked for a start.
        self.ended: Session | None = None
        self.started = asyncio.Event()
        self.task = asyncio.create_task(self._keep_running(commands))

    async def _keep_running(self, commands: Commands) -> None:
        delay = _FIRST_DELAY_SECONDS
        while True:
            self.session = await commands.start_service(self.fields)
            began = time.monotonic()
            self.started.set()
            await self.session.ended.wait()
            self.ended = self.session
            if time.monotonic() > began + _LONGEST_DELAY_SECONDS:
                delay = _FIRST_DELAY_SECONDS
            await asyncio.sleep(delay)
            delay = min(delay * 2, _LONGEST_DELAY_SECONDS)


class Services:
    def __init__(self, commands: Commands, supervisor: Supervisor) -> None:
        self._commands = commands
        self._supervisor = supervisor
        self._services: dict[str, _Service] = {}

    async def start(self, request: Request[methods.Command], _: Stream) -> Message:
        """Start a service. If it runs already, only keep the new fields for its next start."""
        name = request.fields["session_id"]
        service = self._services.get(name)
        is_new = not service or bool(service.session and service.session.ended.is_set())
        if not service or is_new:
            if service:
                service.task.cancel()
            service = self._services[name] = _Service(self._commands, request.fields)
        service.fields = request.fields
        service.ended = None
        await service.started.wait()
        return Message({"was_running": not is_new})

    async def look(self, request: Request[methods.ServicePort], _: Stream) -> Message:
        """Report whether a service has ended and whether it listens, with the end of its output."""
        service = self._services[request.fields["session_id"]]
        port = request.fields["port"]
        session = service.ended or service.session
        assert session
        listens = bool(port) and any(one.port == port for one in inbound.listeners())
        tail = b"".join(session.outputs[name].read_end(_TAIL_BYTES)[1] for name in STREAMS)
        return Message({"session": session.describe(), "listens": listens}, tail)

    async def end_others(self, request: Request[methods.OtherProcesses], _: Stream) -> Message:
        """Count the processes that belong to no service. With `kill`, also end them."""
        ours = {pid for one in self._services.values() if one.session for pid in one.session.pids()}
        groups = [group for group in self._supervisor.groups if set(group.pids()) - ours]
        count = sum(len(group.pids()) for group in groups)
        while request.fields["kill"] and (groups := [group for group in groups if not group.is_empty()]):
            for group in groups:
                group.kill_all()
            await asyncio.sleep(0.01)
        return Message({"count": count})
