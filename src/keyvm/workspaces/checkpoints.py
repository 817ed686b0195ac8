"""Saved copies of a workspace's machine. Callers that change them hold the workspace's lock."""

from datetime import timedelta
from functools import partial
from pathlib import Path

from keyvm.errors import KeyvmError
from keyvm.models.checkpoints import MAX_CHECKPOINTS
from keyvm.models.workspaces import OperationResult
from keyvm.store.database import Store
from keyvm.store.records import CheckpointRecord, OperationRecord, now
from keyvm.workspaces import refusals
from keyvm.workspaces.drafts import DRAFT_SUFFIX, fill_folder
from keyvm.workspaces.power import Power
from keyvm.workspaces.workspace import Workspace

AUTOMATIC_LIFETIME = timedelta(days=7)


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
            await self._store.save(checkpoint)
        except Exception:
            await self._remove_folder(workspace, checkpoint)
            raise
        await self.drop_namesakes(workspace, checkpoint)
        return OperationResult(checkpoint_id=checkpoint.id)

    async def drop_namesakes(self, workspace: Workspace, newest: CheckpointRecord) -> None:
        for other in await self.of(workspace):
            is_same_kind = bool(other.expires_at) == bool(newest.expires_at)
            if other.name == newest.name and other.id != newest.id and is_same_kind:
                await self.drop(workspace, other)

    async def drop(self, workspace: Workspace, checkpoint: CheckpointRecord) -> None:
        """A half-deleted one must never be taken for whole, so its record goes first, and then its name."""
        await self._store.delete(checkpoint)
        await self._remove_folder(workspace, checkpoint)

    async def _remove_folder(self, workspace: Workspace, checkpoint: CheckpointRecord) -> None:
        folder = self.folder / checkpoint.id
        if folder.exists():
            folder.rename(folder.with_suffix(DRAFT_SUFFIX))
        await workspace.runtime.remove(folder.with_suffix(DRAFT_SUFFIX))
