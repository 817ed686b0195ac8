"""Taking, changing and giving up the ownership of workspaces and volumes."""

import asyncio
import copy
from collections.abc import Iterable
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from keyvm.server.cluster.database.postgres import NodeStore
from keyvm.server.cluster.database.tables import Placement, nodes, placements
from keyvm.workspaces.backend import MovedError


class Placements:
    def __init__(self, store: NodeStore) -> None:
        self._store = store
        self.me = store.node_id
        self.held = store.held

    async def _select(self, which: sa.ColumnElement[bool]) -> list[Placement]:
        return [Placement(**row) for row in await self._store.rows(placements.select().where(which))]

    async def scan(self, which: sa.ColumnElement[bool]) -> list[Placement]:
        return [Placement(**row) for row in await self._store.scans.rows(placements.select().where(which))]

    async def read(self, subject_ids: Iterable[str]) -> dict[str, Placement]:
        return {one.id: one for one in await self._select(placements.c.id.in_(subject_ids))}

    async def ours(self) -> list[Placement]:
        """Return what the database gives this node, including what it has not loaded yet."""
        return await self._select(placements.c.node == self.me)

    async def all_jobs(self) -> set[str]:
        return {job for one in await self.scan(placements.c.node.is_not(None)) for job in one.jobs}

    def add(self, workspace_id: str) -> None:
        self.held[workspace_id] = Placement(
            id=workspace_id, kind="workspace", node=self.me, last_node=self.me
        )
        self._store.unstored.add(workspace_id)

    async def add_volumes(self, volume_ids: Iterable[str]) -> None:
        for volume_id in volume_ids:
            await self._store.rows(
                insert(placements)
                .values(vars(Placement(id=volume_id, kind="volume")))
                .on_conflict_do_nothing()
            )

    async def claim(self, subject_ids: list[str]) -> list[Placement]:
        """Claim all, or raise MovedError if another node has one. The caller adds them to `held`."""
        table = placements
        is_free = placements.c.node.is_(None)
        epoch = sa.case((is_free, table.c.epoch + 1), else_=table.c.epoch)
        update = table.update().where(table.c.id.in_(subject_ids), is_free | (table.c.node == self.me))

        def claim(connection: sa.Connection) -> list[Placement]:
            _require_member(connection, self.me)
            taken = (
                connection.execute(update.values(node=self.me, epoch=epoch).returning(table)).mappings().all()
            )
            if len(taken) < len(subject_ids):
                raise MovedError
            return [Placement(**row) for row in taken]

        return await self._store.transact(claim)

    def change(self, held: Placement, **changes: Any) -> asyncio.Future[None]:
        """Change the placement at once in memory, and in the database in the order of the calls."""
        fence = self._store.fence(held.id)
        vars(held).update(changes)
        update = placements.update().filter_by(id=held.id).values(copy.deepcopy(changes))

        def write(connection: sa.Connection) -> None:
            fence(connection)
            connection.execute(update)

        return self._store.transact(write)

    async def give(self, held: Placement, node_id: str | None) -> None:
        """Give the placement to a node, or to none. If the write fails, `ours` still lists it."""
        fence = self._store.fence(held.id)
        self.drop(held)
        changes = {"node": node_id, "epoch": held.epoch + 1, "jobs": held.jobs if node_id else {}}

        def write(connection: sa.Connection) -> None:
            if node_id:
                _require_member(connection, node_id)
            fence(connection)
            connection.execute(
                placements.update().filter_by(id=held.id).values(changes | {"waiting_since": None})
            )

        await self._store.transact(write)

    async def release(self, claimed: Placement) -> None:
        """Give up a claimed placement that is not in `held`, such as one whose workspace is gone."""
        await self._store.rows(
            placements.update().filter_by(id=claimed.id, epoch=claimed.epoch).values(node=None)
        )

    def drop(self, held: Placement) -> None:
        self.held.pop(held.id, None)
        self._store.unstored.discard(held.id)

    async def position(self, waiting_since: datetime) -> int:
        earlier = sa.select(sa.func.count()).where(placements.c.waiting_since < waiting_since)
        return await self._store.transact(lambda connection: connection.scalar(earlier) or 0) + 1


def _require_member(connection: sa.Connection, node_id: str) -> None:
    """Lock the node's row until the transaction ends, so nothing goes to a node that is gone."""
    if not connection.scalar(
        sa.select(nodes.c.id).filter_by(id=node_id).with_for_update(read=True, key_share=True)
    ):
        raise MovedError
