"""Taking on a workspace that the database says is this node's."""

from keyvm.server.cluster.database import commands
from keyvm.server.cluster.database.tables import Placement
from keyvm.server.cluster.parts import OwnedWorkspace, Parts
from keyvm.store.records import OperationRecord, now
from keyvm.workspaces import refusals
from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.operations.handle import failed

# These operations reach their goal from any state. The others were meant for the machine that is gone.
_OUTLIVE_A_HOST = ("open", "resume", "fork", "suspend", "delete")
_REPLACE_THE_FOLDER = ("rollback", "reset", "upgrade", "resume", "open")


async def _find_files(
    parts: Parts, owned: OwnedWorkspace, turn: Turn, unfinished: list[OperationRecord]
) -> bool:
    """Work out where the files are, and tell whether replacing the folder is half done here."""
    workspace = owned.workspace
    placement = owned.placement
    set_aside = (parts.home.checkpoints / one.id for one in unfinished if one.kind in _REPLACE_THE_FOLDER)
    is_half_done = placement.last_node == parts.me and any(folder.exists() for folder in set_aside)
    has_had_files = bool(placement.manifest or not placement.is_current)
    if placement.last_node == parts.me and has_had_files and not (workspace.folder.exists() or is_half_done):
        lost_at = placement.lost_at or (None if placement.is_current else now())
        await parts.placements.change(placement, last_node=None, lost_at=lost_at)
    if placement.last_node != parts.me and workspace.folder.exists():
        await workspace.runtime.remove(workspace.folder)
    if has_had_files and placement.last_node != parts.me:
        turn.machine.mark_remote()
    return is_half_done


async def prepare(
    parts: Parts, placement: Placement, turn: Turn
) -> tuple[OwnedWorkspace, list[OperationRecord]]:
    """Prepare the workspace for use here. Return it with the operations that are still to run."""
    workspace = turn.workspace
    owned = OwnedWorkspace(workspace, placement)
    unfinished = await parts.store.unfinished_operations(workspace_id=workspace.id)
    is_half_done = await _find_files(parts, owned, turn, unfinished)
    await commands.recall(parts, owned)
    if workspace.is_file_first:
        await parts.services.executions.load(workspace_id=workspace.id)
    else:
        await parts.workspaces.bursts.load(workspace_id=workspace.id)
    if placement.lost_at and not is_half_done:
        lost = [one for one in unfinished if not one.completed_at and one.kind not in _OUTLIVE_A_HOST]
        unfinished = [one for one in unfinished if one not in lost]
        if workspace.state == "running":
            turn.enter("suspended")
        await parts.store.save(workspace.record, *(failed(one, refusals.resume_required()) for one in lost))
    if workspace.folder.exists():
        await turn.machine.adopt()
    return owned, unfinished


async def continue_work(
    parts: Parts, workspace: WorkspaceController, unfinished: list[OperationRecord]
) -> None:
    """Continue the workspace's unfinished work. Call this once requests can find the workspace."""
    workspaces = parts.workspaces
    if workspace.record.purpose == "scratch":
        parts.tasks.spawn(workspaces.scratch.discard(workspace))
        return
    if workspace.state == "running" and not workspace.is_file_first:
        await workspaces.recovery.go_on_running(workspace)
    for operation in unfinished:
        workspaces.recovery.run_again(workspace, operation)
