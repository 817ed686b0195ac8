"""Saved copies of a workspace's machine. Callers that change them hold the workspace's lock."""

import contextlib
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path

from keyvm.errors import KeyvmError
from keyvm.models.checkpoints import MAX_CHECKPOINTS, MAX_REPLACED
from keyvm.models.workspaces import MAX_KEY_LENGTH, OperationResult
from keyvm.runtimes.contract import MachineError
from keyvm.store.database import Store
from keyvm.store.records import CheckpointRecord, OperationRecord, WorkspaceRecord, now
from keyvm.workspaces import refusals
from keyvm.workspaces.controller import Change, Workspace
from keyvm.workspaces.machine.drafts import DRAFT_SUFFIX, fill_folder
from keyvm.workspaces.machine.driver import Power

AUTOMATIC_LIFETIME = timedelta(days=7)
_REPLACED = ".replaced-"
_RECOVERY_NAME = re.compile(rf"before-(rollback|reset|upgrade)({re.escape(_REPLACED)}\d+)?")
_NUMBERED_NAME = re.compile(rf"(?s)(.*){re.escape(_REPLACED)}(\d{{1,9}})")


def _renamed(checkpoint: CheckpointRecord, others: list[CheckpointRecord]) -> CheckpointRecord:
    """Give it the next free number. A named checkpoint starts its 7 days now."""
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
    """The two kinds are counted apart, so that a name used in a loop never costs a rollback's way back."""
    expiring = sorted((one for one in checkpoints if one.expires_at), key=lambda one: one.expires_at or now())
    recoveries = [one for one in expiring if _RECOVERY_NAME.fullmatch(one.name)]
    replaced = [one for one in expiring if one not in recoveries and _NUMBERED_NAME.fullmatch(one.name)]
    return recoveries[:-MAX_REPLACED] + replaced[:-MAX_REPLACED]


class Checkpoints:
    def __init__(self, store: Store, power: Power, folder: Path) -> None:
        self._store = store
        self._power = power
        self.folder = folder

    async def of(self, workspace: Workspace) -> list[CheckpointRecord]:
        """The oldest first."""
        return await self._store.find(CheckpointRecord, workspace_id=workspace.id)

    async def find(self, workspace: Workspace, name_or_id: str) -> CheckpointRecord:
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

    async def take(self, workspace: Workspace, operation: OperationRecord) -> OperationResult:
        name, folder = operation.input.get("label") or operation.id, self.folder / operation.id
        is_for_forks = "forks" in operation.input
        kept = [one for one in await self.of(workspace) if one.name != name and not one.expires_at]
        if len(kept) >= MAX_CHECKPOINTS and not is_for_forks:
            raise KeyvmError(
                "conflict",
                f"A workspace may have {MAX_CHECKPOINTS} checkpoints.",
                reason="checkpoint_limit",
                hint="Use the name of one that may be replaced, or delete one.",
            )
        if not workspace.folder.exists():
            raise refusals.not_running()
        if not folder.exists():
            capture = partial(self._power.copy, workspace, for_forks=bool(operation.input.get("forks")))
            await fill_folder(workspace.runtime, folder, capture)
        checkpoint = CheckpointRecord(
            id=operation.id,
            workspace_id=workspace.id,
            name=name,
            applied=workspace.record.applied,
            expires_at=now() + AUTOMATIC_LIFETIME if is_for_forks else None,
        )
        try:
            if not is_for_forks:
                await workspace.runtime.make_durable(folder)
                await workspace.keeping.secure(workspace, checkpoint)
            notice = await self.keep(workspace, checkpoint)
        except Exception:
            await self._remove_folder(workspace, checkpoint)
            raise
        return OperationResult(checkpoint_id=checkpoint.id, notice=notice)

    async def keep(
        self,
        workspace: Workspace,
        newest: CheckpointRecord,
        along: Callable[[WorkspaceRecord], Change] = Change,
    ) -> str | None:
        """Store a checkpoint, and give one that has its name another. Return what had to go for it."""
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
            # A prune removes what is left of it.
            with contextlib.suppress(OSError, KeyvmError, MachineError):
                await self._remove_folder(workspace, checkpoint)
        if not surplus:
            return None
        names = ", ".join(one.name for one in surplus)
        return (
            f"The checkpoint {names} was deleted, because only the last {MAX_REPLACED} of its kind are kept."
        )

    async def drop(self, workspace: Workspace, checkpoint: CheckpointRecord) -> None:
        """A half-deleted one must never be taken for whole, so its record goes first, and then its name."""
        await self._store.delete(checkpoint)
        await self._remove_folder(workspace, checkpoint)

    async def _remove_folder(self, workspace: Workspace, checkpoint: CheckpointRecord) -> None:
        folder = self.folder / checkpoint.id
        if folder.exists():
            folder.rename(folder.with_suffix(DRAFT_SUFFIX))
        await workspace.runtime.remove(folder.with_suffix(DRAFT_SUFFIX))
