"""Checkpoints are saved copies of a workspace's machine. They change only in the workspace's turn."""

import contextlib
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.models.checkpoints import MAX_REPLACED
from keyvm.models.workspaces import MAX_KEY_LENGTH
from keyvm.runtimes.contract import MachineError
from keyvm.store.database import Store
from keyvm.store.records import CheckpointRecord, WorkspaceRecord, now
from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.machine.drafts import DRAFT_SUFFIX
from keyvm.workspaces.record import Change

AUTOMATIC_LIFETIME = timedelta(days=7)
_REPLACED = ".replaced-"
_RECOVERY_NAME = re.compile(rf"before-(rollback|reset|upgrade)({re.escape(_REPLACED)}\d+)?")
_NUMBERED_NAME = re.compile(rf"(?s)(.*){re.escape(_REPLACED)}(\d{{1,9}})")


def _renamed(checkpoint: CheckpointRecord, others: list[CheckpointRecord]) -> CheckpointRecord:
    """Rename a checkpoint with the next free number. A named checkpoint starts its 7 days now."""
    stem = checkpoint.name[: MAX_KEY_LENGTH - len(_REPLACED) - 10]
    numbered = (_NUMBERED_NAME.fullmatch(one.name) for one in others)
    number = max((int(found[2]) for found in numbered if found and found[1] == stem), default=0) + 1
    expires_at = checkpoint.expires_at or now() + AUTOMATIC_LIFETIME
    return replace(checkpoint, name=f"{stem}{_REPLACED}{number}", expires_at=expires_at)


def _with_own_names(newest: CheckpointRecord, others: list[CheckpointRecord]) -> list[CheckpointRecord]:
    """Return the records to store, so that no two checkpoints have one name."""
    namesakes = [one for one in others if one.name == newest.name]
    if newest.expires_at and any(not one.expires_at for one in namesakes):
        # An automatic checkpoint does not take its name from one that the user made.
        return [_renamed(newest, others)]
    renamed: list[CheckpointRecord] = []
    for namesake in namesakes:
        renamed.append(_renamed(namesake, others + renamed))
    return [*renamed, newest]


def _beyond_the_bound(checkpoints: Iterable[CheckpointRecord]) -> list[CheckpointRecord]:
    """Return the surplus. Two kinds count apart, so a reused name never costs a rollback's way back."""
    expiring = sorted((one for one in checkpoints if one.expires_at), key=lambda one: one.expires_at or now())
    recoveries = [one for one in expiring if _RECOVERY_NAME.fullmatch(one.name)]
    replaced = [one for one in expiring if one not in recoveries and _NUMBERED_NAME.fullmatch(one.name)]
    return recoveries[:-MAX_REPLACED] + replaced[:-MAX_REPLACED]


class Checkpoints:
    def __init__(self, store: Store, folder: Path) -> None:
        self._store = store
        self.folder = folder

    async def of(self, workspace: WorkspaceController) -> list[CheckpointRecord]:
        """Return the workspace's checkpoints, the oldest first."""
        return await self._store.find(CheckpointRecord, workspace_id=workspace.id)

    async def find(self, workspace: WorkspaceController, name_or_id: str) -> CheckpointRecord:
        checkpoints = await self.of(workspace)
        if found := [one for one in checkpoints if name_or_id in (one.name, one.id)]:
            return found[-1]
        names = ", ".join(one.name for one in checkpoints) or "none"
        raise KeyvmError(
            "not_found",
            "The workspace has no such checkpoint.",
            reason="checkpoint_not_found",
            hint=f"It has: {names}.",
        )

    async def clone(self, workspace: WorkspaceController, name_or_id: str, folder: Path) -> CheckpointRecord:
        async def clone(turn: Turn) -> CheckpointRecord:
            await turn.machine.download()
            checkpoint = await self.find(workspace, name_or_id)
            await workspace.runtime.clone(self.folder / checkpoint.id, folder)
            return checkpoint

        return await workspace.run(clone)

    async def delete(self, workspace: WorkspaceController, name_or_id: str) -> None:
        async def delete(turn: Turn) -> None:
            await self.drop(turn, await self.find(workspace, name_or_id))

        await workspace.run(delete)

    async def keep(
        self, turn: Turn, newest: CheckpointRecord, along: Callable[[WorkspaceRecord], Change] = Change
    ) -> str | None:
        """Store a checkpoint together with a change, and rename one that has its name.

        Return a notice if older checkpoints had to go for it.
        """
        workspace = turn.workspace
        others = [one for one in await self.of(workspace) if one.id != newest.id]
        changed = _with_own_names(newest, others)
        everything = {one.id: one for one in (*others, *changed)}
        surplus = _beyond_the_bound(everything.values())

        def decide(record: WorkspaceRecord) -> Change:
            change = along(record)
            others = [*change.others, *(one for one in changed if one not in surplus)]
            return replace(change, others=others, deleting=[*change.deleting, *surplus])

        await workspace.commit(decide)
        for checkpoint in surplus:
            # A prune removes what is left of the folder.
            with contextlib.suppress(OSError, KeyvmError, MachineError):
                await self.remove_folder(turn, checkpoint)
        if not surplus:
            return None
        names = ", ".join(one.name for one in surplus)
        return (
            f"The checkpoint {names} was deleted, because only the last {MAX_REPLACED} of its kind are kept."
        )

    async def drop(self, turn: Turn, checkpoint: CheckpointRecord) -> None:
        """Delete the record first and then the folder, so that a half-deleted checkpoint is never used."""
        await self._store.delete(checkpoint)
        await self.remove_folder(turn, checkpoint)

    async def remove_folder(self, turn: Turn, checkpoint: CheckpointRecord) -> None:
        folder = self.folder / checkpoint.id
        if folder.exists():
            folder.rename(folder.with_suffix(DRAFT_SUFFIX))
        await turn.workspace.runtime.remove(folder.with_suffix(DRAFT_SUFFIX))
