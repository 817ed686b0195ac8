"""Terminals and processes in a workspace."""

import asyncio
import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from urllib.parse import quote

from keyvm.client.connection.cell import Cell, is_not_running
from keyvm.client.connection.wire import Exchange, RefusedError, checked, once, parse
from keyvm.client.operations import read_wait_ms
from keyvm.client.resources.commands import Command, argv_of
from keyvm.common.errors import KeyvmError
from keyvm.models.commands import ErrorEvent
from keyvm.models.terminals import (
    Process,
    ProcessList,
    ProcessSignal,
    Terminal,
    TerminalInput,
    TerminalOutput,
    TerminalRequest,
    TerminalSize,
)

_REATTACH_SECONDS = 0.2


def _path(session_id: str, rest: str = "") -> str:
    return f"/pty/{quote(session_id, safe='')}{rest}"


class AsyncTerminals:
    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    async def _send(self, exchange: Exchange) -> Terminal:
        return parse(Terminal, await self._cell.send(exchange))

    async def open(
        self,
        command: Command | None = None,
        *,
        rows: int | None = None,
        cols: int | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> Terminal:
        """Open a terminal that runs the command, or else a login shell."""
        argv = argv_of(command) if command else None
        launch = {"cwd": cwd, "env": env, "user": user}
        body = checked(
            TerminalRequest, session_id=uuid.uuid4().hex, argv=argv, rows=rows, cols=cols, **launch
        )
        return await self._send(Exchange("POST", "/pty", body=body))

    async def get(self, session_id: str) -> Terminal:
        return await self._send(Exchange("GET", _path(session_id)))

    async def send(self, session_id: str, keys: str | bytes) -> Terminal:
        body = checked(TerminalInput, data=keys.encode() if isinstance(keys, str) else keys)
        return await self._send(Exchange("POST", _path(session_id, "/input"), body=body, headers=once()))

    async def resize(self, session_id: str, rows: int, cols: int) -> Terminal:
        body = checked(TerminalSize, rows=rows, cols=cols)
        return await self._send(Exchange("POST", _path(session_id, "/resize"), body=body))

    async def read(
        self, session_id: str, *, offset: int = 0, max_bytes: int = 65_536, wait: float = 3
    ) -> TerminalOutput:
        """Read output from an offset. Wait up to `wait` seconds (at most 60) for it to come and to pause."""
        query = {"offset": offset, "max_bytes": max_bytes}

        def fit_wait_into_deadline() -> None:
            query["wait_ms"] = read_wait_ms(wait)

        exchange = Exchange("GET", _path(session_id, "/read"), query, before_attempt=fit_wait_into_deadline)
        return parse(TerminalOutput, await self._cell.send(exchange))

    async def follow(
        self, session_id: str, on_output: Callable[[bytes], object], *, offset: int = 0
    ) -> Terminal:
        """Pass on a terminal's output until it ends. A suspended workspace is waited for, not woken."""
        from websockets.exceptions import ConnectionClosed

        while True:
            exchange = Exchange(
                "GET",
                _path(session_id, "/attach"),
                {"offset": offset, "output_format": "binary"},
                is_socket=True,
            )
            try:
                async with (await self._cell.send(exchange, wake=False)).extensions["socket"] as socket:
                    async for message in socket:
                        if isinstance(message, bytes):
                            offset = int.from_bytes(message[:8]) + len(message) - 8
                            on_output(message[8:])
                        elif (event := json.loads(message))["type"] == "exit":
                            return Terminal.model_validate(event["session"])
                        elif event["type"] == "error":
                            raise RefusedError.from_detail(ErrorEvent.model_validate(event).error.error)
            except ConnectionClosed:
                pass
            except KeyvmError as error:
                if not is_not_running(error):
                    raise
            await asyncio.sleep(_REATTACH_SECONDS)

    async def close(self, session_id: str) -> Terminal:
        """Close a terminal. All that it started gets SIGHUP, and SIGKILL a second later."""
        return await self._send(Exchange("DELETE", _path(session_id)))


class AsyncProcesses:
    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    async def list(self) -> Sequence[Process]:
        return (await self._cell.call(ProcessList, "GET", "/processes")).data

    async def signal(self, pid: int, name: str, *, only_leader: bool = False) -> None:
        """Send a signal to a process and, unless `only_leader` is set, to the process group that it leads."""
        body = checked(ProcessSignal, signal=name, only_leader=only_leader)
        await self._cell.send(Exchange("POST", f"/processes/{int(pid)}/signal", body=body, repeatable=False))
