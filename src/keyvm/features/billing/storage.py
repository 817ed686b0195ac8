"""Metering what workspaces and volumes keep on the disk. Only what may have changed is measured again."""

import abc
import asyncio
import contextlib
import time
from collections.abc import Collection
from dataclasses import replace
from datetime import timedelta

from keyvm.common.errors import KeyvmError
from keyvm.common.events import Events
from keyvm.features.billing.ledger import GIB, HOUR, Ledger
from keyvm.features.file_first.revisions import Revisions
from keyvm.models.usage import Meters
from keyvm.resources.volumes.catalog import Volumes
from keyvm.runtimes.contract import MachineError
from keyvm.store.database import Store
from keyvm.store.records import WorkspaceRecord, now
from keyvm.store.team_records import StorageGaugeRecord, SubjectRecord
from keyvm.workspaces.checkpoints import Checkpoints
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.events import Deleted
from keyvm.workspaces.machine.state import Stopped
from keyvm.workspaces.registry import Registry

# Compression and expiry change a workspace that nobody touches.
_LONGEST_TRUSTED = timedelta(days=1)
_SHARE_OF_TIME = 0.05
_REQUEST_SECONDS = 1


class StorageMeter(abc.ABC):
    """This keeps a gauge for each workspace and volume. A subclass knows how to measure workspaces."""

    def __init__(self, store: Store, ledger: Ledger, volumes: Volumes, events: Events) -> None:
        self._store = store
        self._ledger = ledger
        self._volumes = volumes
        events.subscribe(Deleted, lambda event: self.end(event.workspace.id))
        self._gauges: dict[str, StorageGaugeRecord] = {}

    async def load(self) -> None:
        self._gauges = {gauge.id: gauge for gauge in await self._store.find(StorageGaugeRecord)}

    def stored_bytes(self, organization_id: str) -> int:
        return sum(
            one.stored_bytes for one in self._gauges.values() if one.organization_id == organization_id
        )

    def _count(self, gauge: StorageGaugeRecord) -> None:
        start = gauge.counted_until
        end = max(start, now())
        hours = (end - start).total_seconds() / HOUR
        self._ledger.add(gauge, start, end, Meters(storage_gib_hours=gauge.stored_bytes / GIB * hours))
        self._gauges[gauge.id] = replace(gauge, counted_until=end)
        self._ledger.note_gauge(self._gauges[gauge.id])

    def _set(self, subject: SubjectRecord, stored_bytes: int) -> None:
        self.end(subject.id)
        gauge = StorageGaugeRecord(
            **vars(subject), stored_bytes=stored_bytes, measured_at=now(), counted_until=now()
        )
        self._gauges[subject.id] = gauge
        self._ledger.note_gauge(gauge)

    def end(self, subject_id: str) -> None:
        if gauge := self._gauges.get(subject_id):
            self._count(gauge)
            self._ledger.note_gauge(self._gauges.pop(subject_id), is_over=True)

    def _follow_volumes(self) -> None:
        """Update the volumes' gauges from the measurements that were made for their quotas."""
        for volume in self._volumes.by_id.values():
            if volume.deleted_at:
                self.end(volume.id)
            elif volume.id not in self._gauges or self._gauges[volume.id].stored_bytes != volume.used_bytes:
                self._set(
                    self._ledger.subject(volume.project_id, volume.id, f"sf:volume:{volume.name}", {}),
                    volume.used_bytes,
                )

    @abc.abstractmethod
    async def follow_changes(self) -> None: ...

    @abc.abstractmethod
    async def count_everything(self) -> None: ...

    @abc.abstractmethod
    async def catch_up(self, project_ids: Collection[str]) -> None: ...


class DiskMeter(StorageMeter):
    def __init__(
        self,
        store: Store,
        ledger: Ledger,
        volumes: Volumes,
        events: Events,
        registry: Registry,
        checkpoints: Checkpoints,
        revisions: Revisions,
    ) -> None:
        super().__init__(store, ledger, volumes, events)
        self._registry = registry
        self._checkpoints = checkpoints
        self._revisions = revisions

    def _is_stale(self, workspace: WorkspaceController) -> bool:
        record = workspace.record
        gauge = self._gauges.get(workspace.id)
        if record.purpose == "scratch" or record.desired_state == "deleted":
            return False
        if not gauge or gauge.labels != record.labels or workspace.machine:
            return True
        stopped_at = state.since if isinstance(state := workspace.machine_state, Stopped) else None
        changed_at = max(record.updated_at, record.last_used_at, stopped_at or record.updated_at)
        return gauge.measured_at < max(changed_at, now() - _LONGEST_TRUSTED)

    async def _measure(self, workspace: WorkspaceController) -> None:
        with contextlib.suppress(OSError, MachineError, KeyvmError):
            size = await self._revisions.size(workspace) if workspace.is_file_first else 0
            checkpoints = self._checkpoints
            for folder in (
                workspace.folder,
                *(checkpoints.folder / one.id for one in await checkpoints.of(workspace)),
            ):
                size += await workspace.runtime.measure(folder) if folder.exists() else 0
            if workspace.record.desired_state != "deleted":
                self._set(self._ledger.subject_of(workspace), size)

    async def _measure_and_pause(self, workspace: WorkspaceController) -> None:
        started = time.monotonic()
        await self._measure(workspace)
        await asyncio.sleep((time.monotonic() - started) / _SHARE_OF_TIME)

    async def follow_changes(self) -> None:
        self._follow_volumes()
        for workspace in filter(self._is_stale, self._registry.loaded()):
            await self._measure_and_pause(workspace)

    async def count_everything(self) -> None:
        registry = self._registry
        known = set(self._gauges) - set(self._volumes.by_id)
        living = await self._store.values(WorkspaceRecord, "id", deleted_at=None)
        for subject_id in known.difference(living):
            self.end(subject_id)
        for gauge in list(self._gauges.values()):
            self._count(gauge)
        for workspace_id in living:
            gauge_now = self._gauges.get(workspace_id)
            if not gauge_now or gauge_now.measured_at < now() - _LONGEST_TRUSTED:
                record = await self._store.find_one(WorkspaceRecord, id=workspace_id)
                if record and self._is_stale(workspace := registry.peek(record)):
                    await self._measure_and_pause(workspace)

    async def catch_up(self, project_ids: Collection[str]) -> None:
        """Measure stale workspaces for a report, for as long as its caller can be kept waiting."""
        self._follow_volumes()
        give_up_at = time.monotonic() + _REQUEST_SECONDS
        for workspace in self._registry.loaded():
            if (
                workspace.record.project_id in project_ids
                and time.monotonic() < give_up_at
                and self._is_stale(workspace)
            ):
                await self._measure(workspace)
