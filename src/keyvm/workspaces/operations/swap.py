"""Putting a new machine in the place of a workspace's own, which stays as a checkpoint.

Rollbacks, resets and upgrades do this. Each step can be told from the folders that exist, so after a crash
the operation is simply run again. After a failure, the old machine is put back.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from keyvm.common import faults
from keyvm.common.errors import KeyvmError
from keyvm.models.workspaces import OperationResult
from keyvm.runtimes.contract import MachineError
from keyvm.runtimes.host.files import fsync
from keyvm.store.records import CheckpointRecord, now
from keyvm.workspaces import refusals
from keyvm.workspaces.checkpoints import AUTOMATIC_LIFETIME
from keyvm.workspaces.controller import Snapshot, Turn
from keyvm.workspaces.events import DiskReplacing
from keyvm.workspaces.machine import losses
from keyvm.workspaces.machine.drafts import Fill, fill_folder
from keyvm.workspaces.operations.base import Toolbox
from keyvm.workspaces.operations.handle import OperationHandle
from keyvm.workspaces.operations.start import start
from keyvm.workspaces.record import Change


@dataclass(frozen=True)
class Replacement:
    # The old machine is kept as a checkpoint of this name.
    recovery_name: str
    fill: Fill
    # This returns the record's new `applied`, once the new machine is in place.
    applied: Callable[[], dict[str, Any]]
    replaces_files: bool


async def swap(turn: Turn, handle: OperationHandle, tools: Toolbox, new: Replacement) -> OperationResult:
    workspace = turn.workspace
    if handle.record.input.get("has_run"):
        await start(turn, handle, tools)
        return OperationResult(recovery_checkpoint_id=handle.id)
    old_folder = tools.checkpoints.folder / handle.id
    is_set_aside = old_folder.exists()
    if not is_set_aside and not workspace.has_disk:
        raise refusals.not_running()
    stored = await tools.host.store.find_one(CheckpointRecord, id=handle.id)
    before = workspace.snapshot()
    live_sessions = workspace.sessions.ids(lost=False)
    recovery = stored or CheckpointRecord(
        id=handle.id,
        workspace_id=workspace.id,
        name=new.recovery_name,
        applied=before.record.applied,
        expires_at=now() + AUTOMATIC_LIFETIME,
    )
    try:
        await _swap_folders(turn, old_folder, new)
        if not stored or not is_set_aside:
            turn.enter("suspended")
            workspace.sessions.lose_all()
            applied = new.applied()
            await workspace.commit(
                lambda record: Change(replace(record, applied=applied, notice=None), [recovery])
            )
        result = await start(turn, handle, tools)
        replacing = DiskReplacing(workspace)
        if new.replaces_files:
            await tools.host.events.emit_and_wait(replacing)
        loss = workspace.runtime.memory_loss(old_folder)
        # Once this is stored, calls change the new machine, so no later failure may undo the swap.
        dropped = await tools.checkpoints.keep(
            turn,
            recovery,
            lambda record: replace(handle.with_input(record, has_run=True), deleting=replacing.void),
        )
    except Exception:
        workspace.sessions.revive(live_sessions)
        workspace.observe(applied=recovery.applied, notice=before.record.notice)
        handle.undone.append(recovery)
        await _swap_back(turn, old_folder)
        await _return_to(turn, before)
        raise
    notices = [result.notice, losses.checkpoint_notice(recovery.name, loss) if loss else None, dropped]
    return result.model_copy(
        update={"recovery_checkpoint_id": recovery.id, "notice": " ".join(filter(None, notices)) or None}
    )


async def _swap_folders(turn: Turn, old: Path, replacement: Replacement) -> None:
    folder = turn.workspace.folder
    runtime = turn.workspace.runtime
    new = old.with_suffix(".new")

    async def save_old() -> None:
        # The caller has asked for these processes to be replaced, so they need not be savable.
        await turn.machine.save(force=True)
        await runtime.settle(folder)

    async def make_new() -> None:
        if not new.exists():
            await fill_folder(runtime, new, replacement.fill)

    if not old.exists():
        if replacement.replaces_files:
            # Neither step needs the other, and neither may be cut off when the other fails.
            for error in filter(None, await asyncio.gather(save_old(), make_new(), return_exceptions=True)):
                raise error
        else:
            await save_old()
            await make_new()
        if not await runtime.make_durable(folder):
            await runtime.sync_disk(folder)
        folder.rename(old)
        faults.reach("old.set_aside")
    if not folder.exists():
        new.rename(folder)
        faults.reach("new.in_place")
        await asyncio.to_thread(fsync, folder.parent, old.parent)


async def _swap_back(turn: Turn, old: Path) -> None:
    """Put the old machine back, without a write to the store, whose failure may be the cause."""
    folder = turn.workspace.folder
    runtime = turn.workspace.runtime
    new = old.with_suffix(".new")
    if old.exists():
        await turn.machine.switch_off()
        if folder.exists():
            with contextlib.suppress(MachineError):
                await runtime.settle(folder)
            folder.rename(new)
        old.rename(folder)
        await asyncio.to_thread(fsync, folder.parent, old.parent)
    await runtime.remove(new)


async def _return_to(turn: Turn, before: Snapshot) -> None:
    if turn.workspace.state != before.state:
        turn.enter("suspended")
        turn.enter("resuming")
        turn.enter(before.state)
    if before.residency == "resident":
        with contextlib.suppress(KeyvmError):
            await turn.machine.wake()
