"""The audit log. An event waits in memory only while the store fails, which then refuses changes too."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

from keyvm.common.errors import KeyvmError
from keyvm.common.logs import REQUEST_ID
from keyvm.features.accounts.keys import Caller
from keyvm.models.teams import AuditEvent
from keyvm.store.database import Store
from keyvm.store.records import now
from keyvm.store.team_records import AuditRecord

KEPT = timedelta(days=400)
_RETRY_SECONDS = 1
# This limit is reached only while the store fails.
_MOST_WAITING = 100_000
_EXPORT_PAGE = 1000
_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass
class Trail:
    """The facts for a request's audit event. A request without an organization leaves no event."""

    organization_id: str | None = None
    project_id: str | None = None
    # These are the actor's type, id and name.
    actor: tuple[str, str, str] = ("", "", "")
    target_id: str | None = None
    target_name: str | None = None

    def take_caller(self, caller: Caller) -> None:
        self.organization_id = caller.key.organization_id
        self.project_id = caller.project_id
        self.actor = (
            "user" if caller.person_id else "api_key",
            caller.actor_id,
            caller.name,
        )

    def target(self, identity: str | None, name: str | None) -> None:
        self.target_id = identity
        self.target_name = name

    def event(self, action: str, outcome: str, address: str) -> AuditRecord:
        assert self.organization_id
        return AuditRecord(
            organization_id=self.organization_id,
            project_id=self.project_id,
            actor_type=self.actor[0],
            actor_id=self.actor[1],
            actor_name=self.actor[2],
            action=action,
            target_id=self.target_id,
            target_name=self.target_name,
            outcome=outcome,
            address=address,
        )


class Audit:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: collections.deque[AuditRecord] = collections.deque(maxlen=_MOST_WAITING)
        self._has_events = asyncio.Event()

    def add(self, event: AuditRecord) -> None:
        self._waiting.append(replace(event, request_id=REQUEST_ID.get()))
        self._has_events.set()

    async def flush(self) -> None:
        """Store the waiting events. If the store fails, keep them for the next flush."""
        events = list(self._waiting)
        self._waiting.clear()
        self._has_events.clear()
        try:
            if events:
                await self._store.save_tallies(events)
        except KeyvmError:
            self._waiting.extend(events)
            self._has_events.set()

    async def flush_periodically(self) -> None:
        tidied_on = None
        while await self._has_events.wait():
            await self.flush()
            if self._waiting:
                await asyncio.sleep(_RETRY_SECONDS)
            if tidied_on != (tidied_on := now().date()):
                with contextlib.suppress(KeyvmError):
                    await self._store.forget(AuditRecord, now() - KEPT)

    async def page(
        self,
        before: str | None,
        limit: int,
        action: str,
        since: datetime | None,
        until: datetime | None,
        **equal: Any,
    ) -> list[AuditEvent]:
        await self.flush()
        since, until = (one and min(max(one, _EPOCH), now() + KEPT).astimezone(UTC) for one in (since, until))
        found = await self._store.page_audit(
            before=before, limit=limit, action=action, since=since, until=until, **equal
        )
        return [AuditEvent.model_validate(one, from_attributes=True) for one in found]

    async def pages(
        self, action: str, since: datetime | None, until: datetime | None, **equal: object
    ) -> AsyncIterator[list[AuditEvent]]:
        before = None
        while events := await self.page(before, _EXPORT_PAGE, action, since, until, **equal):
            yield events
            before = events[-1].id
