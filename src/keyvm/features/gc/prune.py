"""Mark and sweep, beside running work.

Work that no record shows yet sets the time of each blob or image that it uses. So whatever was last used
before the oldest running work began, and is named by no record, can go.
"""

import asyncio
import collections
import shutil
import time
import uuid
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from keyvm.common.home import Home, cache_folder
from keyvm.common.listing import list_paths
from keyvm.features.file_first.executions import Executions
from keyvm.features.gc import roots
from keyvm.features.gc.roots import DAY_SECONDS, last_use
from keyvm.models.storage import Amount, StorageUse
from keyvm.resources.volumes.catalog import Volumes
from keyvm.runtimes.choice import Runtimes
from keyvm.runtimes.host import usage
from keyvm.runtimes.host.files import USES
from keyvm.runtimes.images.bases import STACKED
from keyvm.store.blobs import Blobs
from keyvm.store.database import Store
from keyvm.store.records import (
    BuildRecord,
    CheckpointRecord,
    StepRecord,
    TemplateVersionRecord,
    UploadRecord,
    now,
)
from keyvm.workspaces.checkpoints import Checkpoints
from keyvm.workspaces.controller import Turn
from keyvm.workspaces.operations.index import OperationIndex
from keyvm.workspaces.registry import Registry

# Some file systems round times down to a second.
_CLOCK_SECONDS = 1
_SNAPSHOT_SECONDS = _LOG_SECONDS = 30 * DAY_SECONDS
# The other images are keyvm's own tools and templates, which stay until an update has replaced them.
_USERS_IMAGES = (f"{STACKED}-", "image-", "disk-")
_ASIDE = "old-"


class _Sweep:
    def __init__(self, runtimes: Runtimes, cutoff: float, dry_run: bool) -> None:
        self._runtimes = runtimes
        self.cutoff = cutoff
        self.dry_run = dry_run
        self.counts = collections.Counter[str]()
        self.sizes = collections.Counter[str]()

    def note(self, kind: str, size: int) -> None:
        self.counts[kind] += 1
        self.sizes[kind] += size

    def take_file(self, kind: str, path: Path, unused_since: float) -> None:
        with USES:
            if 0 < last_use(path) < unused_since:
                self.note(kind, usage.measure_plainly(path))
                if not self.dry_run:
                    path.unlink()

    def set_aside(self, folder: Path) -> Path | None:
        """Rename the folder so that nothing can begin to use it. Return None if it is in use."""
        with USES:
            if not 0 < last_use(folder) < self.cutoff:
                return None
            return folder if self.dry_run else folder.rename(folder.with_name(f"{_ASIDE}{uuid.uuid4().hex}"))

    async def take_machine(self, kind: str, folder: Path | None) -> None:
        if folder:
            runtime = self._runtimes.able_to_remove(folder)
            self.note(kind, await runtime.measure(folder))
            if not self.dry_run:
                await runtime.remove(folder)

    async def take_folder(self, kind: str, folder: Path | None, *, is_a_guests: bool) -> None:
        if folder:
            size = (
                usage.measure(folder)
                if is_a_guests
                else asyncio.to_thread(usage.measure_plainly, folder, unshared=True)
            )
            self.note(kind, await size)
            if not self.dry_run:
                await usage.remove(folder)


@dataclass
class GarbageCollector:
    home: Home
    store: Store
    runtimes: Runtimes
    blobs: Blobs
    volumes: Volumes
    registry: Registry
    operations: OperationIndex
    checkpoints: Checkpoints
    executions: Executions
    # On a cluster's node, checkpoints and blobs are a cache with a sweep of its own.
    is_alone: bool

    def __post_init__(self) -> None:
        self._images = self.runtimes.images_folder
        self._snapshots = self.home.root / "snapshots/v1"
        self.lock = asyncio.Lock()

    async def use(self) -> StorageUse:
        home = self.home
        runtimes = self.runtimes

        async def machines(kind: str, folder: Path) -> Amount:
            found = await list_paths(folder, "*/")
            sizes = [await runtimes.able_to_remove(one).measure(one) for one in found]
            return Amount(kind=kind, count=len(found), bytes=sum(sizes))

        async def plain(kind: str, folder: Path, pattern: str) -> Amount:
            count = await asyncio.to_thread(lambda: sum(1 for _ in folder.glob(pattern)))
            return Amount(kind=kind, count=count, bytes=await usage.measure(folder) if count else 0)

        used = [
            await machines("workspaces", home.machines),
            await machines("checkpoints", home.checkpoints),
            await plain("images", self._images, "*-*/"),
            await plain("snapshots", self._snapshots, "*/"),
            await plain("volumes", self.volumes.folder, "*/"),
            await plain("blobs", self.blobs.folder, "??/*"),
            await plain("checkouts", home.checkouts, "*/"),
            await plain("build logs", home.build_logs, "*"),
            await plain("cache", cache_folder(), "*/*/*/"),
        ]
        reclaimable = await self.prune(everything=False, dry_run=True)
        return StorageUse(used=used, reclaimable=reclaimable, free_bytes=shutil.disk_usage(home.root).free)

    async def prune(self, *, everything: bool, dry_run: bool) -> list[Amount]:
        async with self.lock:
            # The pause makes what ended just before the request count as unused.
            await asyncio.sleep(0 if dry_run else _CLOCK_SECONDS)
            oldest = min(self.blobs.oldest_lease, self.operations.oldest_start().timestamp())
            sweep = _Sweep(self.runtimes, oldest - (0 if dry_run else _CLOCK_SECONDS), dry_run)
            if self.is_alone:
                await self._sweep_checkpoints(sweep)
            await self._sweep_images(sweep, everything)
            await self._sweep_folders(sweep)
            if self.is_alone:
                await self._sweep_blobs(sweep, everything)
        return [
            Amount(kind=kind, count=count, bytes=sweep.sizes[kind]) for kind, count in sweep.counts.items()
        ]

    async def _sweep_checkpoints(self, sweep: _Sweep) -> None:
        """Remove the checkpoints that have expired, and those that a crash has left with no record."""

        async def sweep_one(folder: Path, turn: Turn) -> None:
            record = await self.store.find_one(CheckpointRecord, id=folder.name)
            if not record and folder.exists():
                await sweep.take_machine("checkpoints", folder)
            elif record and record.expires_at and record.expires_at < now():
                sweep.note("checkpoints", await turn.workspace.runtime.measure(folder))
                if not sweep.dry_run:
                    await self.checkpoints.drop(turn, record)

        for folder in await list_paths(self.home.checkpoints, "*/"):
            operation = await self.operations.get(folder.stem)
            owner = operation and await self.registry.find(operation.record.workspace_id)
            # Without its own folder, a workspace's only disk may be the one here.
            if owner and not owner.operations and (owner.folder.exists() or owner.state == "deleted"):
                await owner.run(partial(sweep_one, folder))

    async def _sweep_images(self, sweep: _Sweep, everything: bool) -> None:
        recorded = await roots.images_in_records(self.store)
        kept = []
        of_versions = set(await self.store.values(TemplateVersionRecord, "base"))
        for snapshot in await list_paths(self._snapshots, "*/"):
            is_stale = everything or last_use(snapshot) < time.time() - _SNAPSHOT_SECONDS
            is_unused = is_stale or snapshot.name.partition("_")[0] not in of_versions
            if is_unused and not snapshot.suffix and (aside := sweep.set_aside(snapshot)):
                await sweep.take_machine("snapshots", aside)
            else:
                kept.append(snapshot)
        found = await list_paths(self._images, "*/")
        used = {*recorded, *await roots.images_of_machines(self.home.machines, self.home.checkpoints)}
        used.update(*map(roots.images_of, kept))
        replaced = await asyncio.to_thread(roots.replaced_images, self._images)
        unused = [
            one
            for one in found
            if (one.name.startswith((*_USERS_IMAGES, _ASIDE)) or one.name in replaced)
            and one.name not in used
        ]
        images = [(sweep.set_aside(one), self._images / "unpacked" / one.name) for one in unused]
        trees = [sweep.set_aside(tree) for image, tree in images if image]
        for image, _ in images:
            await sweep.take_folder("images", image, is_a_guests=False)
        for tree in trees:
            await sweep.take_machine("images", tree)

    async def _sweep_folders(self, sweep: _Sweep) -> None:
        for folder in await self.executions.idle_checkouts():
            aside = folder if sweep.dry_run else self.executions.give_up_checkout(folder)
            await sweep.take_folder("checkouts", aside, is_a_guests=True)
        for volume in list(self.volumes.by_id.values()):
            if volume.deleted_at and (folder := self.volumes.folder / volume.id).exists():
                await sweep.take_folder("volumes", folder, is_a_guests=True)
        unfinished = set(await self.store.values(BuildRecord, "id", completed_at=None))
        for log in await list_paths(self.home.build_logs, "*"):
            if log.name.partition(".")[0] not in unfinished:
                await asyncio.to_thread(sweep.take_file, "build logs", log, time.time() - _LOG_SECONDS)

    async def _sweep_blobs(self, sweep: _Sweep, everything: bool) -> None:
        blobs = self.blobs
        used = await roots.blobs_in_use(self.store, blobs, with_caches=not everything)

        def remove_files() -> None:
            for path in (*blobs.all(), *blobs.drafts.glob("*")):
                if path.name not in used:
                    sweep.take_file("blobs", path, sweep.cutoff)

        await asyncio.to_thread(remove_files)
        steps = [(one, one.layer) for one in await self.store.find(StepRecord)]
        uploads = [(one, one.sha256) for one in await self.store.find(UploadRecord)]
        if not sweep.dry_run:
            gone = (record for record, blob in (*steps, *uploads) if not blobs.path(blob).exists())
            await self.store.delete(*await asyncio.to_thread(lambda: list(gone)))
