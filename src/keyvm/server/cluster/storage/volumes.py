"""A volume is on one node at a time, and the machines that use it run there."""

import asyncio
import contextlib
import time
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.resources.volumes.catalog import VolumeLocator
from keyvm.runtimes.host import usage
from keyvm.server.cluster.database.tables import Placement
from keyvm.server.cluster.parts import OwnedVolume, Parts
from keyvm.server.cluster.storage import chunks, layout
from keyvm.server.cluster.storage.layout import VOLUME_ARCHIVE, VOLUME_TREE
from keyvm.store.records import now
from keyvm.workspaces.backend import MovedError
from keyvm.workspaces.config import attachments
from keyvm.workspaces.controller import WorkspaceController

_PATIENCE_SECONDS = 15
_AGAIN_SECONDS = 0.25
# An unused volume is released soon, since another node may be waiting for it.
_UNUSED_SECONDS = 2


class NodeVolumeLocator(VolumeLocator):
    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    def is_here(self, volume_id: str) -> bool:
        return volume_id in self._parts.volumes

    async def require_not_elsewhere(self, volume_id: str) -> None:
        if not self.is_here(volume_id):
            placement = (await self._parts.placements.read([volume_id])).get(volume_id)
            if placement and placement.node not in (None, self._parts.me):
                raise MovedError(placement.node)


def ids_of(workspace: WorkspaceController) -> list[str]:
    return sorted(one["source"] for one in attachments.attached(workspace.record, "volume"))


def _files(parts: Parts, volume_id: str) -> Path:
    catalog = parts.workspaces.volumes
    return catalog.files_of(catalog.by_id[volume_id])


def _users(parts: Parts, volume_id: str) -> list[WorkspaceController]:
    return [owned.workspace for owned in parts.owned.values() if volume_id in ids_of(owned.workspace)]


def _is_active(workspace: WorkspaceController) -> bool:
    return bool(workspace.machine) or workspace.is_busy


def has_company(parts: Parts, workspace: WorkspaceController) -> bool:
    """Tell whether another workspace keeps one of this workspace's volumes on this node."""
    users = (user for volume_id in ids_of(workspace) for user in _users(parts, volume_id))
    return any(user is not workspace and _is_active(user) for user in users)


def note_awake(parts: Parts, workspace: WorkspaceController) -> None:
    for one in attachments.attached(workspace.record, "volume"):
        if one["mode"] == "rw" and (owned := parts.volumes.get(one["source"])):
            owned.has_changed = True


async def _fetch(parts: Parts, placement: Placement) -> None:
    files = _files(parts, placement.id)
    await usage.remove(files.parent)
    files.parent.mkdir(parents=True)
    if not placement.manifest:
        files.mkdir(0o755)
        return
    async with parts.services.backups.staging.stage() as stage:
        manifest = await asyncio.to_thread(chunks.read_manifest, parts.bucket, placement.manifest)
        await asyncio.to_thread(chunks.download, parts.bucket, manifest, {VOLUME_TREE: stage / VOLUME_TREE})
        await usage.unpack(stage / VOLUME_TREE / VOLUME_ARCHIVE, files)
    await usage.sync(files)


async def hold(parts: Parts, placement: Placement, user: WorkspaceController | None = None) -> None:
    """Start serving a volume that the database gives to this node. Hold the volume's lock."""
    catalog = parts.workspaces.volumes
    volume = catalog.by_id[placement.id]
    is_here = placement.last_node == parts.me
    if not is_here or not _files(parts, placement.id).exists():
        await _fetch(parts, placement)
        if user and not placement.is_current:
            as_of = (placement.state_as_of or volume.created_at).isoformat(timespec="seconds")
            user.notices.add(f"The host of the volume {volume.name} failed. Its files are those of {as_of}.")
    parts.placements.held[placement.id] = placement
    await parts.placements.change(placement, last_node=parts.me, is_current=False, lost_at=None)
    parts.volumes[placement.id] = OwnedVolume(placement)
    await catalog.measure(volume.id)


async def _try_to_gather(parts: Parts, workspace: WorkspaceController, ids: list[str]) -> list[str]:
    """Try to acquire the volumes. Return the nodes that have them, or none once all are here."""
    async with contextlib.AsyncExitStack() as locks:
        for volume_id in ids:
            await locks.enter_async_context(parts.lock(volume_id))
        if not (lacking := [one for one in ids if one not in parts.volumes]):
            return []
        await parts.placements.add_volumes(lacking)
        found = await parts.placements.read(ids)
        holders = [node for one in ids if (node := found[one].node or parts.members.with_newest(found[one]))]
        if set(holders) - {parts.me}:
            return holders
        try:
            claimed = await parts.placements.claim(lacking)
        except MovedError:
            return [parts.me]
        for placement in claimed:
            await hold(parts, placement, workspace)
        return []


async def gather(parts: Parts, workspace: WorkspaceController, *, may_move: bool) -> str | None:
    """Bring the workspace's volumes here, or else return the node that it must go to."""
    ids = ids_of(workspace)
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    while holders := await _try_to_gather(parts, workspace, ids):
        if may_move and holders[0] != parts.me and holders[0] in parts.members.open_nodes(None):
            return holders[0]
        if time.monotonic() > give_up_at:
            raise KeyvmError(
                "service_unavailable",
                "One of its volumes is in use on a node that it cannot go to.",
                reason="volumes_apart",
                hint="Suspend that volume's other workspaces, then try again.",
                retryable=True,
            )
        await asyncio.sleep(_AGAIN_SECONDS)
    return None


async def _upload(parts: Parts, owned: OwnedVolume) -> None:
    """Upload the volume if it has changed. Hold the volume's lock."""
    placement = owned.placement
    bucket = parts.bucket
    as_of = now()
    if not owned.has_changed or parts.workspaces.volumes.by_id[placement.id].deleted_at:
        return
    owned.has_changed = any(one.residency == "resident" for one in _users(parts, placement.id))
    try:
        async with parts.services.backups.staging.stage() as stage:
            await usage.pack(_files(parts, placement.id), stage / VOLUME_ARCHIVE)
            earlier = await asyncio.to_thread(layout.last_manifest, bucket, placement)
            changes, manifest = await asyncio.to_thread(
                layout.upload_folders, bucket, placement, {VOLUME_TREE: stage}, earlier
            )
        await parts.placements.change(placement, state_as_of=as_of, **changes)
    except BaseException:
        owned.has_changed = True
        raise
    with contextlib.suppress(KeyvmError):
        await asyncio.to_thread(layout.delete_unused, bucket, placement, manifest)


async def upload_those_of(parts: Parts, workspace: WorkspaceController) -> None:
    for volume_id in ids_of(workspace):
        async with parts.lock(volume_id):
            if owned := parts.volumes.get(volume_id):
                await _upload(parts, owned)


async def release_if_unused(parts: Parts, owned: OwnedVolume) -> None:
    volume_id = owned.placement.id

    def is_unused() -> bool:
        if any(map(_is_active, _users(parts, volume_id))):
            owned.used_at = time.monotonic()
            return False
        return parts.is_stopping or time.monotonic() > owned.used_at + _UNUSED_SECONDS

    if is_unused():
        async with parts.lock(volume_id):
            if parts.volumes.get(volume_id) is owned:
                await _upload(parts, owned)
                # While no node has it, this measurement is the one that every node reports.
                await parts.workspaces.volumes.measure(volume_id)
                if is_unused():
                    del parts.volumes[volume_id]
                    await parts.placements.change(owned.placement, is_current=True)
                    await parts.placements.give(owned.placement, None)
