"""The operation that gives a workspace a fresh machine from its template."""

from pathlib import Path
from typing import Any

from keyvm.models.workspaces import OperationResult
from keyvm.workspaces.controller import Turn
from keyvm.workspaces.operations.base import Operation, Toolbox
from keyvm.workspaces.operations.handle import OperationHandle
from keyvm.workspaces.operations.swap import Replacement, swap


class Reset(Operation):
    kind = "reset"
    goal = "running"

    async def run(self, turn: Turn, handle: OperationHandle, tools: Toolbox) -> OperationResult:
        workspace = turn.workspace

        async def fill(draft: Path) -> None:
            blueprint = workspace.runtime.blueprint_of(workspace.folder)
            snapshot = await tools.templates.snapshot_for(workspace, blueprint, handle.report)
            await workspace.runtime.instantiate(snapshot, draft)

        def applied() -> dict[str, Any]:
            new = workspace.runtime.blueprint_of(workspace.folder)
            sizes = {"cpus": new.cpus, "memory_mib": new.memory_mib, "disk_gib": new.disk_gib}
            return workspace.record.applied | sizes

        result = await swap(
            turn, handle, tools, Replacement("before-reset", fill, applied, replaces_files=True)
        )
        # A fresh machine has no processes to lose, so its boot needs no notice.
        cold_boot = workspace.notices.take_loss() or ""
        return OperationResult(
            resume_path="reset_blank_layer",
            recovery_checkpoint_id=result.recovery_checkpoint_id,
            notice=(result.notice or "").removeprefix(cold_boot).strip() or None,
        )
