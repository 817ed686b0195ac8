"""The calls that only terminals have. Starting, following and closing are those of any session."""

import asyncio
import contextlib

from keyvm.guest.commands import Commands
from keyvm.guest.terminal import Terminal
from keyvm.protocol import methods
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Message, Request


class Terminals:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands

    def _find(self, request: Request[methods.Session]) -> Terminal:
        terminal = self._commands.find(request)
        assert isinstance(terminal, Terminal)
        return terminal

    async def type(self, request: Request[methods.TerminalInput], _: Stream) -> Message:
        terminal = self._find(request)
        terminal.type(request.fields["input_id"], request.data)
        return Message(terminal.describe())

    async def resize(self, request: Request[methods.TerminalSize], _: Stream) -> Message:
        terminal = self._find(request)
        terminal.resize(request.fields["rows"], request.fields["cols"])
        return Message(terminal.describe())

    async def read(self, request: Request[methods.ReadTerminal], _: Stream) -> Message:
        terminal = self._find(request)
        offset = request.fields["offset"]
        limit = request.fields["max_bytes"]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(terminal.wait_for_output(offset, limit), request.fields["wait_ms"] / 1000)
        offset, data = terminal.outputs["stdout"].read(offset, limit)
        return Message({"session": terminal.describe(), "offset": offset}, data)
