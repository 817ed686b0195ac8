"""Storage in a cluster is what the bucket holds. The keeper alone meters it."""

from collections.abc import Collection

import sqlalchemy as sa

from keyvm.billing.ledger import Ledger
from keyvm.billing.storage import StorageMeter
from keyvm.cluster.parts import Parts
from keyvm.cluster.tables import placements
from keyvm.file_first.revisions import Revisions
from keyvm.store.tables import storage_gauges as gauges
from keyvm.store.tables import workspaces
from keyvm.workspaces.service import Workspaces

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
    def __init__(self, parts: Parts, ledger: Ledger, workspaces: Workspaces, revisions: Revisions) -> None:
        super().__init__(parts.store, ledger, workspaces, revisions)
        self._parts = parts
        self._is_metering = False

    async def load(self) -> None:
        """Not before this node is the keeper."""

    def end(self, subject_id: str) -> None:
        if self._is_metering and self._parts.members.keeper == self._parts.me:
            super().end(subject_id)

    async def follow_changes(self) -> None:
        parts = self._parts
        await self._ledger.flush()
        await self._ledger.load()
        if parts.members.keeper != parts.me or not parts.members.has_lease:
            self._is_metering, self._gauges = False, {}
            return
        if not self._is_metering:
            await super().load()
            self._is_metering = True
        self._follow_volumes()
        for row in await parts.store.rows(_ENDED):
            self.end(row["id"])
        for row in await parts.store.rows(_CHANGED):
            self._set(
                self._ledger.subject(row["project_id"], row["id"], row["key"], row["labels"]),
                row["stored_bytes"],
            )

    async def count_everything(self) -> None:
        for gauge in self._gauges.values():
            self._count(gauge)

    async def catch_up(self, project_ids: Collection[str]) -> None:
        await self.follow_changes()
