"""Storing a request once, however often it is sent, and only then queueing its operation."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace

from keyvm.common.errors import KeyvmError
from keyvm.common.events import Events
from keyvm.store.database import Store
from keyvm.store.records import Record, WorkspaceRecord
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.events import WorkspaceChanged, WorkStarting
from keyvm.workspaces.operations.base import PASSIVE_KINDS, Operation
from keyvm.workspaces.operations.handle import OperationHandle
from keyvm.workspaces.operations.index import OperationIndex
from keyvm.workspaces.operations.runner import OperationRunner
from keyvm.workspaces.record import Change
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.requests.receipts import Attempt, Outcome


@dataclass(frozen=True)
class Decision:
    """A request comes to the workspace's next record, with a new operation, an existing one or none."""

    record: WorkspaceRecord
    new: Operation | None = None
    existing: OperationHandle | None = None
    others: Sequence[Record] = ()
    on_stored: Callable[[], object] = lambda: None


def join_or_queue(workspace: WorkspaceController, record: WorkspaceRecord, operation: Operation) -> Decision:
    """Join the last operation in the workspace's queue if it does the same, and add this one if not."""
    record = replace(record, desired_state=operation.goal or record.desired_state)
    if workspace.operations and operation.can_join(workspace.operations[-1].record):
        return Decision(record, existing=workspace.operations[-1])
    return Decision(record, operation)


@dataclass
class Dispatcher:
    store: Store
    events: Events
    registry: Registry
    index: OperationIndex
    runner: OperationRunner
    is_stopping: bool = False

    def lock(self, name: object) -> AbstractAsyncContextManager[object]:
        """Return the lock of a name, such as a key. In a cluster it holds across the nodes."""
        return self.store.locked(repr(name))

    def refuse_while_stopping(self) -> None:
        if self.is_stopping:
            raise KeyvmError(
                "service_unavailable", "The daemon is stopping.", hint="Try again shortly.", retryable=True
            )

    async def once(self, attempt: Attempt | None, request: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """Make the request, unless it is a repeat: then find what it did the first time."""
        self.refuse_while_stopping()
        if not attempt:
            return await request()
        async with self.lock(attempt.id):
            receipt = await attempt.find_receipt(self.store)
            if not receipt:
                return await request()
        workspace = await self.registry.look_at(attempt.project_id, receipt.workspace_id)
        operation = await self.index.get(receipt.operation_id) if receipt.operation_id else None
        return Outcome(workspace, operation, receipt.created_workspace)

    @contextlib.contextmanager
    def holding_slots(self, *workspaces: WorkspaceController) -> Iterator[None]:
        """Count the workspaces as at work while the request that starts them is being stored."""
        with contextlib.ExitStack() as held:
            for workspace in workspaces:
                held.enter_context(workspace.activity.starts.add(None))
                self.events.emit(WorkStarting(workspace))
            yield

    async def request(
        self,
        workspace: WorkspaceController,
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
            others = list(decision.others)
            outcome = Outcome(workspace, decision.existing)
            if decision.new:
                others.append(stored := decision.new.to_record(workspace.id))
                outcome = Outcome(workspace, OperationHandle(stored), created)
                if decision.new.kind not in PASSIVE_KINDS:
                    slot.enter_context(self.holding_slots(workspace))
            if attempt:
                others.append(attempt.receipt(outcome))

            def on_stored() -> None:
                if decision.new and outcome.operation:
                    self.runner.submit(workspace, decision.new, outcome.operation)
                else:
                    self.events.emit(WorkspaceChanged(workspace))
                decision.on_stored()

            return Change(decision.record, others, on_stored=on_stored)

        with contextlib.ExitStack() as slot:
            if created:
                slot.enter_context(self.holding_slots(workspace))
            await workspace.commit(change)
        return outcome

    async def submit(self, workspace: WorkspaceController, operation: Operation) -> OperationHandle:
        """Store and queue an operation that the daemon wants itself."""
        outcome = await self.request(
            workspace, None, lambda record: join_or_queue(workspace, record, operation)
        )
        assert outcome.operation
        return outcome.operation

    async def create(
        self, workspace: WorkspaceController, operation: Operation, attempt: Attempt | None
    ) -> Outcome:
        """Store a new workspace together with the operation that starts it."""
        try:
            return await self.request(
                workspace, attempt, lambda record: join_or_queue(workspace, record, operation), created=True
            )
        except Exception:
            self.registry.discard(workspace)
            raise
