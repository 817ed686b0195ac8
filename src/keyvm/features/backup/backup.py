"""Backups: copies of a live home that can themselves be used as a home.

Machines are captured one by one, and then the database. The database's copy is then corrected to match the
captures.
"""

import asyncio
import os
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from keyvm.common.home import Home
from keyvm.common.listing import list_paths
from keyvm.features.backup.archive import walk
from keyvm.features.backup.capture import Capture, Staging, failures_explained, new_place
from keyvm.models.storage import Written
from keyvm.runtimes.choice import Runtimes
from keyvm.runtimes.host import usage
from keyvm.runtimes.host.files import copy_sparse, fsync, link_or_copy
from keyvm.store.blobs import Blobs
from keyvm.store.database import Store
from keyvm.store.records import CheckpointRecord, WorkspaceRecord, now
from keyvm.store.sqlite import SqliteStore
from keyvm.workspaces.registry import Registry


class _Copier:
    """Copies files, keeping hard links within the copy but making none to the home."""

    def __init__(self, target: Path) -> None:
        self._target = target
        self._copies: dict[tuple[int, int, int], Path] = {}

    def copy(self, name: str, source: Path) -> None:
        for inner, path in walk(name, source) if source.exists() else ():
            (copy := self._target / inner).parent.mkdir(parents=True, exist_ok=True)
            status = path.lstat()
            identity = status.st_ino, status.st_size, status.st_mtime_ns
            if path.is_symlink():
                copy.symlink_to(path.readlink())
                continue
            if path.is_dir():
                copy.mkdir(exist_ok=True)
            elif (first := self._copies.get(identity)) and first.exists():
                link_or_copy(first, copy)
            else:
                copy_sparse(path, copy)
                if status.st_nlink > 1:
                    self._copies[identity] = copy
            shutil.copymode(path, copy)


@dataclass
class HomeBackup:
    home: Home
    store: Store
    staging: Staging
    registry: Registry
    runtimes: Runtimes
    blobs: Blobs

    async def take(self, path: str) -> Written:
        """Copy the home to a new folder at the path. The caller keeps prunes from running."""
        with failures_explained(path):
            target = await asyncio.to_thread(new_place, path, self.home.root)
            async with self.staging.draft_beside(target) as draft:
                await asyncio.to_thread(draft.mkdir, 0o700)
                await self._fill(Home(draft), _Copier(draft))
                if sys.platform != "win32":
                    await asyncio.to_thread(os.sync)
                await asyncio.to_thread(draft.rename, target)
            await asyncio.to_thread(fsync, target.parent)
            return Written(path=str(target), bytes=await usage.measure(target))

    async def _fill(self, copy: Home, copier: _Copier) -> None:
        home = self.home
        captures: dict[str, Capture] = {}
        for workspace_id in await self.store.values(
            WorkspaceRecord, "id", deleted_at=None, mode="processful"
        ):
            workspace = await self.registry.find(workspace_id)
            if workspace and workspace.record.purpose != "scratch":
                async with self.staging.stage() as stage:
                    captures[workspace_id] = await self.staging.capture(workspace, stage)
                    for name, folder in captures[workspace_id].folders.items():
                        await asyncio.to_thread(copier.copy, name, folder)
        await self.store.copy_to(copy.database)
        store = SqliteStore(copy.database)
        try:
            await _match_captures(store, copy, captures)
        finally:
            await asyncio.to_thread(store.close)
        images = filter(_is_finished_image, await list_paths(self.runtimes.images_folder, "*"))
        blobs = await asyncio.to_thread(lambda: list(self.blobs.all()))
        others = (home.build_logs, home.api_key, home.plans, home.secrets_key, home.authority)
        for path in (*images, *blobs, *others):
            await asyncio.to_thread(copier.copy, path.relative_to(home.root).as_posix(), path)
        if home.volumes.exists():
            await usage.copy(home.volumes, copy.volumes)


def _is_finished_image(path: Path) -> bool:
    """Tell whether to copy this image. Unpacked bases can be remade, and drafts have a suffix."""
    return path.name != "unpacked" and path.suffix in ("", ".ref")


async def _match_captures(store: Store, copy: Home, captures: dict[str, Capture]) -> None:
    """Make the copied records match the captures. Drop workspaces made or deleted meanwhile."""
    for record in await store.find(WorkspaceRecord, deleted_at=None, mode="processful"):
        await store.delete_all(CheckpointRecord, workspace_id=record.id)
        if record.id in captures and captures[record.id].folders and record.desired_state != "deleted":
            captured = captures.pop(record.id)
            await store.save(captured.record, *captured.checkpoints)
        else:
            await store.save(
                replace(record, observed_state="deleted", desired_state="deleted", deleted_at=now())
            )
    for captured in captures.values():
        for name in captured.folders:
            await usage.remove(copy.root / name)
