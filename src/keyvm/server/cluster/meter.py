"""Storage in a cluster is what the bucket holds. The keeper alone meters it."""

import itertools
from collections.abc import Collection
from datetime import timedelta

import sqlalchemy as sa

from keyvm.features.billing.ledger import Ledger
from keyvm.features.billing.storage import StorageMeter
from keyvm.resources.volumes.catalog import Volumes
from keyvm.server.cluster.database.tables import placements
from keyvm.server.cluster.parts import Parts
from keyvm.store.records import now
from keyvm.store.tables import storage_gauges as gauges
from keyvm.store.tables import workspaces

_COUNTED_EVERY = timedelta(hours=1)
_MOST_IN_A_ROUND = 5000
_ROWS_AT_ONCE = 25
_CHANGED = (
    sa.select(
        workspaces.c.id,
        workspaces.c.project_id,
        workspaces.c.key,
        workspaces.c.labels,
        placements.c.stored_bytes,
    )
    .join(placements, placements.c.id == workspaces.c.id)
    .outerjoin(gauges, gauges.c.id == workspaces.c.id)
    .where(workspaces.c.deleted_at.is_(None), workspaces.c.purpose != "scratch")
    .where(
        (sa.func.coalesce(gauges.c.stored_bytes, 0) != placements.c.stored_bytes)
        | (sa.cast(gauges.c.labels, sa.String) != sa.cast(workspaces.c.labels, sa.String))
    )
)
_ENDED = (
    sa.select(gauges.c.id)
    .join(workspaces, gauges.c.id == workspaces.c.id)
    .where(workspaces.c.deleted_at.is_not(None))
)


class BucketMeter(StorageMeter):
    def __init__(self, parts: Parts, ledger: Ledger, volumes: Volumes) -> None:
        super().__init__(parts.store, ledger, volumes, parts.events)
        self._parts = parts
        self._is_metering = False

    async def load(self) -> None:
        """Do nothing. The gauges are loaded when this node becomes the keeper."""

    def end(self, subject_id: str) -> None:
        if self._is_metering and self._parts.members.keeper == self._parts.me:
            super().end(subject_id)

    async def _read_changes(self) -> None:
        parts = self._parts
        await self._ledger.flush()
        await self._ledger.load()
        if parts.members.keeper != parts.me or not parts.members.has_lease:
            self._is_metering = False
            self._gauges = {}
            return
        if not self._is_metering:
            await super().load()
            self._is_metering = True
        self._follow_volumes()
        for row in await parts.store.scans.rows(_ENDED):
            self.end(row["id"])
        for number, row in enumerate(await parts.store.scans.rows(_CHANGED.limit(_MOST_IN_A_ROUND)), 1):
            subject = self._ledger.subject(row["project_id"], row["id"], row["key"], row["labels"])
            self._set(subject, row["stored_bytes"])
            await self._store_some(number)

    async def _store_some(self, number: int) -> None:
        if not number % _ROWS_AT_ONCE:
            await self._ledger.flush()

    async def follow_changes(self) -> None:
        """Read the changes, then count the gauges that have waited longest and put them last."""
        await self._read_changes()
        for number, gauge in enumerate(list(itertools.islice(self._gauges.values(), _MOST_IN_A_ROUND)), 1):
            if self._gauges.get(gauge.id) is gauge:
                self._gauges[gauge.id] = self._gauges.pop(gauge.id)
                if gauge.counted_until < now() - _COUNTED_EVERY:
                    self._count(gauge)
                await self._store_some(number)

    async def count_everything(self) -> None:
        """Do nothing. Counting all gauges at once would hold the keeper's connection for minutes."""

    async def catch_up(self, project_ids: Collection[str]) -> None:
        await self._read_changes()
