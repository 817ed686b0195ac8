"""Storing events a few at a time, and reading them from a cursor on."""

import asyncio
import collections
import contextlib
import time
from datetime import datetime, timedelta
from typing import Any

from keyvm.common.errors import KeyvmError
from keyvm.models.events import Event, EventPage
from keyvm.store.database import Store
from keyvm.store.records import EventRecord, WorkspaceRecord, now

_KEPT_FOR = timedelta(days=1)
_KEPT_EVENTS = 1_000_000
_TRIM_SECONDS = 600
# One write to the disk serves all that happens in this time.
_GATHER_SECONDS = 0.2
_MOST_UNSTORED = 100_000
# Other nodes of a cluster store events too, and nothing announces those.
_LOOK_SECONDS = 0.5


def _expired(oldest: int) -> KeyvmError:
    return KeyvmError(
        "conflict",
        "The events after this cursor are no longer kept, or it is not from this server.",
        reason="cursor_expired",
        hint="List what you need afresh, and go on without `after`.",
        details={"oldest_cursor": oldest},
    )


class EventLog:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._unstored = collections.deque[EventRecord](maxlen=_MOST_UNSTORED)
        self._has_unstored = asyncio.Event()
        self._stored = asyncio.Event()
        self._flushing = asyncio.Lock()
        self._trim_at = 0.0

    def add(
        self,
        project_id: str,
        kind: str,
        data: dict[str, Any],
        workspace: WorkspaceRecord | None = None,
        at: datetime | None = None,
    ) -> None:
        self._unstored.append(
            EventRecord(
                created_at=at or now(),
                project_id=project_id,
                type=kind,
                workspace_id=workspace.id if workspace else None,
                workspace_key=workspace.key if workspace else None,
                data=data,
            )
        )
        self._has_unstored.set()

    async def flush(self) -> None:
        async with self._flushing:
            if not (batch := list(self._unstored)):
                return
            self._unstored.clear()
            try:
                await self._store.append_events(batch)
            except KeyvmError:
                self._unstored.extendleft(reversed(batch))
                raise
        self._stored.set()
        self._stored = asyncio.Event()

    async def flush_last(self) -> None:
        with contextlib.suppress(KeyvmError):
            await self.flush()

    async def keep_storing(self) -> None:
        while True:
            while not self._unstored:
                self._has_unstored.clear()
                await self._has_unstored.wait()
            await asyncio.sleep(_GATHER_SECONDS)
            try:
                await self.flush()
                if time.monotonic() > self._trim_at:
                    await self._store.trim_events(now() - _KEPT_FOR, _KEPT_EVENTS)
                    self._trim_at = time.monotonic() + _TRIM_SECONDS
            except KeyvmError:
                # The requests that meet the same failure of the database report it.
                await asyncio.sleep(1)

    async def read(
        self, project_id: str, after: int | None, limit: int, seconds: float, **equal: str
    ) -> EventPage:
        """Return the events after the cursor, and wait for one if there is none.

        Without a cursor, that is the events from now on. With 0, it is all that are kept.
        """
        give_up_at = time.monotonic() + seconds
        while True:
            stored = self._stored
            oldest, newest, found = await self._store.page_events(
                after, limit, project_id=project_id, **equal
            )
            if after and not oldest - 1 <= after <= newest:
                raise _expired(max(oldest - 1, 0))
            after = found[-1].serial if len(found) == limit else newest
            if found or (left := give_up_at - time.monotonic()) <= 0:
                events = [Event(cursor=one.serial, at=one.created_at, **vars(one)) for one in found]
                return EventPage(data=events, cursor=after)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stored.wait(), min(left, _LOOK_SECONDS))
