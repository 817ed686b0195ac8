"""Follows a command's output across dropped connections, with no byte lost or repeated."""

from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

import anyio
import httpx
from pydantic import TypeAdapter

from keyvm.client.connection.cell import Cell, is_not_running
from keyvm.client.connection.wire import Exchange, RefusedError
from keyvm.common.errors import KeyvmError
from keyvm.models.commands import ErrorEvent, Event, ExitEvent, OutputEvent, Session

_NDJSON = {"Accept": "application/x-ndjson"}
_MAX_EMPTY_RECONNECTS = 10
_RECONNECT_SECONDS = 0.1


@cache
def _events() -> TypeAdapter[Event]:
    return TypeAdapter(Event)


class Follower:
    def __init__(
        self,
        cell: Cell,
        session_path: str,
        on_output: Callable[[OutputEvent], Awaitable[object]],
        stdout_offset: int = 0,
        stderr_offset: int = 0,
    ) -> None:
        self.attached = anyio.Event()
        self._cell = cell
        self._session_path = session_path
        self._on_output = on_output
        self._query = {"follow": True, "stdout_offset": stdout_offset, "stderr_offset": stderr_offset}
        self._ended: Session | None = None
        self._empty_reconnects = 0

    async def follow(self, start: dict[str, Any] | None = None) -> Session:
        """Pass on the output until the command ends. With `start`, start the command in the same request.

        That lets the daemon hold the command back, so that it cannot write more output than is kept.
        """
        if start:
            await self._cell.send(
                Exchange("POST", "/exec", body=start, headers=_NDJSON, consume=self._consume)
            )
        while not self._ended:
            if self._empty_reconnects == _MAX_EMPTY_RECONNECTS:
                raise KeyvmError(
                    "network_error",
                    "The command's output keeps breaking off.",
                    hint="The command may still be running. Follow its session again.",
                    retryable=True,
                )
            await anyio.sleep(self._empty_reconnects * _RECONNECT_SECONDS)
            await self.before_attaching()
            self._empty_reconnects += 1
            path = f"{self._session_path}/output"
            await self._cell.send(Exchange("GET", path, self._query, headers=_NDJSON, consume=self._consume))
        return self._ended

    async def before_attaching(self) -> None:
        """A subclass may raise here, so that the workspace is not woken."""

    async def on_attached(self, response: httpx.Response) -> None:
        self.attached.set()

    async def _consume(self, response: httpx.Response) -> None:
        await self.on_attached(response)
        # Only whole lines count: a dropped connection may leave half of one.
        unfinished = b""
        try:
            async for chunk in response.aiter_bytes():
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                for line in lines:
                    await self._handle(_events().validate_json(line))
        except httpx.TransportError:
            return

    async def _handle(self, event: Event) -> None:
        if isinstance(event, ErrorEvent):
            error = RefusedError.from_detail(event.error.error)
            # The next request gets the same refusal, and `Cell` or `Transport` then handles it.
            if error.retryable or is_not_running(error) or error.code in ("stale_epoch", "workspace_busy"):
                return
            raise error
        self._empty_reconnects = 0
        if isinstance(event, ExitEvent):
            self._ended = event.session
        elif isinstance(event, OutputEvent):
            seen = max(0, self._query[f"{event.stream}_offset"] - event.offset)
            if seen < len(event.data):
                event.offset = event.offset + seen
                event.data = event.data[seen:]
                self._query[f"{event.stream}_offset"] = event.offset + len(event.data)
                await self._on_output(event)
