"""Bounding a node's cache of the workspaces, volumes and blobs that it is not using."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from keyvm.common.listing import list_paths
from keyvm.features.gc.roots import last_use
from keyvm.runtimes.host import usage
from keyvm.runtimes.host.files import USES
from keyvm.server.cluster.database.tables import Placement, placements
from keyvm.server.cluster.parts import Parts
from keyvm.store.records import CheckpointRecord, OperationRecord

# A blob's reader opens it a moment after it has asked for it.
_BLOB_SECONDS = 60


@dataclass
class _Copy:
    """The cached folders of one workspace or volume."""

    folders: list[Path] = field(default_factory=list)
    size: int = 0
    used_at: float = 0


class Cache:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        # The key is a folder and the time of its last change.
        self._sizes: dict[tuple[Path, float], int] = {}
        self._owners: dict[str, str] = {}

    def _is_in_use(self, subject_id: str) -> bool:
        return subject_id in self._parts.placements.held

    async def _owner_of(self, checkpoint: Path) -> str:
        """Return the id of the checkpoint's workspace, or the checkpoint's own if it has none."""
        store = self._parts.store
        name = checkpoint.stem
        if name not in self._owners:
            known = await store.find_one(CheckpointRecord, id=name) or await store.find_one(
                OperationRecord, id=name
            )
            self._owners[name] = known.workspace_id if known else name
        return self._owners[name]

    async def _copies(self) -> dict[str, _Copy]:
        home = self._parts.home
        catalog = self._parts.workspaces.volumes
        copies = dict[str, _Copy]()
        checkpoints = await list_paths(home.checkpoints, "*/")
        owned = [(await self._owner_of(one), one) for one in checkpoints]
        self._owners = {one.stem: owner for owner, one in owned}
        owned += [(one.stem, one) for one in await list_paths(home.machines, "*")]
        volumes = await list_paths(catalog.folder, "*/")
        owned += [(one.name, one) for one in volumes if one.name in catalog.by_id]
        for owner, folder in owned:
            if not self._is_in_use(owner):
                copies.setdefault(owner, _Copy()).folders.append(folder)
        return copies

    def _is_volume(self, folder: Path) -> bool:
        return folder.parent == self._parts.workspaces.volumes.folder

    async def _measure(self, copies: dict[str, _Copy]) -> None:
        known, self._sizes = self._sizes, {}
        folders = [folder for copy in copies.values() for folder in copy.folders]
        used_at = await asyncio.to_thread(lambda: {folder: last_use(folder) for folder in folders})
        for copy in copies.values():
            copy.used_at = max(used_at[folder] for folder in copy.folders)
            for folder in copy.folders:
                runtime = self._parts.workspaces.runtimes.able_to_remove(folder)
                key = folder, used_at[folder]
                measure = usage.measure if self._is_volume(folder) else runtime.measure
                self._sizes[key] = known[key] if key in known else await measure(folder)
                copy.size += self._sizes[key]

    async def _remove(self, subject_id: str, copy: _Copy) -> bool:
        """Remove the copy and return True, unless it is in use again or the bucket lacks some of it."""
        parts = self._parts
        async with parts.lock(subject_id):
            if self._is_in_use(subject_id):
                return False
            spare = placements.update().filter_by(
                id=subject_id, last_node=parts.me, node=None, is_current=True
            )
            await parts.store.rows(spare.values(last_node=None))
            placement = (await parts.placements.read([subject_id])).get(subject_id)
            if placement and placement.last_node == parts.me:
                return False
            for folder in copy.folders:
                runtime = parts.workspaces.runtimes.able_to_remove(folder)
                await (usage.remove if self._is_volume(folder) else runtime.remove)(folder)
        return True

    def _old_blobs(self) -> Iterator[tuple[float, int, Path]]:
        for path in self._parts.workspaces.blobs.all():
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                yield status.st_mtime, status.st_blocks * 512, path

    def _remove_blob(self, path: Path, oldest_lease: float) -> bool:
        with USES:
            if is_old := last_use(path) < min(time.time() - _BLOB_SECONDS, oldest_lease):
                path.unlink(missing_ok=True)
        return is_old

    def _counts(self, placement: Placement | None) -> bool:
        return bool(placement and placement.last_node == self._parts.me)

    async def sweep(self) -> None:
        """Remove outdated copies, and then the least recently used until the cache fits."""
        parts = self._parts
        async with parts.services.gc.lock:
            copies = await self._copies()
            found = await parts.placements.read(copies)
            for subject_id in [one for one in copies if not self._counts(found.get(one))]:
                await self._remove(subject_id, copies.pop(subject_id))
            await self._measure(copies)
            things: list[tuple[float, int, Path | str]] = [*await asyncio.to_thread(list, self._old_blobs())]
            things += [(copy.used_at, copy.size, subject_id) for subject_id, copy in copies.items()]
            excess = sum(size for _, size, _ in things) - (parts.settings.node_cache_mib << 20)
            for _, size, thing in sorted(things, key=lambda one: one[0]):
                if excess > 0 and (
                    await asyncio.to_thread(self._remove_blob, thing, parts.workspaces.blobs.oldest_lease)
                    if isinstance(thing, Path)
                    else await self._remove(thing, copies[thing])
                ):
                    excess -= size
