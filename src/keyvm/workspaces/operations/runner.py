"""Operations: stored before they take effect, run one at a time for each workspace, and waited for."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import datetime
from typing import Any

from keyvm import faults, metrics
from keyvm.errors import KeyvmError
from keyvm.models.workspaces import Durability, OperationKind, OperationResult
from keyvm.runtimes.contract import MachineError
from keyvm.store.database import Store
from keyvm.store.records import OperationRecord, Record, WorkspaceRecord, now
from keyvm.workspaces import refusals
from keyvm.workspaces.backend import MovedError
from keyvm.workspaces.controller import Change, Workspace
from keyvm.workspaces.tasks import Tasks

# The operations that can start a machine.
STARTS = ("open", "resume", "fork", "rollback", "reset", "upgrade")
_STORE_AGAIN_SECONDS = 1
_log = logging.getLogger(__name__)


class OperationHandle:
    """An operation's latest record, and the means to wait for the next."""

    def __init__(self, record: OperationRecord) -> None:
        self.record = record
        self.called_off = asyncio.Event()
        if record.input.get("called_off"):
            self.called_off.set()
        # What its body leaves to be done without the workspace's lock, before the operation ends.
        self.sequels: list[Callable[[], Awaitable[None]]] = []
        # What a failure has made void. These records are deleted together with the operation's end.
        self.undone: list[Record] = []
        # Only an operation that this daemon runs can change here.
        self.is_live = False
        # It is set when another node of the cluster has taken over.
        self.moved: MovedError | None = None
        self._changed = asyncio.Event()

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def kind(self) -> OperationKind:
        return self.record.kind

    def show(self, record: OperationRecord) -> None:
        self.record = replace(record, updated_at=now())
        self._changed.set()
        self._changed = asyncio.Event()

    def report(self, doing: str) -> None:
        self.show(replace(self.record, state_reason=doing))

    def with_input(self, workspace_record: WorkspaceRecord, **more: object) -> Change:
        """Return the change that adds to the operation's input, for a daemon that has to run it again."""

        def extended() -> OperationRecord:
            return replace(self.record, input=self.record.input | more)

        return Change(workspace_record, [extended()], on_stored=lambda: self.show(extended()))

    def _is_over(self, durable: bool) -> bool:
        record = self.record
        return not self.is_live or bool(record.completed_at and not (durable and record.awaits_durability))

    async def wait_for_change(self, seconds: float | None) -> None:
        if not self._is_over(durable=True):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._changed.wait()
        if self.moved:
            raise MovedError(self.moved.node_id)

    async def wait_for_end(
        self, seconds: float | None = None, *, durable: bool = False, or_queue: bool = False
    ) -> None:
        """With `or_queue`, it also returns while the operation waits for memory."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self._is_over(durable):
                    if or_queue and self.record.state == "capacity_pending":
                        return
                    await self.wait_for_change(None)

    async def require_success(self) -> None:
        """Wait for the end, and raise the operation's error if it has one."""
        await self.wait_for_end()
        if self.record.error:
            raise refusals.failure_of(self.record.error)


Body = Callable[[OperationHandle], Awaitable[OperationResult]]


def failed(operation: OperationRecord, error: KeyvmError) -> OperationRecord:
    described: dict[str, Any] = {
        "code": error.code,
        "message": error.message,
        "retryable": error.retryable,
        "details": error.details,
        "operation_id": operation.id,
    }
    return replace(
        operation,
        state="canceled" if isinstance(error, refusals.CanceledError) else "failed",
        error=described,
        state_reason=None,
        completed_at=now(),
        updated_at=now(),
    )


def _succeeded(operation: OperationRecord, result: OperationResult) -> OperationRecord:
    if result.durable is not None:
        result.durability = Durability(state="durable", durable_at=now())
        if not result.durable:
            result.durability = Durability(state="pending")
    return replace(
        operation,
        state="succeeded",
        result=result.model_dump(mode="json", exclude_none=True),
        awaits_durability=result.durable is False,
        state_reason=None,
        completed_at=now(),
    )


class Operations:
    def __init__(self, store: Store, tasks: Tasks) -> None:
        self._store = store
        self._tasks = tasks
        self._live: dict[str, OperationHandle] = {}

    def _track(self, operation: OperationHandle) -> None:
        operation.is_live = True
        self._live[operation.id] = operation

    def _retire(self, operation: OperationHandle) -> None:
        operation.is_live = False
        del self._live[operation.id]

    def run(self, workspace: Workspace, operation: OperationHandle, body: Body) -> None:
        """Queue an operation that has been stored."""
        workspace.operations.append(operation)
        self._track(operation)
        self._tasks.spawn(self._run(workspace, operation, body), for_request=True)

    async def _run(self, workspace: Workspace, operation: OperationHandle, body: Body) -> None:
        async with contextlib.AsyncExitStack() as locked:
            await locked.enter_async_context(workspace.lock)
            try:
                if workspace.has_left:
                    raise MovedError
                operation.show(replace(operation.record, state="running", started_at=now()))
                faults.reach("operation.begun")
                result = await body(operation)
                faults.reach("operation.performed")
                for sequel in operation.sequels:
                    await locked.aclose()
                    await sequel()
                ended = _succeeded(operation.record, result)
            except Exception as error:
                if isinstance(error, MovedError) and workspace.has_left:
                    self._let_go(workspace, operation, error)
                    return
                ended = self._fail(workspace, operation.record, error)
            is_stored = False
            if ended.error or workspace.state == "deleted":
                # The caller is about to look at what the failure or the delete has left.
                is_stored = await self._store_end(workspace, operation, ended)
            workspace.operations.remove(operation)
            operation.show(ended)
        fields = {"workspace_id": workspace.id, "operation_id": operation.id, "state": ended.state}
        _log.info("%s ended", operation.kind, extra={"fields": fields})
        took = (now() - ended.created_at).total_seconds()
        metrics.OPERATIONS.labels(operation.kind, ended.state).observe(took)
        if not is_stored:
            # Nobody waits for this write: were it lost, the next start would run the operation again.
            await self._insist(workspace, operation)
        await self.settle(workspace, operation)

    def _let_go(self, workspace: Workspace, operation: OperationHandle, moved: MovedError) -> None:
        """It is stored as unfinished, so the node that has the workspace now runs it again."""
        workspace.operations.remove(operation)
        operation.moved = moved
        self._retire(operation)
        operation.show(operation.record)

    async def _store_end(
        self, workspace: Workspace, operation: OperationHandle, ended: OperationRecord
    ) -> bool:
        def decide(record: WorkspaceRecord) -> Change:
            is_last = all(other is operation for other in workspace.operations)
            if ended.error and is_last and record.desired_state != "deleted":
                # Nothing is left that would take the workspace to the goal of the operation that failed.
                is_suspended = workspace.state == "suspended"
                record = replace(record, desired_state="suspended" if is_suspended else "running")
            return Change(record, [ended], operation.undone)

        with contextlib.suppress(KeyvmError):
            await workspace.commit(decide)
            return True
        return False

    async def _insist(self, workspace: Workspace, operation: OperationHandle) -> None:
        """One that failed on a full disk must not be run again by a daemon that starts days later."""
        while not workspace.has_left and not await self._store_end(workspace, operation, operation.record):
            await asyncio.sleep(_STORE_AGAIN_SECONDS)

    def _fail(self, workspace: Workspace, operation: OperationRecord, cause: Exception) -> OperationRecord:
        error = refusals.explain(cause, is_start=operation.kind in STARTS)
        if workspace.record.desired_state == "deleted" and operation.kind != "delete":
            # The delete may have ended the machine under this operation.
            error = cause if isinstance(cause, refusals.CanceledError) else refusals.deleted()
        elif error is not cause and error.reason != "host_disk_full":
            _log.error("%s failed", operation.kind, exc_info=cause)
        ended = failed(operation, error)
        if workspace.state == "failed":
            when = {"kind": operation.kind, "failed_at": now().isoformat()}
            workspace.observe(failure=(ended.error or {}) | when)
        return ended

    async def settle(self, workspace: Workspace, operation: OperationHandle) -> None:
        """Finish a suspend's second half, the fsync, and retire the operation."""
        self._track(operation)
        try:
            if operation.record.awaits_durability:
                durability = await self._make_durable(workspace)
                result = (operation.record.result or {}) | {
                    "durable": durability.state == "durable",
                    "durability": durability.model_dump(mode="json"),
                }
                operation.show(replace(operation.record, result=result, awaits_durability=False))
                await self._insist(workspace, operation)
        finally:
            self._retire(operation)
        if operation.kind == "suspend":
            await workspace.stand_by()

    async def _make_durable(self, workspace: Workspace) -> Durability:
        try:
            if await workspace.keeping.make_durable(workspace):
                return Durability(state="durable", durable_at=now())
        except (OSError, MachineError) as error:
            if workspace.record.desired_state != "deleted":
                _log.error("a suspended machine could not be synced: %s", error)
                return Durability(state="lost", reason="sync_failed")
        reasons = {"running": "resumed_first", "suspended": "host_lost", "deleted": "deleted_first"}
        return Durability(state="lost", reason=reasons[workspace.record.desired_state])

    async def get(self, operation_id: str) -> OperationHandle | None:
        if live := self._live.get(operation_id):
            return live
        stored = await self._store.find_one(OperationRecord, id=operation_id)
        return self.freshest(stored) if stored else None

    async def wait_until_stored(self, workspace: Workspace) -> None:
        """Give the workspace's finished operations one chance to store how they ended."""
        for operation in [one for one in self._live.values() if one.record.workspace_id == workspace.id]:
            await operation.wait_for_end(_STORE_AGAIN_SECONDS, durable=True)
            await self._store_end(workspace, operation, operation.record)

    def has_live(self, workspace: Workspace) -> bool:
        return any(one.record.workspace_id == workspace.id for one in self._live.values())

    def oldest_start(self) -> datetime:
        """Of those that have not ended."""
        unfinished = (one.record for one in self._live.values() if not one.record.completed_at)
        return min((one.created_at for one in unfinished), default=now())

    def freshest(self, stored: OperationRecord) -> OperationHandle:
        return self._live.get(stored.id) or OperationHandle(stored)
