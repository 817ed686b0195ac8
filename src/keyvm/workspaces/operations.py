"""Operations: stored before they take effect, run one at a time for each workspace, and waited for."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from keyvm import faults, metrics
from keyvm.errors import KeyvmError
from keyvm.models.workspaces import Durability, OperationResult
from keyvm.runtimes.contract import MachineError
from keyvm.store.database import Store
from keyvm.store.records import OperationRecord, now
from keyvm.workspaces import refusals
from keyvm.workspaces.keeping import MovedError
from keyvm.workspaces.tasks import Tasks
from keyvm.workspaces.workspace import Workspace


@dataclass(frozen=True)
class Step:
    """An operation as its body sees it."""

    operation: OperationRecord
    announce: Callable[[], None]
    called_off: asyncio.Event
    # What the body leaves to be done without the workspace's lock, before the operation ends.
    sequels: list[Callable[[], Awaitable[None]]] = field(default_factory=list)

    def report(self, doing: str) -> None:
        self.operation.state_reason = doing
        self.announce()


Body = Callable[[Step], Awaitable[OperationResult]]
_STORE_AGAIN_SECONDS = 1
_log = logging.getLogger(__name__)


def error_of(operation: OperationRecord, error: KeyvmError) -> dict[str, Any]:
    return {
        "code": error.code,
        "message": error.message,
        "retryable": error.retryable,
        "details": error.details,
        "operation_id": operation.id,
    }


class Operations:
    def __init__(self, store: Store, tasks: Tasks) -> None:
        self._store = store
        self._tasks = tasks
        # Those that can still change, each with the event that its next change sets.
        self._live: dict[str, tuple[OperationRecord, asyncio.Event]] = {}
        self._called_off: dict[str, asyncio.Event] = {}

    def run(
        self, workspace: Workspace, operation: OperationRecord, body: Body, stored: Awaitable[None]
    ) -> None:
        """Queue the operation now; it takes effect only once `stored` has succeeded."""
        workspace.operations.append(operation)
        self._live[operation.id] = operation, asyncio.Event()
        self._called_off[operation.id] = asyncio.Event()
        if operation.input.get("called_off"):
            self._called_off[operation.id].set()
        self._tasks.spawn(self._run(workspace, operation, body, stored), for_request=True)

    async def call_off(self, operation: OperationRecord) -> None:
        """Its body decides whether that comes in time."""
        operation.input = operation.input | {"called_off": True}
        self._called_off[operation.id].set()
        await self._store.save(operation)

    async def _run(
        self, workspace: Workspace, operation: OperationRecord, body: Body, stored: Awaitable[None]
    ) -> None:
        step = Step(operation, lambda: self._announce(operation), self._called_off[operation.id])
        async with contextlib.AsyncExitStack() as locked:
            await locked.enter_async_context(workspace.lock)
            try:
                await stored
                if workspace.has_left:
                    raise MovedError
                operation.state, operation.started_at = "running", now()
                self._announce(operation)
                faults.reach("operation.begun")
                result = await body(step)
                faults.reach("operation.performed")
                for sequel in step.sequels:
                    await locked.aclose()
                    await sequel()
                self._succeed(operation, result)
            except Exception as error:
                if isinstance(error, MovedError) and workspace.has_left:
                    self._let_go(workspace, operation, error)
                    return
                self._fail(workspace, operation, error)
            operation.state_reason, operation.completed_at = None, now()
            workspace.operations.remove(operation)
            del self._called_off[operation.id]
            self._announce(operation)
            # Nobody waits for this write: were it lost, the next start would run the operation again.
            saved = self._store.save(workspace.record, operation)
        fields = {"workspace_id": workspace.id, "operation_id": operation.id, "state": operation.state}
        _log.info("%s ended", operation.kind, extra={"fields": fields})
        took = (now() - operation.created_at).total_seconds()
        metrics.OPERATIONS.labels(operation.kind, operation.state).observe(took)
        await self._insist(saved, workspace, operation)
        await self.settle(workspace, operation)

    def _let_go(self, workspace: Workspace, operation: OperationRecord, moved: MovedError) -> None:
        """It is stored as unfinished, so the node that has the workspace now runs it again."""
        workspace.operations.remove(operation)
        del self._called_off[operation.id]
        operation.input = operation.input | {"moved_to": moved.node_id}
        self._live.pop(operation.id)[1].set()

    async def _insist(self, saved: Awaitable[None], workspace: Workspace, operation: OperationRecord) -> None:
        """One that failed on a full disk must not be run again by a daemon that starts days later."""
        while not workspace.has_left:
            with contextlib.suppress(KeyvmError):
                await saved
                return
            await asyncio.sleep(_STORE_AGAIN_SECONDS)
            saved = self._store.save(workspace.record, operation)

    def _succeed(self, operation: OperationRecord, result: OperationResult) -> None:
        if result.durable is not None:
            operation.awaits_durability = not result.durable
            result.durability = Durability(state="durable", durable_at=now())
            if not result.durable:
                result.durability = Durability(state="pending")
        operation.state, operation.result = "succeeded", result.model_dump(mode="json", exclude_none=True)

    def _fail(self, workspace: Workspace, operation: OperationRecord, cause: Exception) -> None:
        error = refusals.explain(cause)
        if error is not cause and error.reason != "host_disk_full":
            _log.error("%s failed", operation.kind, exc_info=cause)
        operation.state = "canceled" if isinstance(error, refusals.CanceledError) else "failed"
        operation.error = error_of(operation, error)
        if workspace.state == "failed":
            workspace.record.failure = operation.error | {
                "kind": operation.kind,
                "failed_at": now().isoformat(),
            }

    async def settle(self, workspace: Workspace, operation: OperationRecord) -> None:
        """Finish a suspend's second half, the fsync, and retire the operation."""
        self._live.setdefault(operation.id, (operation, asyncio.Event()))
        try:
            if operation.awaits_durability:
                durability = await self._make_durable(workspace)
                outcome = {
                    "durable": durability.state == "durable",
                    "durability": durability.model_dump(mode="json"),
                }
                operation.result, operation.awaits_durability = (operation.result or {}) | outcome, False
                self._announce(operation)
                await self._insist(self._store.save(operation), workspace, operation)
        finally:
            del self._live[operation.id]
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

    def _announce(self, operation: OperationRecord) -> None:
        operation.updated_at = now()
        self._live[operation.id][1].set()
        self._live[operation.id] = operation, asyncio.Event()

    async def get(self, operation_id: str) -> OperationRecord | None:
        if live := self._live.get(operation_id):
            return live[0]
        return await self._store.find_one(OperationRecord, id=operation_id)

    def has_live(self, workspace: Workspace) -> bool:
        return any(one.workspace_id == workspace.id for one, _ in self._live.values())

    def oldest_start(self) -> datetime:
        """Of those that have not ended."""
        return min((one.created_at for one, _ in self._live.values() if not one.completed_at), default=now())

    def freshest(self, stored: OperationRecord) -> OperationRecord:
        return self._live[stored.id][0] if stored.id in self._live else stored

    async def wait_for_change(self, operation: OperationRecord, seconds: float | None) -> None:
        if operation.id in self._live and (not operation.completed_at or operation.awaits_durability):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._live[operation.id][1].wait()
        if "moved_to" in operation.input:
            raise MovedError(operation.input["moved_to"])

    async def wait_for_end(
        self, operation: OperationRecord, seconds: float | None, durable: bool = False, or_queue: bool = False
    ) -> None:
        """With `or_queue`, it also returns while the operation waits for memory."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while operation.id in self._live and (
                    not operation.completed_at or (durable and operation.awaits_durability)
                ):
                    if or_queue and operation.state == "capacity_pending":
                        return
                    await self.wait_for_change(operation, None)
