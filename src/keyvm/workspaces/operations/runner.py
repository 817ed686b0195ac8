"""Running stored operations, one at a time for each workspace, and storing how they ended."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable
from dataclasses import replace
from functools import partial

from keyvm.common import faults, metrics
from keyvm.common.errors import KeyvmError
from keyvm.models.workspaces import Durability, OperationResult
from keyvm.runtimes.contract import MachineError
from keyvm.store.records import OperationRecord, WorkspaceRecord, now
from keyvm.workspaces import refusals
from keyvm.workspaces.backend import MovedError
from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.events import Deleted, OperationEnded, WorkspaceChanged, WorkStarting
from keyvm.workspaces.operations.base import PASSIVE_KINDS, Operation, Toolbox
from keyvm.workspaces.operations.delete import Delete, clear_the_way
from keyvm.workspaces.operations.handle import OperationHandle, failed, succeeded
from keyvm.workspaces.operations.startup import Startups
from keyvm.workspaces.record import Change

_STORE_AGAIN_SECONDS = 1
_log = logging.getLogger(__name__)


class OperationRunner:
    def __init__(self, tools: Toolbox, startups: Startups) -> None:
        self._tools = tools
        self._host = tools.host
        self._index = tools.index
        self._startups = startups

    def submit(self, workspace: WorkspaceController, operation: Operation, handle: OperationHandle) -> None:
        """Queue an operation that has been stored."""
        self._index.track(handle)
        turn = workspace.submit(handle, partial(self._take_turn, operation, handle))
        self._host.tasks.spawn(self._run(workspace, handle, turn), for_request=True)
        self._host.events.emit(WorkStarting(workspace))
        if isinstance(operation, Delete):
            self._host.tasks.spawn(clear_the_way(workspace, handle, self._tools.registry))

    async def _run(
        self,
        workspace: WorkspaceController,
        handle: OperationHandle,
        turn: Awaitable[tuple[OperationRecord, bool]],
    ) -> None:
        try:
            ended, is_stored = await turn
        except MovedError as moved:
            # The operation is stored as unfinished, so the node that has the workspace now runs it again.
            handle.moved = moved
            self._index.retire(handle)
            handle.show(handle.record)
            return
        handle.show(ended)
        fields = {"workspace_id": workspace.id, "operation_id": handle.id, "state": ended.state}
        _log.info("%s ended", handle.kind, extra={"fields": fields})
        metrics.OPERATIONS.labels(handle.kind, ended.state).observe(
            (now() - ended.created_at).total_seconds()
        )
        if not is_stored:
            # Nobody waits for this write: were it lost, the next start would run the operation again.
            await self._insist(workspace, handle)
        await self.settle(workspace, handle)

    async def _take_turn(
        self, operation: Operation, handle: OperationHandle, turn: Turn
    ) -> tuple[OperationRecord, bool]:
        """Return how the operation has ended, and whether that is stored."""
        workspace = turn.workspace
        try:
            if workspace.has_left:
                raise MovedError
            handle.show(replace(handle.record, state="running", started_at=now()))
            faults.reach("operation.begun")
            result = await self._perform(operation, handle, turn)
            is_start = operation.goal == "running" and workspace.state == "running"
            startup = self._startups.plan(workspace, handle, result) if is_start else None
            faults.reach("operation.performed")
            if startup:
                await turn.end()
                await startup()
            ended = succeeded(handle.record, result)
        except Exception as error:
            if isinstance(error, MovedError) and workspace.has_left:
                raise
            ended = self._fail(workspace, operation, handle.record, error)
        self._host.events.emit(OperationEnded(workspace, ended))
        # The caller is about to look at what a failure or a delete has left.
        is_urgent = bool(ended.error) or workspace.state == "deleted"
        return ended, is_urgent and await self._store_end(workspace, handle, ended)

    async def _perform(self, operation: Operation, handle: OperationHandle, turn: Turn) -> OperationResult:
        workspace = turn.workspace
        try:
            if operation.kind not in PASSIVE_KINDS:
                await turn.machine.download()
            operation.require_allowed(workspace)
            result = await operation.run(turn, handle, self._tools)
            if operation.goal == "running" and workspace.state == "running":
                await self._host.backend.note_start(workspace, result)
            return result
        finally:
            if workspace.state == "deleted":
                self._tools.registry.bury(workspace)
                self._host.events.emit(Deleted(workspace))
            self._host.events.emit(WorkspaceChanged(workspace))

    def _fail(
        self, workspace: WorkspaceController, operation: Operation, record: OperationRecord, cause: Exception
    ) -> OperationRecord:
        error = refusals.explain(cause, is_start=operation.goal == "running")
        # A fork that fails deletes its own copy, and then the caller needs the cause.
        is_being_deleted = workspace.record.desired_state == "deleted" and (
            workspace.state != "deleted" or any(one.kind == "delete" for one in workspace.operations)
        )
        if is_being_deleted and operation.kind != "delete":
            # The delete may have ended the machine under this operation.
            error = cause if isinstance(cause, refusals.CanceledError) else refusals.deleted()
        elif error is not cause and error.reason != "host_disk_full":
            _log.error("%s failed", operation.kind, exc_info=cause)
        ended = failed(record, error)
        if workspace.state == "failed":
            when = {"kind": operation.kind, "failed_at": now().isoformat()}
            workspace.observe(failure=(ended.error or {}) | when)
        return ended

    async def _store_end(
        self, workspace: WorkspaceController, handle: OperationHandle, ended: OperationRecord
    ) -> bool:
        def decide(record: WorkspaceRecord) -> Change:
            is_last = all(other is handle for other in workspace.operations)
            if ended.error and is_last and record.desired_state != "deleted":
                # Nothing is left that would take the workspace to the goal of the operation that failed.
                is_suspended = workspace.state == "suspended"
                record = replace(record, desired_state="suspended" if is_suspended else "running")
            return Change(record, [ended], handle.undone)

        with contextlib.suppress(KeyvmError):
            await workspace.commit(decide)
            return True
        return False

    async def _insist(self, workspace: WorkspaceController, handle: OperationHandle) -> None:
        """Retry storing the end, so that a daemon that starts days later does not run the operation again."""
        while not workspace.has_left and not await self._store_end(workspace, handle, handle.record):
            await asyncio.sleep(_STORE_AGAIN_SECONDS)

    async def settle(self, workspace: WorkspaceController, handle: OperationHandle) -> None:
        """Finish the second half of a suspend, which makes it durable, and retire the operation."""
        self._index.track(handle)
        try:
            if handle.record.awaits_durability:
                durability = await self._make_durable(workspace)
                result = (handle.record.result or {}) | {
                    "durable": durability.state == "durable",
                    "durability": durability.model_dump(mode="json"),
                }
                handle.show(replace(handle.record, result=result, awaits_durability=False))
                await self._insist(workspace, handle)
        finally:
            self._index.retire(handle)
        if handle.kind == "suspend":
            await workspace.run(lambda turn: turn.machine.prepare_restore())

    async def _make_durable(self, workspace: WorkspaceController) -> Durability:
        try:
            if await self._host.backend.make_durable(workspace):
                return Durability(state="durable", durable_at=now())
        except (OSError, MachineError) as error:
            if workspace.record.desired_state != "deleted":
                _log.error("a suspended machine could not be synced: %s", error)
                return Durability(state="lost", reason="sync_failed")
        reasons = {"running": "resumed_first", "suspended": "host_lost", "deleted": "deleted_first"}
        return Durability(state="lost", reason=reasons[workspace.record.desired_state])

    async def wait_until_stored(self, workspace: WorkspaceController) -> None:
        """Give the workspace's finished operations one chance to store how they ended."""
        for handle in self._index.live_of(workspace.id):
            await handle.wait_for_end(_STORE_AGAIN_SECONDS, durable=True)
            await self._store_end(workspace, handle, handle.record)
