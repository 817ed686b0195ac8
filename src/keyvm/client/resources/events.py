"""The events of a project."""

from collections.abc import Callable

import anyio

from keyvm.client.connection.transport import Transport
from keyvm.client.connection.wire import Exchange, parse
from keyvm.models.events import Event, EventPage

_LONGEST_WAIT_SECONDS = 20


class AsyncEvents:
    """`after` is a cursor. Without one the events begin now, and with 0 they begin with the oldest kept."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def read(self, *, after: int | None = None, key: str | None = None, wait: float = 0) -> EventPage:
        """Return a page of events. If there is none, wait up to `wait` seconds (at most 20) for one."""
        query = {name: value for name, value in (("after", after), ("key", key)) if value is not None}
        exchange = Exchange("GET", "/v1/events", query, headers={"Prefer": f"wait={round(wait)}"})
        return parse(EventPage, await self._transport.send(exchange))

    async def follow(
        self, on_event: Callable[[Event], object], *, after: int | None = None, key: str | None = None
    ) -> int:
        """Pass on each event until `on_event` returns True, and then return that event's cursor.

        `on_event` may block: it is called from a worker thread.
        """
        if after is None:
            after = (await self.read(key=key)).cursor
        while True:
            page = await self.read(after=after, key=key, wait=_LONGEST_WAIT_SECONDS)
            for event in page.data:
                if await anyio.to_thread.run_sync(on_event, event) is True:
                    return event.cursor
            after = page.cursor
