"""Lifecycle requests: deciding what each one means now, and storing that intent."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager

from keyvm.errors import KeyvmError
from keyvm.models.workspaces import DesiredState, OperationKind, OperationResult
from keyvm.store.database import Store
from keyvm.store.records import OperationRecord, Record, now
from keyvm.workspaces import refusals, suspension
from keyvm.workspaces.bounds import Limits
from keyvm.workspaces.operations import Operations, Step
from keyvm.workspaces.performing import Performer
from keyvm.workspaces.receipts import Attempt, Outcome
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.sizing import needs_resizing
from keyvm.workspaces.startup import is_unfinished
from keyvm.workspaces.workspace import Workspace

_GOAL: dict[OperationKind, DesiredState] = {
    "open": "running",
    "resume": "running",
    "fork": "running",
    "rollback": "running",
    "reset": "running",
    "suspend": "suspended",
    "delete": "deleted",
}


_STARTS = ("open", "resume", "fork")


class Lifecycle:
    def __init__(
        self, store: Store, registry: Registry, operations: Operations, performer: Performer
    ) -> None:
        self._store = store
        self._registry = registry
        self._operations = operations
        self._performer = performer
        self.on_running: Callable[[Workspace], object] = lambda _: None
        self.on_deleted: list[Callable[[Workspace], object]] = []
        self.limits: Limits
        self.stopping = False

    def lock(self, name: object) -> AbstractAsyncContextManager[object]:
        return self._store.locked(repr(name))

    def refuse_while_stopping(self) -> None:
        if self.stopping:
            raise KeyvmError(
                "service_unavailable", "The daemon is stopping.", hint="Try again shortly.", retryable=True
            )

    async def once(self, attempt: Attempt | None, request: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """Make the request, unless it is a repeat: then find what it did the first time."""
        self.refuse_while_stopping()
        if not attempt:
            return await request()
        async with self.lock(attempt.id):
            receipt = await attempt.find_receipt(self._store)
            if not receipt:
                return await request()
        workspace = await self._registry.look_at(attempt.project_id, receipt.workspace_id)
        operation = await self._operations.get(receipt.operation_id) if receipt.operation_id else None
        return Outcome(workspace, operation, receipt.created_workspace)

    async def _commit(self, outcome: Outcome, attempt: Attempt | None, *, is_new: bool = False) -> Outcome:
        """Nothing is awaited between a decision and this, so decisions about a workspace never overlap."""
        records: list[Record] = [outcome.workspace.record]
        if outcome.operation and is_new:
            records.append(outcome.operation)
        if attempt:
            records.append(attempt.receipt(outcome))
        stored = self._store.save(*records)
        if outcome.operation and is_new:
            self.queue(outcome.workspace, outcome.operation, stored)
        await stored
        return outcome

    async def aim(
        self, workspace: Workspace, kind: OperationKind, attempt: Attempt | None, created: bool = False
    ) -> Outcome:
        """Join the last queued operation if it does the same, and queue a new one if not."""
        workspace.record.desired_state = _GOAL[kind]
        last = workspace.operations[-1] if workspace.operations else None
        if (
            last
            and last.kind in (_STARTS if kind in _STARTS else [kind])
            and not last.input.get("called_off")
        ):
            return await self._commit(Outcome(workspace, last), attempt)
        operation = OperationRecord(workspace_id=workspace.id, kind=kind)
        if kind == "fork":
            operation.input = {"source_workspace_id": workspace.record.forked_from}
        return await self._commit(Outcome(workspace, operation, created), attempt, is_new=True)

    async def add(
        self, workspace: Workspace, kind: OperationKind, attempt: Attempt | None, **given: object
    ) -> Outcome:
        """Queue an operation that no other can stand for."""
        refusals.require_living(workspace)
        starts = kind in _GOAL or given.get("at") == "now"
        if starts or kind == "burst":
            self.limits.require_slot(workspace)
        workspace.note_work()
        if starts:
            workspace.record.desired_state = "running"
        operation = OperationRecord(workspace_id=workspace.id, kind=kind, input=given)
        return await self._commit(Outcome(workspace, operation), attempt, is_new=True)

    def queue(self, workspace: Workspace, operation: OperationRecord, stored: Awaitable[None]) -> None:
        async def body(step: Step) -> OperationResult:
            try:
                return await self._performer.perform(workspace, step)
            finally:
                if workspace.state == "running":
                    self.on_running(workspace)
                elif workspace.state == "deleted":
                    # Later lookups wait behind the write that follows, so they find the tombstone.
                    self._registry.unload(workspace)
                    for listener in self.on_deleted:
                        listener(workspace)
                workspace.plan_changed.set()

        self._operations.run(workspace, operation, body, stored)
        self.limits.note_start(workspace)

    async def find_living(self, project_id: str, key: str) -> Workspace | None:
        found = await self._registry.look_at_key(project_id, key)
        workspace = found and await self._registry.take(found.record)
        if workspace and workspace.record.desired_state == "deleted":
            if workspace.state != "deleted":
                deletion = (await self.aim(workspace, "delete", None)).operation
                assert deletion
                await self._operations.wait_for_end(deletion, None)
            return None
        return workspace

    async def is_taken(self, project_id: str, key: str) -> bool:
        found = await self._registry.look_at_key(project_id, key)
        if found and found.record.desired_state == "deleted":
            return bool(await self.find_living(project_id, key))
        return bool(found)

    async def resume(
        self, workspace: Workspace, attempt: Attempt | None, kind: OperationKind = "resume"
    ) -> Outcome:
        """No operation if it is running already."""
        refusals.require_living(workspace)
        has_work = needs_resizing(workspace) or (kind == "open" and is_unfinished(workspace.record))
        is_running = workspace.state == "running" and not workspace.operations and not has_work
        if not is_running and not workspace.is_file_first:
            self.limits.require_slot(workspace)
        workspace.withdraw_suspend_request()
        if is_running:
            workspace.note_use()
            self.on_running(workspace)
            return await self._commit(Outcome(workspace), attempt)
        return await self.aim(workspace, kind, attempt)

    async def suspend(self, workspace: Workspace, attempt: Attempt | None) -> Outcome:
        refusals.require_living(workspace)
        if workspace.state == "suspended" and not workspace.operations:
            latest = await self._store.page(OperationRecord, before=None, limit=1, workspace_id=workspace.id)
            refusals.require_living(workspace)
            unchanged = workspace.state == "suspended" and not workspace.operations
            if unchanged and (latest[0].kind, latest[0].state) == ("suspend", "succeeded"):
                return await self._commit(Outcome(workspace, self._operations.freshest(latest[0])), attempt)
        return await self.aim(workspace, "suspend", attempt)

    async def suspend_when_idle(self, workspace: Workspace, seconds: int, attempt: Attempt | None) -> Outcome:
        refusals.require_living(workspace)
        refusals.require_suspendable(workspace)
        if workspace.operations and workspace.operations[-1].kind == "suspend":
            return await self._commit(Outcome(workspace, workspace.operations[-1]), attempt)
        if workspace.state == "running" or workspace.operations:
            workspace.record.suspend_requested_at, workspace.record.suspend_after_seconds = now(), seconds
            self.on_running(workspace)
        return await self._commit(Outcome(workspace), attempt)

    async def cancel_suspend_when_idle(self, workspace: Workspace) -> None:
        if workspace.withdraw_suspend_request():
            await self._store.save(workspace.record)

    async def cancel_suspend(self, workspace: Workspace, operation: OperationRecord) -> None:
        progress = suspension.progress_of(workspace, operation)
        if not progress.accepted:
            suspension.require_open_window(progress, self.stopping)
            await self._operations.call_off(operation)

    async def close_session(
        self, workspace: Workspace, attempt: Attempt | None, why: str = "closed"
    ) -> Outcome:
        if workspace.record.lifetime != "session":
            hint = "Suspend or delete it."
            raise KeyvmError("conflict", "The workspace is persistent.", reason="not_session", hint=hint)
        if workspace.state == "deleted":
            ended = await self._store.page(
                OperationRecord, before=None, limit=1, workspace_id=workspace.id, kind="delete"
            )
            return Outcome(workspace, next(iter(ended), None))
        workspace.record.ended_reason = workspace.record.ended_reason or why
        return await self.aim(workspace, "delete", attempt)

    async def delete(self, workspace: Workspace, attempt: Attempt | None) -> Outcome:
        if workspace.state == "deleted":
            raise refusals.deleted()
        return await self.aim(workspace, "delete", attempt)
