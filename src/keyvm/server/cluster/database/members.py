"""The cluster's live nodes. Each holds a lease that expires by the database's clock alone."""

import contextlib
import dataclasses
import time
from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from keyvm.common.errors import KeyvmError
from keyvm.server.cluster.database.postgres import PostgresStore
from keyvm.server.cluster.database.tables import Node, Placement, nodes, placements
from keyvm.server.cluster.settings import NodeSettings
from keyvm.store.records import new_id
from keyvm.store.tables import workspaces

# A node stops its work this far into its lease, so well before another may take that over.
_TRUSTED_SHARE = 0.75
_NODES = sa.select(*(nodes.c[field.name] for field in dataclasses.fields(Node))).order_by(nodes.c.joined_at)


class LostError(Exception):
    """The others have given this node up, and own what it had."""


def _give_up(connection: sa.Connection, node_id: str) -> None:
    its = placements.c.node == node_id
    behind = placements.update().where(its, ~placements.c.is_current).values(lost_at=sa.func.now())
    lost = list(connection.scalars(behind.returning(placements.c.id)))
    running = workspaces.update().where(workspaces.c.id.in_(lost)).filter_by(observed_state="running")
    running = running.values(observed_state="suspended", updated_at=sa.func.now())
    connection.execute(running.values(suspend_requested_at=None, suspend_after_seconds=None))
    free: dict[str, object] = {
        "node": None,
        "epoch": placements.c.epoch + 1,
        "jobs": {},
        "waiting_since": None,
    }
    connection.execute(placements.update().where(its).values(free))


class Members:
    def __init__(self, settings: NodeSettings, me: Node) -> None:
        # The lease has its own connection, so that a queue of other work cannot delay a renewal.
        self._store = PostgresStore(settings)
        self._lease = settings.lease_seconds
        self._run_id = new_id()
        self._trusted_until = self._unbroken_since = 0.0
        self.me = me
        # The nodes are in the order in which they joined.
        self.nodes: dict[str, Node] = {}

    def close(self) -> None:
        self._store.close()

    @property
    def beat_seconds(self) -> float:
        return min(2, self._lease / 8)

    @property
    def has_lease(self) -> bool:
        return time.monotonic() < self._trusted_until

    def isolation(self) -> KeyvmError:
        return KeyvmError(
            "service_unavailable",
            "This node has lost touch with the cluster's database, and has paused its workspaces.",
            reason="node_isolated",
            hint="Send the request to another node, or again shortly.",
            retryable=True,
        )

    def require_lease(self) -> None:
        if not self.has_lease:
            raise self.isolation()

    @property
    def keeper(self) -> str:
        """Return the node that changes accounts, secrets and templates, and maintains the cluster."""
        return next(
            (one.id for one in self.nodes.values() if one.is_open), next(iter(self.nodes), self.me.id)
        )

    def at_work_elsewhere(self, organization_id: str) -> int:
        return sum(one.at_work.get(organization_id, 0) for one in self.nodes.values() if one.id != self.me.id)

    def with_newest(self, placement: Placement) -> str | None:
        """Return the live node, if any, whose disk has a newer copy than the bucket."""
        return placement.last_node if not placement.is_current and placement.last_node in self.nodes else None

    def open_nodes(self, hardware: str | None) -> list[str]:
        known = self.nodes | {self.me.id: self.me}
        return [one.id for one in known.values() if one.is_open and hardware in (None, one.hardware)]

    async def _lease_with(self, statement: sa.Insert | sa.Update) -> None:
        def write(connection: sa.Connection) -> list[Node]:
            if not connection.scalar(statement.returning(nodes.c.id)):
                self._trusted_until = 0
                raise LostError
            return [Node(**row) for row in connection.execute(_NODES).mappings()]

        asked_at = time.monotonic()
        try:
            self.nodes = {one.id: one for one in await self._store.transact(write)}
        except KeyvmError:
            self._unbroken_since = 0
            raise
        self._unbroken_since = (self.has_lease and self._unbroken_since) or time.monotonic()
        self._trusted_until = asked_at + self._lease * _TRUSTED_SHARE

    def _row(self) -> dict[str, object]:
        until = sa.func.now() + timedelta(seconds=self._lease)
        return dataclasses.asdict(self.me) | {"run_id": self._run_id, "lease_until": until}

    async def join(self) -> None:
        """Join the cluster. A node that returns before it was given up keeps what it owned."""
        row = self._row()
        await self._lease_with(
            insert(nodes).values(row).on_conflict_do_update(index_elements=["id"], set_=row)
        )

    async def renew(self) -> None:
        """Renew the lease, or raise LostError if the other nodes have given this one up."""
        with contextlib.suppress(KeyvmError):
            await self._lease_with(
                nodes.update().filter_by(id=self.me.id, run_id=self._run_id).values(self._row())
            )

    async def refresh(self) -> None:
        self.nodes = {row["id"]: Node(**row) for row in await self._store.rows(_NODES)}

    async def _remove(self, which: sa.ColumnElement[bool]) -> list[str]:
        def remove(connection: sa.Connection) -> list[str]:
            gone = connection.execute(nodes.delete().where(which).returning(nodes.c.id, nodes.c.name)).all()
            for one in gone:
                _give_up(connection, one.id)
            return [one.name for one in gone]

        return await self._store.transact(remove)

    async def remove_expired(self) -> list[str]:
        """Remove the nodes whose leases have expired, and return their names.

        After the database was away, every node gets a whole lease to come back.
        """
        if not self._unbroken_since or time.monotonic() < self._unbroken_since + self._lease:
            return []
        return await self._remove(nodes.c.lease_until < sa.func.now())

    async def leave(self) -> None:
        self._trusted_until = 0
        await self._remove((nodes.c.id == self.me.id) & (nodes.c.run_id == self._run_id))
