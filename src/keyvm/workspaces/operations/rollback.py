"""The operation that takes a workspace back to a checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keyvm.common.errors import KeyvmError
from keyvm.models.workspaces import OperationResult
from keyvm.workspaces.controller import Turn
from keyvm.workspaces.operations.base import Operation, Toolbox
from keyvm.workspaces.operations.handle import OperationHandle
from keyvm.workspaces.operations.swap import Replacement, swap


@dataclass(frozen=True)
class Rollback(Operation):
    kind = "rollback"
    goal = "running"
    checkpoint_id: str
    # This is the size that the checkpoint's machine has.
    applied: dict[str, Any]

    async def run(self, turn: Turn, handle: OperationHandle, tools: Toolbox) -> OperationResult:
        workspace = turn.workspace

        async def fill(draft: Path) -> None:
            source = tools.checkpoints.folder / self.checkpoint_id
            if not source.exists():
                hint = "Choose another checkpoint."
                raise KeyvmError(
                    "not_found", "The checkpoint's files are gone.", reason="checkpoint_not_found", hint=hint
                )
            await workspace.runtime.clone(source, draft)

        new = Replacement("before-rollback", fill, lambda: self.applied, replaces_files=True)
        result = await swap(turn, handle, tools, new)
        # The sessions that the checkpoint has are back. The others stay lost, and so never run twice.
        await workspace.sessions.revive_known_to(workspace.agent)
        return result.model_copy(update={"checkpoint_id": self.checkpoint_id})
