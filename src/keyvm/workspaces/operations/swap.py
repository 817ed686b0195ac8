"""Rollback, reset and upgrade: a new machine takes the place of the old, which stays as a checkpoint.

Each step can be told from the folders that exist, so after a crash the operation is simply run again.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from keyvm import faults
from keyvm.errors import KeyvmError
from keyvm.host.files import fsync
from keyvm.models.workspaces import OperationResult, State
from keyvm.runtimes.contract import MachineError
from keyvm.store.database import Store
from keyvm.store.records import CheckpointRecord, WorkspaceRecord, now
from keyvm.workspaces import refusals
from keyvm.workspaces.checkpoints import AUTOMATIC_LIFETIME, Checkpoints
from keyvm.workspaces.controller import Change, Workspace
from keyvm.workspaces.machine.drafts import Fill, fill_folder
from keyvm.workspaces.machine.driver import Power
from keyvm.workspaces.machine.sessions import known_sessions
from keyvm.workspaces.machine.sizing import todays_agent
from keyvm.workspaces.operations.runner import OperationHandle
from keyvm.workspaces.operations.start import Transitions

# What the record's `applied` becomes, once the new machine is in place.
Applied = Callable[[], dict[str, Any]]


def _with_applied(applied: dict[str, Any], kept: CheckpointRecord, record: WorkspaceRecord) -> Change:
    return Change(replace(record, applied=applied, notice=None), [kept])


class Replacing:
    """Callers hold the workspace's lock."""

    def __init__(
        self, store: Store, power: Power, transitions: Transitions, checkpoints: Checkpoints
    ) -> None:
        self._store = store
        self._power = power
        self._transitions = transitions
        self._checkpoints = checkpoints
        self.on_replaced: Callable[[Workspace], Awaitable[None]]

    async def roll_back(self, workspace: Workspace, step: OperationHandle) -> OperationResult:
        wanted = step.record.input

        async def fill(draft: Path) -> None:
            source = self._checkpoints.folder / wanted["checkpoint_id"]
            if not source.exists():
                hint = "Choose another checkpoint."
                raise KeyvmError(
                    "not_found", "The checkpoint's files are gone.", reason="checkpoint_not_found", hint=hint
                )
            await workspace.runtime.clone(source, draft)

        result = await self._replace(workspace, step, "before-rollback", fill, lambda: wanted["applied"])
        await self._revive_sessions(workspace)
        await self.on_replaced(workspace)
        return result.model_copy(update={"checkpoint_id": wanted["checkpoint_id"]})

    async def reset(self, workspace: Workspace, step: OperationHandle) -> OperationResult:
        runtime = workspace.runtime

        async def fill(draft: Path) -> None:
            snapshot = self._transitions.snapshot_for(
                workspace, runtime.blueprint_of(workspace.folder), step.report
            )
            await runtime.instantiate(await snapshot, draft)

        def applied() -> dict[str, Any]:
            new = runtime.blueprint_of(workspace.folder)
            return workspace.record.applied | {
                "cpus": new.cpus,
                "memory_mib": new.memory_mib,
                "disk_gib": new.disk_gib,
            }

        result = await self._replace(workspace, step, "before-reset", fill, applied)
        await self.on_replaced(workspace)
        return OperationResult(
            resume_path="reset_blank_layer",
            recovery_checkpoint_id=result.recovery_checkpoint_id,
            notice=None if result.cold_boot_reason else result.notice,
        )

    async def upgrade(self, workspace: Workspace, step: OperationHandle) -> OperationResult:
        runtime = workspace.runtime

        async def fill(draft: Path) -> None:
            await runtime.clone(workspace.folder, draft)
            await runtime.upgrade(draft, step.report)

        try:
            result = await self._replace(
                workspace,
                step,
                "before-upgrade",
                fill,
                lambda: workspace.record.applied | {"agent": todays_agent()},
            )
        except Exception:
            # A scheduled one that fails must not fail every resume.
            workspace.observe(upgrade_pending=False)
            raise
        workspace.observe(upgrade_pending=False)
        return result.model_copy(update={"upgrade": "applied"})

    async def _replace(
        self, workspace: Workspace, step: OperationHandle, name: str, fill: Fill, applied: Applied
    ) -> OperationResult:
        old = self._checkpoints.folder / step.record.id
        new = old.with_suffix(".new")
        if not old.exists() and not workspace.folder.exists():
            raise refusals.not_running()
        kept = await self._store.find_one(CheckpointRecord, id=old.name)
        state, was_resident = workspace.state, workspace.residency == "resident"
        notice = workspace.record.notice
        generation, had = workspace.memory_generation, kept.applied if kept else workspace.record.applied
        try:
            is_swapped = old.exists()
            await self._swap(workspace, old, new, fill)
            if not kept or not is_swapped:
                kept = CheckpointRecord(
                    id=old.name,
                    workspace_id=workspace.id,
                    name=name,
                    applied=had,
                    expires_at=now() + AUTOMATIC_LIFETIME,
                )
                workspace.enter("suspended")
                workspace.memory_generation += 1
                await workspace.commit(partial(_with_applied, applied(), kept))
            result = await self._transitions.start(workspace, step)
            # Once this is stored, calls change the new machine, so no later failure may undo it.
            has_run = partial(step.with_input, has_run=True)
            notices = filter(None, (result.notice, await self._checkpoints.keep(workspace, kept, has_run)))
        except Exception:
            workspace.memory_generation = generation
            workspace.observe(applied=had, notice=notice)
            step.undone += [kept] if kept else []
            await self._swap_back(workspace, old, new)
            await self._return_to(workspace, state, was_resident)
            raise
        return result.model_copy(
            update={"recovery_checkpoint_id": kept.id, "notice": " ".join(notices) or None}
        )

    async def _swap(self, workspace: Workspace, old: Path, new: Path, fill: Fill) -> None:
        runtime = workspace.runtime
        if not old.exists():
            await self._power.close_reader(workspace)
            await self._power.save(workspace)
            await runtime.settle(workspace.folder)
            if not new.exists():
                await fill_folder(runtime, new, fill)
            if not await runtime.make_durable(workspace.folder):
                await runtime.sync_disk(workspace.folder)
            workspace.folder.rename(old)
            faults.reach("old.set_aside")
        if not workspace.folder.exists():
            new.rename(workspace.folder)
            faults.reach("new.in_place")
            await asyncio.to_thread(fsync, workspace.folder.parent, old.parent)

    async def _swap_back(self, workspace: Workspace, old: Path, new: Path) -> None:
        """This needs no write to the store, whose failure may be what is being undone."""
        if old.exists():
            await self._power.switch_off(workspace)
            if workspace.folder.exists():
                with contextlib.suppress(MachineError):
                    await workspace.runtime.settle(workspace.folder)
                workspace.folder.rename(new)
            old.rename(workspace.folder)
            await asyncio.to_thread(fsync, workspace.folder.parent, old.parent)
        await workspace.runtime.remove(new)

    async def _return_to(self, workspace: Workspace, state: State, was_resident: bool) -> None:
        if workspace.state != state:
            workspace.enter("suspended")
            workspace.enter("resuming")
            workspace.enter(state)
        if was_resident:
            with contextlib.suppress(KeyvmError):
                await self._power.wake(workspace)

    async def _revive_sessions(self, workspace: Workspace) -> None:
        """Those that the checkpoint has are back. The others stay lost, and so never run twice."""
        with contextlib.suppress(*refusals.GUEST_FAULTS, KeyvmError):
            known = await known_sessions(await self._power.wake(workspace))
            for session_id in workspace.generation_of_command.keys() & known:
                workspace.generation_of_command[session_id] = workspace.memory_generation
