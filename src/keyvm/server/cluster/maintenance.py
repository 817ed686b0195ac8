"""What the keeper does for the whole cluster, about things that have no owner."""

import asyncio
import time
from datetime import timedelta

import sqlalchemy as sa

from keyvm.features.gc import roots
from keyvm.server.cluster.database.tables import changes, commands, placements
from keyvm.server.cluster.ownership import handover
from keyvm.server.cluster.ownership.evacuation import Evacuator
from keyvm.server.cluster.parts import Parts
from keyvm.server.cluster.storage import sweep
from keyvm.store.records import StepRecord, now
from keyvm.store.tables import operations, volumes, workspaces

_THOROUGH_SECONDS = 600
_KEPT = {changes: timedelta(days=1), commands: timedelta(days=30)}
_UNOWNED = placements.c.node.is_(None)


class Maintenance:
    def __init__(self, parts: Parts, evacuator: Evacuator) -> None:
        self._parts = parts
        self._evacuator = evacuator
        self._stray_jobs: set[str] = set()
        self._known_nodes: set[str] = set()
        self._thorough_at = 0.0
        self._sweep_at = 0.0

    async def run(self) -> None:
        parts = self._parts
        if parts.members.keeper != parts.me:
            self._known_nodes = set()
            return
        if (nodes := set(parts.members.nodes)) != self._known_nodes or time.monotonic() > self._thorough_at:
            await self._find_owners()
            await parts.services.builds.resume_unfinished()
            await self._erase(placements.c.kind == "workspace", ~_has_row(workspaces, deleted_at=None))
            for table, age in _KEPT.items():
                await parts.store.scans.rows(table.delete().where(table.c.created_at < sa.func.now() - age))
            self._known_nodes = nodes
            self._thorough_at = time.monotonic() + _THOROUGH_SECONDS
        await self._erase(
            placements.c.id.in_(sa.select(volumes.c.id).where(volumes.c.deleted_at.is_not(None)))
        )
        await self._stop_stray_jobs()

    async def sweep_bucket(self) -> None:
        parts = self._parts
        if parts.members.keeper != parts.me or time.monotonic() < self._sweep_at:
            return
        async with parts.store.locked("the bucket's sweep"):
            as_of = now()
            found = sweep.Roots(
                blobs=await roots.blobs_in_use(parts.store, parts.workspaces.blobs, with_caches=False),
                cached_steps=set(await parts.store.values(StepRecord, "layer")),
                images=await roots.images_in_records(parts.store),
            )
            await asyncio.to_thread(sweep.sweep, parts.bucket, found, as_of)
        self._sweep_at = time.monotonic() + roots.DAY_SECONDS

    async def _find_owners(self) -> None:
        """Find new owners for the unfinished operations and scratch machines of a node that is gone."""
        unfinished = operations.c.completed_at.is_(None) | operations.c.awaits_durability
        waiting = sa.union(
            sa.select(operations.c.workspace_id).where(unfinished),
            sa.select(workspaces.c.id).filter_by(purpose="scratch"),
        )
        for placement in await self._parts.placements.scan(_UNOWNED & placements.c.id.in_(waiting)):
            await self._evacuator.send(placement.id, wakes=False)

    async def _erase(self, *which: sa.ColumnElement[bool]) -> None:
        for placement in await self._parts.placements.scan(sa.and_(_UNOWNED, *which)):
            await handover.erase(self._parts, placement)

    async def _stop_stray_jobs(self) -> None:
        """Stop jobs that had no row twice running. A job is submitted while its row is written."""
        strays = await self._parts.nomad.jobs() - await self._parts.placements.all_jobs()
        await asyncio.gather(*map(self._parts.nomad.stop, strays & self._stray_jobs))
        self._stray_jobs = strays


def _has_row(table: sa.Table, **equal: object) -> sa.Exists:
    return sa.select(table.c.id).filter_by(id=placements.c.id, **equal).exists()
