"""The operation that makes a workspace as a copy of another. It belongs to the copy."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from keyvm.models.workspaces import OperationResult
from keyvm.workspaces import refusals
from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.machine.drafts import fill_folder
from keyvm.workspaces.operations.base import Operation, Toolbox
from keyvm.workspaces.operations.delete import mark_deleted
from keyvm.workspaces.operations.handle import OperationHandle
from keyvm.workspaces.operations.start import restore_or_boot


@dataclass(frozen=True)
class Fork(Operation):
    kind = "fork"
    goal = "running"
    source_workspace_id: str
    # Forks that are made together all start from this checkpoint of the source.
    checkpoint_id: str | None = None

    async def run(self, turn: Turn, handle: OperationHandle, tools: Toolbox) -> OperationResult:
        copy = turn.workspace
        turn.enter("forking")
        try:
            if not copy.has_disk:
                await fill_folder(copy.runtime, copy.folder, partial(self._capture, copy, tools))
            await tools.host.backend.upload(copy)
            result = await restore_or_boot(turn, handle, tools)
        except Exception:
            # Without a disk there is nothing to keep, and an open must not find an empty "copy".
            if not copy.has_disk:
                mark_deleted(turn)
            elif copy.state != "suspended":
                turn.enter("failed")
            raise
        return result.model_copy(update={"start_path": "fork", "durable": True})

    async def _capture(self, copy: WorkspaceController, tools: Toolbox, draft: Path) -> None:
        """Copy the source, in a turn of its own that lasts no longer than the copying."""

        async def copy_source(turn: Turn) -> dict[str, Any]:
            await turn.machine.download()
            if not source.has_disk:
                raise refusals.deleted() if source.state == "deleted" else refusals.not_running()
            await turn.machine.copy_to(draft, for_forks=True)
            return source.record.applied

        source = await tools.registry.get(copy.record.project_id, self.source_workspace_id)
        if self.checkpoint_id:
            checkpoint = await tools.index.get(self.checkpoint_id)
            assert checkpoint
            await checkpoint.require_success()
            applied = (await tools.checkpoints.clone(source, self.checkpoint_id, draft)).applied
        else:
            applied = await source.run(copy_source)
        copy.observe(applied=applied)
        await copy.store_facts()
