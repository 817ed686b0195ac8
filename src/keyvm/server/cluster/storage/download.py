"""Downloading a workspace's machine and checkpoints from the bucket. Callers have its turn."""

import asyncio
from pathlib import Path

from keyvm.features.backup.capture import images_needed
from keyvm.runtimes.host.files import fsync
from keyvm.server.cluster.ownership import handover
from keyvm.server.cluster.parts import OwnedWorkspace, Parts
from keyvm.server.cluster.storage import chunks
from keyvm.server.cluster.storage.chunks import Manifest
from keyvm.workspaces.machine.disk_space import require_disk_space


async def _download(parts: Parts, owned: OwnedWorkspace, manifest: Manifest, names: list[str]) -> None:
    """Download the named trees. A checkpoint never changes, so a local copy of one is reused."""
    workspace = owned.workspace
    home = parts.home.root
    if workspace.folder.exists():
        await workspace.runtime.remove(workspace.folder)
    async with parts.services.backups.staging.stage() as stage:
        require_disk_space(stage)
        staged = {name: stage / Path(name).name for name in names if not (home / name).exists()}
        await asyncio.to_thread(chunks.download, parts.bucket, manifest, staged)
        machines = [staged.get(name, home / name) for name in names]
        await parts.images.download(images_needed(workspace.record, machines) if machines else ())
        for name, folder in staged.items():
            (home / name).parent.mkdir(exist_ok=True)
            folder.rename(home / name)
        await asyncio.to_thread(fsync, *{(home / name).parent for name in staged})


async def download_workspace(parts: Parts, owned: OwnedWorkspace) -> None:
    workspace = owned.workspace
    placement = owned.placement
    if node_id := parts.members.with_newest(placement):
        raise await handover.hand_over(parts, owned, node_id)
    manifest = await asyncio.to_thread(chunks.read_manifest, parts.bucket, placement.manifest)
    checkpoints = {f"checkpoints/{one.id}": one for one in await parts.workspaces.checkpoints.of(workspace)}
    names = [name for name in manifest.trees if name in checkpoints or name == f"machines/{workspace.id}"]
    await _download(parts, owned, manifest, names)
    changes: dict[str, object] = {"last_node": parts.me, "is_current": True}
    if not placement.is_current:
        changes["restored_as_of"] = placement.state_as_of or workspace.record.created_at
        workspace.observe(applied=manifest.notes.get("applied", workspace.record.applied))
    gone = [one for name, one in checkpoints.items() if name not in manifest.trees]
    await workspace.store_facts(deleting=gone)
    before = {name: getattr(placement, name) for name in changes}
    try:
        await parts.placements.change(placement, **changes)
    except BaseException:
        vars(placement).update(before)
        raise
