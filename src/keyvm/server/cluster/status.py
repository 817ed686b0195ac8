"""The cluster as its database has it. No node need be running."""

import contextlib
from dataclasses import dataclass

import sqlalchemy as sa

from keyvm.common.errors import KeyvmError
from keyvm.server.cluster.database.postgres import PostgresStore
from keyvm.server.cluster.database.tables import nodes, placements
from keyvm.server.cluster.settings import load_cluster_settings


@dataclass(frozen=True)
class NodeStatus:
    name: str
    id: str
    address: str
    hardware: str
    # This is "open", "closed" or "silent".
    state: str
    workspaces: int
    machines: int
    memory_mib: int


@dataclass(frozen=True)
class Status:
    nodes: list[NodeStatus]
    workspaces: int
    waiting: int
    lost: int
    # These workspaces have no machine, and their newest state is only on a node's disk.
    not_durable: int
    stored_bytes: int
    # This counts the workspaces that need each kind of hardware that no node has.
    stranded: dict[str, int]


def _node(row: sa.RowMapping, owned: list[sa.RowMapping]) -> NodeStatus:
    state = "silent" if row["is_silent"] else "open" if row["is_open"] else "closed"
    placed = [one["jobs"] for one in owned if one["jobs"] and not one["waiting_since"]]
    memory_mib = sum(sum(jobs.values()) for jobs in placed)
    return NodeStatus(
        row["name"], row["id"], row["address"], row["hardware"], state, len(owned), len(placed), memory_mib
    )


async def read_status() -> Status:
    column = placements.c
    count = sa.func.count()
    of_workspaces = placements.c.kind == "workspace"
    totals = sa.select(
        count.filter(of_workspaces).label("workspaces"),
        sa.func.count(column.waiting_since).label("waiting"),
        sa.func.count(column.lost_at).filter(of_workspaces).label("lost"),
        count.filter(of_workspaces, ~column.is_current, sa.cast(column.jobs, sa.String) == "{}").label(
            "not_durable"
        ),
        sa.cast(sa.func.coalesce(sa.func.sum(column.stored_bytes), 0), sa.BigInteger).label("stored_bytes"),
    )
    without_node = column.hardware.is_not(None) & column.hardware.not_in(sa.select(nodes.c.hardware))
    with contextlib.closing(PostgresStore(load_cluster_settings())) as store:
        await store.require_cluster()
        members = sa.select(nodes, (nodes.c.lease_until < sa.func.now()).label("is_silent")).order_by("name")
        owned = await store.rows(placements.select().where(of_workspaces, column.node.is_not(None)))
        stranded = await store.rows(
            sa.select(column.hardware, count).where(without_node).group_by(column.hardware)
        )
        return Status(
            nodes=[
                _node(row, [one for one in owned if one["node"] == row["id"]])
                for row in await store.rows(members)
            ],
            stranded={row["hardware"]: row["count"] for row in stranded},
            **(await store.rows(totals))[0],
        )


async def retire(hardware: str) -> int:
    """Let this hardware's workspaces go to any node, booting if they must. Return how many."""
    with contextlib.closing(PostgresStore(load_cluster_settings())) as store:
        await store.require_cluster()
        if await store.rows(nodes.select().filter_by(hardware=hardware)):
            raise KeyvmError(
                "conflict",
                "A node still has that hardware.",
                reason="hardware_in_use",
                hint="Drain it first.",
            )
        freed = placements.update().filter_by(hardware=hardware).values(hardware=None)
        if not (rows := await store.rows(freed.returning(placements.c.id))):
            raise KeyvmError(
                "not_found", "No workspace needs that hardware.", hint="See `keyvm cluster status`."
            )
        return len(rows)
