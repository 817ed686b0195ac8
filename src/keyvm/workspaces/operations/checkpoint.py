"""The operation that takes a checkpoint. The API calls its kind `snapshot`."""

from dataclasses import dataclass
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.models.checkpoints import MAX_CHECKPOINTS
from keyvm.models.workspaces import OperationResult
from keyvm.store.records import CheckpointRecord, now
from keyvm.workspaces.checkpoints import AUTOMATIC_LIFETIME
from keyvm.workspaces.controller import Turn
from keyvm.workspaces.machine import losses
from keyvm.workspaces.machine.drafts import fill_folder
from keyvm.workspaces.operations.base import Operation, Toolbox
from keyvm.workspaces.operations.handle import OperationHandle


@dataclass(frozen=True)
class Checkpoint(Operation):
    kind = "snapshot"
    needs_disk = True
    label: str | None = None
    # With a list, even an empty one, the checkpoint only serves these forks or a build, and then goes.
    forks: list[str] | None = None

    async def run(self, turn: Turn, handle: OperationHandle, tools: Toolbox) -> OperationResult:
        workspace = turn.workspace
        checkpoints = tools.checkpoints
        name = self.label or self.id
        folder = checkpoints.folder / self.id
        is_temporary = self.forks is not None
        earlier = await checkpoints.of(workspace)
        kept = [one for one in earlier if one.name != name and not one.expires_at]
        if len(kept) >= MAX_CHECKPOINTS and not is_temporary:
            raise KeyvmError(
                "conflict",
                f"A workspace may have {MAX_CHECKPOINTS} checkpoints.",
                reason="checkpoint_limit",
                hint="Use the name of one that may be replaced, or delete one.",
            )

        async def fill(draft: Path) -> None:
            await turn.machine.copy_to(draft, for_forks=bool(self.forks))
            if earlier and not is_temporary:
                await workspace.runtime.share_files(draft, checkpoints.folder / earlier[-1].id)

        if not folder.exists():
            await fill_folder(workspace.runtime, folder, fill)
        checkpoint = CheckpointRecord(
            id=self.id,
            workspace_id=workspace.id,
            name=name,
            applied=workspace.record.applied,
            expires_at=now() + AUTOMATIC_LIFETIME if is_temporary else None,
        )
        loss = None if is_temporary else workspace.runtime.memory_loss(folder)
        try:
            if not is_temporary:
                await workspace.runtime.make_durable(folder)
                await tools.host.backend.upload(workspace, checkpoint)
            notices = [
                losses.checkpoint_notice(name, loss) if loss else None,
                await checkpoints.keep(turn, checkpoint),
            ]
        except Exception:
            await checkpoints.remove_folder(turn, checkpoint)
            raise
        return OperationResult(
            checkpoint_id=checkpoint.id,
            cold_boot_reason=loss.reason if loss else None,
            notice=" ".join(filter(None, notices)) or None,
        )
