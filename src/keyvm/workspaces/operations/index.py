"""Finding operations. Those that this daemon runs are newer in memory than in the store."""

from datetime import datetime

from keyvm.models.workspaces import Operation
from keyvm.store.database import Store
from keyvm.store.records import OperationRecord, now
from keyvm.workspaces.operations.handle import OperationHandle


class OperationIndex:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._live: dict[str, OperationHandle] = {}

    def track(self, handle: OperationHandle) -> None:
        handle.is_live = True
        self._live[handle.id] = handle

    def retire(self, handle: OperationHandle) -> None:
        handle.is_live = False
        del self._live[handle.id]

    def live_of(self, workspace_id: str) -> list[OperationHandle]:
        return [one for one in self._live.values() if one.record.workspace_id == workspace_id]

    def _freshest(self, stored: OperationRecord) -> OperationHandle:
        return self._live.get(stored.id) or OperationHandle(stored)

    async def get(self, operation_id: str) -> OperationHandle | None:
        if live := self._live.get(operation_id):
            return live
        stored = await self._store.find_one(OperationRecord, id=operation_id)
        return self._freshest(stored) if stored else None

    async def latest(self, workspace_id: str, **equal: object) -> OperationHandle | None:
        found = await self._store.page(
            OperationRecord, before=None, limit=1, workspace_id=workspace_id, **equal
        )
        return self._freshest(found[0]) if found else None

    async def page(
        self, workspace_id: str, before: str | None, limit: int, state: str | None, **equal: object
    ) -> list[Operation]:
        if state in ("queued", "capacity_pending", "running"):
            # The store has all of these as queued.
            equal["completed_at"] = None
        elif state:
            equal["state"] = state
        found = await self._store.page(
            OperationRecord, before=before, limit=limit, workspace_id=workspace_id, **equal
        )
        current = (self._freshest(one).record for one in found)
        return [
            Operation.model_validate(one, from_attributes=True)
            for one in current
            if state in (None, one.state)
        ]

    def oldest_start(self) -> datetime:
        """Return when the oldest operation that has not ended was asked for."""
        unfinished = (one.record for one in self._live.values() if not one.record.completed_at)
        return min((one.created_at for one in unfinished), default=now())
