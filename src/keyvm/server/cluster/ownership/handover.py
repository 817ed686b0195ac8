"""How a workspace leaves a node: for another, for the bucket alone, or for good."""

import asyncio

from keyvm.server.cluster.database.tables import Placement, commands, placements
from keyvm.server.cluster.parts import OwnedWorkspace, Parts
from keyvm.server.cluster.storage import layout, upload
from keyvm.workspaces.backend import MovedError

TAKE = "take"
TAKE_SECONDS = 10


def forget(parts: Parts, owned: OwnedWorkspace) -> None:
    workspace = owned.workspace
    workspace.retire()
    parts.workspaces.registry.unload(workspace)
    del parts.owned[workspace.id]


def stop_jobs(parts: Parts, owned: OwnedWorkspace, leaving_mib: int = 0) -> None:
    """Stop the workspace's jobs, newest first, for as long as `leaving_mib` stays reserved."""
    jobs = dict(owned.placement.jobs)
    while jobs and sum(list(jobs.values())[:-1]) >= leaving_mib:
        parts.tasks.spawn(parts.nomad.stop(jobs.popitem()[0], purges=parts.members.me.is_open))
    if jobs != owned.placement.jobs:
        parts.tasks.follow(parts.placements.change(owned.placement, jobs=jobs, waiting_since=None))


async def give(
    parts: Parts, owned: OwnedWorkspace, node_id: str | None, *, unless_wanted: bool = False
) -> None:
    """Give a workspace that has no machine to a node, or to none.

    The caller has its turn. Operations that wait are stored, and the next owner runs them.
    """
    workspace = owned.workspace
    placement = owned.placement
    asked_at = owned.asked_at
    if not workspace.is_remote and workspace.folder.exists():
        if placement.is_current and not placement.manifest:
            # It has never run, and any node can make it again.
            await workspace.runtime.remove(workspace.folder)
        elif not await upload.upload_at_rest(parts, owned):
            raise MovedError
    if workspace.is_file_first:
        await parts.placements.change(placement, stored_bytes=await parts.services.revisions.size(workspace))
    if not node_id:
        stop_jobs(parts, owned)
    async with parts.lock(workspace.id):
        await workspace.store_facts()
        if unless_wanted and (workspace.operations or workspace.activity.calls or owned.asked_at != asked_at):
            return
        forget(parts, owned)
        await parts.placements.give(placement, node_id)


async def hand_over(parts: Parts, owned: OwnedWorkspace, node_id: str) -> MovedError:
    """Give the workspace to the node. Return the error to raise, so that the request follows."""
    await give(parts, owned, node_id)
    await parts.peers.ask(node_id, TAKE, TAKE_SECONDS, workspace_id=owned.workspace.id, wakes=False)
    return MovedError(node_id)


async def erase(parts: Parts, placement: Placement) -> None:
    """Erase a deleted workspace or volume. Its row goes last, so that a failure is retried."""
    if placement.manifest or not placement.is_current:
        await asyncio.to_thread(layout.erase, parts.bucket, placement)
    await parts.store.rows(commands.delete().filter_by(workspace_id=placement.id))
    await parts.store.rows(placements.delete().filter_by(id=placement.id, epoch=placement.epoch))


async def erase_deleted(parts: Parts, owned: OwnedWorkspace) -> None:
    stop_jobs(parts, owned)
    async with owned.uploading:
        await erase(parts, owned.placement)
    forget(parts, owned)
    parts.placements.drop(owned.placement)
