"""Getting a workspace's machine and checkpoints into the bucket."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from keyvm.common.errors import KeyvmError
from keyvm.features.backup.capture import images_needed
from keyvm.runtimes.contract import MachineError
from keyvm.server.cluster.parts import OwnedWorkspace, Parts
from keyvm.server.cluster.storage import layout, volumes
from keyvm.store.records import now
from keyvm.workspaces.controller import Turn


@dataclass(frozen=True)
class _Capture:
    """A machine at one instant, in a folder that nothing else uses."""

    folder: Path
    number: int
    as_of: datetime
    applied: dict[str, Any]
    # If no machine ran, this is the workspace's count of `starts`.
    at_rest_after: int | None


def _begin_capture(owned: OwnedWorkspace, stage: Path) -> _Capture:
    workspace = owned.workspace
    owned.captures = owned.captures + 1
    (folder := stage / "machine").mkdir()
    at_rest_after = None if workspace.machine else owned.starts
    return _Capture(folder, owned.captures, now(), dict(workspace.record.applied), at_rest_after)


async def _clone_new_checkpoints(
    parts: Parts, owned: OwnedWorkspace, stage: Path, known: set[str]
) -> dict[str, Path]:
    """Clone the checkpoints that the bucket lacks.

    This needs no turn, because a checkpoint that is deleted meanwhile loses its name first.
    """
    workspace = owned.workspace
    checkpoints = parts.workspaces.checkpoints
    clones = {}
    for checkpoint in await checkpoints.of(workspace):
        name = f"checkpoints/{checkpoint.id}"
        source = checkpoints.folder / checkpoint.id
        if name not in known and source.exists():
            (clone := stage / checkpoint.id).mkdir()
            try:
                await workspace.runtime.clone(source, clone)
            except (OSError, MachineError, KeyvmError):
                if source.exists():
                    raise
            if source.exists():
                clones[name] = clone
    return clones


async def _upload(
    parts: Parts, owned: OwnedWorkspace, capture: _Capture, checkpoint_id: str | None = None
) -> None:
    """Upload the capture, also as a checkpoint if an id is given. Hold `owned.uploading`."""
    workspace = owned.workspace
    placement = owned.placement
    bucket = parts.bucket
    earlier = await asyncio.to_thread(layout.last_manifest, bucket, placement)
    machine = f"machines/{workspace.id}"
    is_newest = capture.number > owned.stored_capture
    folders = {machine: capture.folder} if is_newest else {}
    if checkpoint_id:
        folders[f"checkpoints/{checkpoint_id}"] = capture.folder
    folders |= await _clone_new_checkpoints(parts, owned, capture.folder.parent, {*earlier.trees, *folders})
    for folder in set(folders.values()):
        await workspace.runtime.make_portable(folder)
        await workspace.runtime.make_durable(folder)
    await parts.images.publish(images_needed(workspace.record, folders.values()), workspace.record.base)
    await volumes.upload_those_of(parts, workspace)
    kept = [
        name
        for name in earlier.trees.keys() - folders.keys()
        if name == machine or (parts.home.root / name).exists()
    ]
    notes = {"applied": capture.applied} if is_newest else {}
    changes, manifest = await asyncio.to_thread(
        lambda: layout.upload_folders(bucket, placement, folders, earlier, kept, **notes)
    )
    if is_newest:
        changes |= {"state_as_of": capture.as_of, "is_current": capture.at_rest_after == owned.starts}
    parts.require_owned(workspace)
    try:
        await parts.placements.change(placement, **changes)
    except KeyvmError:
        placement.is_current = False
        raise
    owned.stored_capture = max(owned.stored_capture, capture.number)
    with contextlib.suppress(KeyvmError):
        await asyncio.to_thread(layout.delete_unused, bucket, placement, manifest)


async def upload_at_rest(parts: Parts, owned: OwnedWorkspace) -> bool:
    """Upload a stopped workspace without delaying a resume. Return False if one interfered."""
    workspace = owned.workspace
    placement = owned.placement
    starts = owned.starts
    identity = workspace.folder.stat().st_ino

    def is_untouched() -> bool:
        is_same_folder = workspace.folder.exists() and workspace.folder.stat().st_ino == identity
        return is_same_folder and owned.starts == starts and not workspace.machine

    async with owned.uploading, parts.services.backups.staging.stage() as stage:
        if not is_untouched() or (placement.is_current and placement.manifest):
            return is_untouched()
        capture = _begin_capture(owned, stage)
        try:
            await workspace.runtime.clone(workspace.folder, capture.folder)
        except (OSError, MachineError, KeyvmError):
            if is_untouched():
                raise
        if not is_untouched():
            return False
        await _upload(parts, owned, capture)
        return True


async def upload_checkpoint(parts: Parts, owned: OwnedWorkspace, checkpoint_id: str) -> None:
    """Upload a new checkpoint, also as the newest state. The caller has the workspace's turn."""
    async with parts.services.backups.staging.stage() as stage:
        capture = _begin_capture(owned, stage)
        await owned.workspace.runtime.clone(
            parts.workspaces.checkpoints.folder / checkpoint_id, capture.folder
        )
        async with owned.uploading:
            await _upload(parts, owned, capture, checkpoint_id)


async def upload_running(parts: Parts, owned: OwnedWorkspace) -> None:
    """Upload a running workspace. It pauses as for a checkpoint, which does not count as use."""
    workspace = owned.workspace

    async def capture_and_upload(stage: Path, turn: Turn) -> None:
        if not workspace.machine or workspace.state != "running" or workspace.has_left:
            return
        capture = _begin_capture(owned, stage)
        owned.captured_at = time.monotonic()
        with workspace.activity.uncounted():
            await turn.machine.copy_to(capture.folder)
        was_frozen = workspace.residency == "frozen"
        last_active = workspace.activity.last_active
        await turn.end()
        async with owned.uploading:
            await _upload(parts, owned, capture)
        owned.has_run_since = not was_frozen or workspace.activity.last_active != last_active

    async with parts.services.backups.staging.stage() as stage:
        await workspace.run(partial(capture_and_upload, stage))
