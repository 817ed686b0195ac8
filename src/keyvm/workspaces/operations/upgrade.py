"""The operations that boot a workspace with today's agent, now or at its next resume."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from keyvm.models.workspaces import OperationResult
from keyvm.workspaces.controller import Turn
from keyvm.workspaces.machine import sizing
from keyvm.workspaces.operations.base import Operation, Toolbox
from keyvm.workspaces.operations.handle import OperationHandle
from keyvm.workspaces.operations.swap import Replacement, swap


class Upgrade(Operation):
    kind = "upgrade"
    goal = "running"

    def input(self) -> dict[str, Any]:
        return {"at": "now"}

    async def run(self, turn: Turn, handle: OperationHandle, tools: Toolbox) -> OperationResult:
        workspace = turn.workspace

        async def fill(draft: Path) -> None:
            await workspace.runtime.clone(workspace.folder, draft)
            await workspace.runtime.upgrade(draft, handle.report)

        def applied() -> dict[str, Any]:
            return workspace.record.applied | {"agent": sizing.todays_agent(workspace.home)}

        try:
            result = await swap(
                turn, handle, tools, Replacement("before-upgrade", fill, applied, replaces_files=False)
            )
        except Exception:
            # A scheduled upgrade that fails must not fail every resume.
            workspace.observe(upgrade_pending=False)
            raise
        workspace.observe(upgrade_pending=False)
        return result.model_copy(update={"upgrade": "applied"})


class ScheduleUpgrade(Operation):
    kind = "upgrade"

    def input(self) -> dict[str, Any]:
        return {"at": "next_resume"}

    async def run(self, turn: Turn, handle: OperationHandle, tools: Toolbox) -> OperationResult:
        await turn.workspace.update(lambda record: replace(record, upgrade_pending=True))
        return OperationResult(upgrade="scheduled")
