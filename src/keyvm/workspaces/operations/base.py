"""What each kind of operation does when its turn comes. The workspace's lock is held."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from keyvm.models.sizes import ResizeRequest
from keyvm.models.workspaces import OperationResult
from keyvm.workspaces import refusals
from keyvm.workspaces.checkpoints import Checkpoints
from keyvm.workspaces.controller import Workspace
from keyvm.workspaces.machine.driver import Power
from keyvm.workspaces.operations.resize import resize
from keyvm.workspaces.operations.runner import STARTS, OperationHandle, Operations
from keyvm.workspaces.operations.start import Transitions
from keyvm.workspaces.operations.swap import Replacing
from keyvm.workspaces.registry import Registry


class Performer:
    def __init__(
        self,
        registry: Registry,
        operations: Operations,
        power: Power,
        transitions: Transitions,
        checkpoints: Checkpoints,
        replacing: Replacing,
    ) -> None:
        self._registry = registry
        self._operations = operations
        self._power = power
        self._transitions = transitions
        self._checkpoints = checkpoints
        self._replacing = replacing
        self.burst: Callable[[Workspace, OperationHandle], Awaitable[OperationResult]]
        self.on_started: Callable[[Workspace, OperationHandle, OperationResult], None]
        self.before_delete: list[Callable[[Workspace], Awaitable[None]]] = []

    async def perform(self, workspace: Workspace, step: OperationHandle) -> OperationResult:
        if step.record.kind not in ("suspend", "delete"):
            await workspace.keeping.bring(workspace)
        result = await self._perform(workspace, step)
        if workspace.state == "running" and step.record.kind in STARTS:
            await workspace.keeping.note_start(workspace, result)
            self.on_started(workspace, step, result)
        return result

    async def _perform(self, workspace: Workspace, step: OperationHandle) -> OperationResult:
        operation = step.record
        if operation.kind == "delete":
            for clean_up in self.before_delete:
                await clean_up(workspace)
            for checkpoint in await self._checkpoints.of(workspace):
                await self._checkpoints.drop(workspace, checkpoint)
            return await self._transitions.delete(workspace)
        if workspace.state == "deleted":
            raise refusals.deleted()
        if operation.input.get("has_run"):
            await self._transitions.start(workspace, step)
            return OperationResult(recovery_checkpoint_id=operation.id)
        match operation.kind:
            case "suspend":
                return await self._transitions.suspend(workspace, step)
            case "burst":
                return await self.burst(workspace, step)
            case "fork":
                return await self._fork(workspace, step)
            case "resize":
                return await resize(self._power, workspace, ResizeRequest(**operation.input))
            case "snapshot":
                return await self._checkpoints.take(workspace, operation)
            case "rollback":
                return await self._replacing.roll_back(workspace, step)
            case "reset":
                return await self._replacing.reset(workspace, step)
            case "upgrade" if operation.input["at"] == "next_resume":
                await workspace.update(lambda record: replace(record, upgrade_pending=True))
                return OperationResult(upgrade="scheduled")
        if operation.kind == "upgrade" or (
            workspace.record.upgrade_pending and workspace.state == "suspended"
        ):
            return await self._replacing.upgrade(workspace, step)
        return await self._transitions.start(workspace, step)

    async def _fork(self, copy: Workspace, step: OperationHandle) -> OperationResult:
        """Takes the source's lock for the capture alone."""
        given = step.record.input
        find_source = partial(self._registry.get, copy.record.project_id, given["source_workspace_id"])

        async def capture(draft: Path) -> None:
            async with (source := await find_source()).lock:
                await source.keeping.bring(source)
                if not source.folder.exists():
                    raise refusals.deleted() if source.state == "deleted" else refusals.not_running()
                await self._power.copy(source, draft, for_forks=True)
                copy.observe(applied=source.record.applied)
            await copy.store_facts()

        async def take_shared_capture(draft: Path) -> None:
            snapshot = await self._operations.get(given["checkpoint_id"])
            assert snapshot
            await snapshot.require_success()
            async with (source := await find_source()).lock:
                checkpoint = await self._checkpoints.find(source, snapshot.id)
                await source.runtime.clone(self._checkpoints.folder / checkpoint.id, draft)
            copy.observe(applied=checkpoint.applied)
            await copy.store_facts()

        return await self._transitions.fork(
            copy, step, take_shared_capture if "checkpoint_id" in given else capture
        )
