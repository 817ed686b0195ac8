"""The operation that deletes a workspace, with its machine and its checkpoints."""

import time

from keyvm.models.workspaces import OperationResult
from keyvm.store.records import OperationRecord, now
from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.events import Deleting
from keyvm.workspaces.operations.base import Operation, Toolbox
from keyvm.workspaces.operations.handle import OperationHandle
from keyvm.workspaces.registry import Registry

_GRACE_SECONDS = 3
# A fork or a backup that is under way gets this long to finish before its source is deleted.
_COPY_GRACE_SECONDS = 120


class Delete(Operation):
    kind = "delete"
    goal = "deleted"

    def can_join(self, last: OperationRecord) -> bool:
        return last.kind == "delete"

    async def run(self, turn: Turn, handle: OperationHandle, tools: Toolbox) -> OperationResult:
        workspace = turn.workspace
        await tools.host.events.emit_and_wait(Deleting(workspace))
        for checkpoint in await tools.checkpoints.of(workspace):
            await tools.checkpoints.drop(turn, checkpoint)
        if workspace.state != "deleted":
            turn.enter("deleting")
            await turn.machine.switch_off()
            if workspace.folder.exists():
                await workspace.runtime.remove(workspace.folder)
            mark_deleted(turn)
        return OperationResult()


def mark_deleted(turn: Turn) -> None:
    turn.enter("deleted")
    turn.workspace.observe(
        desired_state="deleted", deleted_at=now(), suspend_requested_at=None, suspend_after_seconds=None
    )


async def clear_the_way(
    workspace: WorkspaceController, deletion: OperationHandle, registry: Registry
) -> None:
    """End the machine if a delete has to wait, since whoever has the turn may be waiting for the machine."""
    copies_until = time.monotonic() + _COPY_GRACE_SECONDS
    while deletion.is_live and deletion.record.state == "queued":
        await deletion.wait_for_change(_GRACE_SECONDS)
        is_copied = workspace.activity.copies or any(
            one.record.forked_from == workspace.id and one.state in ("creating", "forking")
            for one in registry.loaded()
        )
        is_spared = is_copied and time.monotonic() < copies_until
        if deletion.record.state == "queued" and workspace.machine and not is_spared:
            await workspace.machine.kill()
