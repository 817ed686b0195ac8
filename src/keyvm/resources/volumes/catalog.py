"""A project's volumes, their folders and their measured use."""

import asyncio
import contextlib
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from keyvm.common.errors import KeyvmError
from keyvm.models.volumes import Volume, VolumeOpenRequest, VolumeRequest, VolumeUsage
from keyvm.runtimes.host import usage
from keyvm.runtimes.host.files import fsync
from keyvm.store import marks
from keyvm.store.database import Store
from keyvm.store.marks import Mark
from keyvm.store.records import VolumeRecord, now

MAX_IN_PROJECT = 1000
# While this file is beside a volume's folder, the mount guard lets nothing new into it.
FULL_MARK = "full"


def volume_view(volume: VolumeRecord) -> Volume:
    return Volume(
        id=volume.id,
        project_id=volume.project_id,
        name=volume.name,
        state="deleted" if volume.deleted_at else "available",
        quota_gib=volume.quota_gib,
        org_shared=volume.org_shared,
        usage=VolumeUsage(used_bytes=volume.used_bytes, measured_at=volume.measured_at),
        created_at=volume.created_at,
        deleted_at=volume.deleted_at,
    )


def _not_found(what: str) -> KeyvmError:
    hint = "Create it with volume_open or `keyvm volume open`."
    return KeyvmError("not_found", f"There is no volume {what}.", reason="volume_not_found", hint=hint)


def is_full(volume: VolumeRecord) -> bool:
    return volume.used_bytes >= volume.quota_gib << 30


class VolumeLocator:
    """Says which node has a volume's files. On a single host they are all here."""

    def is_here(self, volume_id: str) -> bool:
        return True

    async def require_not_elsewhere(self, volume_id: str) -> None:
        """In a cluster, send the request to the node that has the volume, which alone can measure it."""


class Volumes:
    def __init__(self, store: Store, folder: Path, locator: VolumeLocator) -> None:
        self._store = store
        self.folder = folder / "v1"
        self.by_id: dict[str, VolumeRecord] = {}
        # The store lacks the latest measurement of these.
        self._unstored: set[str] = set()
        # A volume is measured once at a time, so that a slow result never replaces a later one.
        self._measuring = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self.locator = locator

    def _locked(self, volume_id: str) -> contextlib.AbstractAsyncContextManager[object]:
        """Return the lock that is held from reading a volume's record until the next one is in its place."""
        return self._store.locked(f"volume {volume_id}")

    async def load(self) -> None:
        self.by_id = {volume.id: volume for volume in await self._store.find(VolumeRecord)}

    def files_of(self, volume: VolumeRecord) -> Path:
        return self.folder / volume.id / "files"

    def visible(self, organization_id: str, project_id: str, *, shared: bool = True) -> list[VolumeRecord]:
        """Return the project's volumes and, with `shared`, those shared with it, oldest first."""
        return [
            one
            for one in self.by_id.values()
            if one.project_id == project_id
            or (shared and one.org_shared and one.organization_id == organization_id)
        ]

    def get(self, organization_id: str, project_id: str, volume_id: str) -> VolumeRecord:
        if found := [one for one in self.visible(organization_id, project_id) if one.id == volume_id]:
            return found[0]
        raise _not_found("with this id")

    def named(self, organization_id: str, project_id: str, name: str) -> VolumeRecord:
        """Find a volume by name. The project's own is preferred to one that is shared with it."""
        found = [
            one
            for one in self.visible(organization_id, project_id)
            if one.name == name and not one.deleted_at
        ]
        if not found:
            raise _not_found(name)
        return min(found, key=lambda one: one.project_id != project_id)

    async def open(
        self,
        organization_id: str,
        project_id: str,
        request: VolumeOpenRequest | VolumeRequest,
        mark: Mark | None,
    ) -> VolumeRecord:
        """Find or create the volume. A `VolumeRequest` is refused if the volume exists."""
        async with self._store.locked(f"volumes of {project_id}"):
            if earlier := await self._store.find_repeat(VolumeRecord, mark):
                return self.by_id[earlier.id]
            own = {one.name: one for one in self.visible("", project_id) if not one.deleted_at}
            if volume := own.get(request.name):
                if isinstance(request, VolumeRequest):
                    message = f"There is a volume {request.name} already."
                    raise KeyvmError("conflict", message, reason="volume_exists", hint="Open it instead.")
                await self.locator.require_not_elsewhere(volume.id)
                if request.quota_gib and request.quota_gib != volume.quota_gib:
                    await self._set_quota(volume.id, request.quota_gib)
                return await self.measure(volume.id)
            if len(own) >= MAX_IN_PROJECT:
                message = f"A project may have {MAX_IN_PROJECT} volumes."
                raise KeyvmError("conflict", message, reason="volume_limit", hint="Delete one.")
            fields: dict[str, Any] = {"quota_gib": 1} | request.model_dump(exclude_none=True)
            volume = VolumeRecord(
                organization_id=organization_id, project_id=project_id, mark=marks.stored(mark), **fields
            )
            self.files_of(volume).mkdir(0o755, parents=True)
            await asyncio.to_thread(fsync, *self.files_of(volume).parents[:4])
            try:
                await self._store.save(volume)
            except KeyvmError:
                await usage.remove(self.folder / volume.id)
                raise
            self.by_id[volume.id] = volume
            return volume

    async def _set_quota(self, volume_id: str, quota_gib: int) -> None:
        async with self._locked(volume_id):
            volume = replace(self.by_id[volume_id], quota_gib=quota_gib)
            await self._store.save(volume)
            self.by_id[volume_id] = volume

    async def measure(self, volume_id: str) -> VolumeRecord:
        """Return the volume with what it uses now.

        Nobody asked for that change and the quota depends on it, so it holds even while it cannot be stored.
        """
        async with self._measuring.setdefault(volume_id, asyncio.Lock()):
            if not self.locator.is_here(volume_id):
                return self.by_id[volume_id]
            return await self._note_use(volume_id, await usage.measure(self.files_of(self.by_id[volume_id])))

    async def _note_use(self, volume_id: str, used: int) -> VolumeRecord:
        async with self._locked(volume_id):
            if (before := self.by_id[volume_id]).deleted_at:
                return before
            volume = self.by_id[volume_id] = replace(before, used_bytes=used, measured_at=now())
            mark = self.files_of(volume).with_name(FULL_MARK)
            if is_full(volume):
                mark.touch()
            else:
                mark.unlink(missing_ok=True)
            if used != before.used_bytes or volume_id in self._unstored:
                self._unstored.add(volume_id)
                with contextlib.suppress(KeyvmError):
                    await self._store.save(volume)
                    self._unstored.remove(volume_id)
        return volume

    async def delete(self, volume: VolumeRecord, store: Callable[[VolumeRecord], Awaitable[None]]) -> None:
        """Delete the volume.

        `store` saves its record together with the workspaces that lose it. If the daemon dies halfway, a
        prune removes the rest of its files.
        """
        async with self._locked(volume.id):
            current = self.by_id[volume.id]
            deleted = replace(current, deleted_at=current.deleted_at or now(), used_bytes=0)
            await store(deleted)
            self.by_id[volume.id] = deleted
        await usage.remove(self.folder / volume.id)
