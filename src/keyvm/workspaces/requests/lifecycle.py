"""Lifecycle requests: deciding what each one means now, and storing that intent."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace

from keyvm.errors import KeyvmError
from keyvm.models.workspaces import DesiredState, OperationKind, OperationResult
from keyvm.store.database import Store
from keyvm.store.records import OperationRecord, Record, WorkspaceRecord, now
from keyvm.workspaces import refusals
from keyvm.workspaces.config.shapes import Size
from keyvm.workspaces.controller import Change, Edit, Workspace, without_suspend_request
from keyvm.workspaces.machine.sizing import needs_resizing
from keyvm.workspaces.operations import suspend
from keyvm.workspaces.operations.base import Performer
from keyvm.workspaces.operations.runner import OperationHandle, Operations
from keyvm.workspaces.operations.startup import is_unfinished
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.requests.limits import Limits
from keyvm.workspaces.requests.receipts import Attempt, Outcome
from keyvm.workspaces.tasks import Tasks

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
# These put no workspace to work.
PASSIVE = ("suspend", "delete")
_DELETE_GRACE_SECONDS = 3
# A fork or a backup that is under way gets this long to finish before its source is deleted.
_COPY_GRACE_SECONDS = 120


@dataclass(frozen=True)
class Decision:
    """What a request comes to: the next record, with a new operation, an existing one or none."""

    record: WorkspaceRecord
    new: OperationRecord | None = None
    existing: OperationHandle | None = None
    others: Sequence[Record] = ()
    on_stored: Callable[[], object] = lambda: None


def _aim(workspace: Workspace, record: WorkspaceRecord, kind: OperationKind) -> Decision:
    """Join the last queued operation if it does the same, and ask for a new one if not."""
    record = replace(record, desired_state=_GOAL[kind])
    last = workspace.operations[-1] if workspace.operations else None
    is_alike = last and last.kind in (_STARTS if kind in _STARTS else [kind])
    if last and is_alike and not last.record.input.get("called_off"):
        return Decision(record, existing=last)
    given = {"source_workspace_id": record.forked_from} if kind == "fork" else {}
    return Decision(record, OperationRecord(workspace_id=workspace.id, kind=kind, input=given))


class Lifecycle:
    def __init__(
        self, store: Store, registry: Registry, operations: Operations, performer: Performer, tasks: Tasks
    ) -> None:
        self._store = store
        self._registry = registry
        self._operations = operations
        self._performer = performer
        self._tasks = tasks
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

    @contextlib.contextmanager
    def holding_slots(self, *workspaces: Workspace) -> Iterator[None]:
        """Count the workspaces as at work while the request that starts them is being stored."""
        for workspace in workspaces:
            workspace.pending_starts += 1
            self.limits.note_start(workspace)
        try:
            yield
        finally:
            for workspace in workspaces:
                workspace.pending_starts -= 1

    async def request(
        self,
        workspace: Workspace,
        attempt: Attempt | None,
        decide: Callable[[WorkspaceRecord], Decision],
        *,
        created: bool = False,
    ) -> Outcome:
        """Store what `decide` makes of the request. Its operation is queued only after that."""
        outcome = Outcome(workspace)

        def change(record: WorkspaceRecord) -> Change:
            nonlocal outcome
            decision = decide(record)
            new = OperationHandle(decision.new) if decision.new else None
            outcome = Outcome(workspace, new or decision.existing, created and bool(new))
            others: list[Record] = [*decision.others, *([decision.new] if decision.new else [])]
            if attempt:
                others.append(attempt.receipt(outcome))
            if new and new.kind not in PASSIVE:
                slot.enter_context(self.holding_slots(workspace))

            def on_stored() -> None:
                if new:
                    self.queue(workspace, new)
                elif workspace.state == "running":
                    self.on_running(workspace)
                decision.on_stored()

            return Change(decision.record, others, on_stored=on_stored)

        with contextlib.ExitStack() as slot:
            if created:
                slot.enter_context(self.holding_slots(workspace))
            await workspace.commit(change)
        return outcome

    async def create(
        self, workspace: Workspace, kind: OperationKind, attempt: Attempt | None = None
    ) -> Outcome:
        """Store a new workspace together with the operation that starts it."""
        try:
            return await self.request(
                workspace, attempt, lambda record: _aim(workspace, record, kind), created=True
            )
        except Exception:
            self._registry.discard(workspace)
            raise

    async def aim(
        self,
        workspace: Workspace,
        kind: OperationKind,
        attempt: Attempt | None,
        edit: Edit = lambda record: record,
        *,
        created: bool = False,
    ) -> Outcome:
        return await self.request(
            workspace, attempt, lambda record: _aim(workspace, edit(record), kind), created=created
        )

    async def add(
        self, workspace: Workspace, kind: OperationKind, attempt: Attempt | None, **given: object
    ) -> Outcome:
        """Queue an operation that no other can stand for."""
        starts = kind in _GOAL or given.get("at") == "now"

        def decide(record: WorkspaceRecord) -> Decision:
            refusals.require_living(workspace)
            if starts or kind == "burst":
                self.limits.require_slot(workspace)
            record = replace(record, last_used_at=now())
            if starts:
                record = replace(record, desired_state="running")
            return Decision(record, OperationRecord(workspace_id=workspace.id, kind=kind, input=given))

        return await self.request(workspace, attempt, decide)

    def queue(self, workspace: Workspace, operation: OperationHandle) -> None:
        async def body(operation: OperationHandle) -> OperationResult:
            try:
                return await self._performer.perform(workspace, operation)
            finally:
                if workspace.state == "running":
                    self.on_running(workspace)
                elif workspace.state == "deleted":
                    self._registry.bury(workspace)
                    for listener in self.on_deleted:
                        listener(workspace)
                workspace.plan_changed.set()

        self._operations.run(workspace, operation, body)
        self.limits.note_start(workspace)
        if operation.kind == "delete":
            self._tasks.spawn(self._clear_the_way(workspace, operation))

    async def _clear_the_way(self, workspace: Workspace, deletion: OperationHandle) -> None:
        """End the machine if a delete has to wait, since whatever holds the lock may be waiting for it."""
        copies_until = time.monotonic() + _COPY_GRACE_SECONDS
        while deletion.is_live and deletion.record.state == "queued":
            await deletion.wait_for_change(_DELETE_GRACE_SECONDS)
            is_copied = workspace.copies or any(
                one.record.forked_from == workspace.id and one.state in ("creating", "forking")
                for one in self._registry.loaded()
            )
            is_spared = is_copied and time.monotonic() < copies_until
            if deletion.record.state == "queued" and workspace.machine and not is_spared:
                await workspace.machine.kill()

    async def find_living(self, project_id: str, key: str) -> Workspace | None:
        found = await self._registry.look_at_key(project_id, key)
        workspace = found and await self._registry.take(found.record)
        if workspace and workspace.record.desired_state == "deleted":
            if workspace.state != "deleted":
                deletion = (await self.aim(workspace, "delete", None)).operation
                assert deletion
                await deletion.wait_for_end()
            return None
        return workspace

    async def is_taken(self, project_id: str, key: str) -> bool:
        found = await self._registry.look_at_key(project_id, key)
        if found and found.record.desired_state == "deleted":
            return bool(await self.find_living(project_id, key))
        return bool(found)

    async def resume(
        self,
        workspace: Workspace,
        attempt: Attempt | None,
        kind: OperationKind = "resume",
        edit: Edit = lambda record: record,
    ) -> Outcome:
        """Resume the workspace. There is no operation if it is running already."""

        def decide(before: WorkspaceRecord) -> Decision:
            refusals.require_living(workspace)
            record = without_suspend_request(edit(before))
            has_new_size = Size.of(record) != Size.of(before)
            has_work = has_new_size or needs_resizing(workspace) or (kind == "open" and is_unfinished(record))
            if workspace.state == "running" and not workspace.operations and not has_work:
                return Decision(record, on_stored=workspace.note_use)
            if not workspace.is_file_first:
                self.limits.require_slot(workspace)

            def note_size() -> None:
                workspace.has_untold_size |= has_new_size

            return replace(_aim(workspace, record, kind), on_stored=note_size)

        return await self.request(workspace, attempt, decide)

    async def suspend(self, workspace: Workspace, attempt: Attempt | None) -> Outcome:
        latest = []
        if workspace.state == "suspended" and not workspace.operations:
            latest = await self._store.page(OperationRecord, before=None, limit=1, workspace_id=workspace.id)

        def decide(record: WorkspaceRecord) -> Decision:
            refusals.require_living(workspace)
            if latest and workspace.state == "suspended" and not workspace.operations:
                last = self._operations.freshest(latest[0])
                if (last.kind, last.record.state) == ("suspend", "succeeded"):
                    return Decision(record, existing=last)
            return _aim(workspace, record, "suspend")

        return await self.request(workspace, attempt, decide)

    async def suspend_when_idle(self, workspace: Workspace, seconds: int, attempt: Attempt | None) -> Outcome:
        def decide(record: WorkspaceRecord) -> Decision:
            refusals.require_living(workspace)
            refusals.require_suspendable(workspace)
            if workspace.operations and workspace.operations[-1].kind == "suspend":
                return Decision(record, existing=workspace.operations[-1])
            if workspace.state == "running" or workspace.operations:
                record = replace(record, suspend_requested_at=now(), suspend_after_seconds=seconds)
            return Decision(record)

        return await self.request(workspace, attempt, decide)

    async def cancel_suspend_when_idle(self, workspace: Workspace) -> None:
        if workspace.record.suspend_requested_at:
            await workspace.update(without_suspend_request)

    async def cancel_suspend(self, workspace: Workspace, operation: OperationHandle) -> None:
        """The suspend itself decides whether this has come in time."""

        def decide(record: WorkspaceRecord) -> Change:
            suspend.require_open_window(suspend.progress_of(workspace, operation.record), self.stopping)
            return operation.with_input(record, called_off=True)

        if not operation.called_off.is_set():
            await workspace.commit(decide)
            operation.called_off.set()

    async def close_session(self, workspace: Workspace, attempt: Attempt | None) -> Outcome:
        if workspace.record.lifetime != "session":
            hint = "Suspend or delete it."
            raise KeyvmError("conflict", "The workspace is persistent.", reason="not_session", hint=hint)
        if workspace.state == "deleted":
            ended = await self._store.page(
                OperationRecord, before=None, limit=1, workspace_id=workspace.id, kind="delete"
            )
            return Outcome(workspace, next(map(self._operations.freshest, ended), None))
        return await self.delete(workspace, attempt, "closed")

    async def delete(self, workspace: Workspace, attempt: Attempt | None, why: str | None = None) -> Outcome:
        if workspace.state == "deleted":
            raise refusals.deleted()
        return await self.aim(
            workspace,
            "delete",
            attempt,
            lambda record: replace(record, ended_reason=record.ended_reason or why),
        )
