"""The tables that a cluster has beside the store's own."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

import sqlalchemy as sa

from keyvm.store.tables import columns_of

FORMAT = 1
metadata = sa.MetaData()
_TIME = sa.DateTime(timezone=True)

# Its one row is written last by `keyvm cluster migrate`.
cluster = sa.Table(
    "cluster",
    metadata,
    sa.Column("format", sa.Integer, primary_key=True),
    # This is sealed with the key that all nodes share.
    sa.Column("authority", sa.String, nullable=False),
)
nodes = sa.Table(
    "cluster_nodes",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("name", sa.String, nullable=False),
    sa.Column("address", sa.String, nullable=False),
    sa.Column("hardware", sa.String, nullable=False),
    sa.Column("is_open", sa.Boolean, nullable=False),
    sa.Column("at_work", sa.JSON, nullable=False),
    sa.Column("run_id", sa.String, nullable=False),
    sa.Column("joined_at", _TIME, nullable=False, server_default=sa.func.now()),
    sa.Column("lease_until", _TIME, nullable=False),
)
# This lists every command that was given to a machine, so that no other machine is given it again.
commands = sa.Table(
    "cluster_commands",
    metadata,
    sa.Column("workspace_id", sa.String, primary_key=True),
    sa.Column("session_id", sa.String, primary_key=True),
    sa.Column("is_lost", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("created_at", _TIME, nullable=False, server_default=sa.func.now(), index=True),
)
# This logs the writes to the records that every node caches, in the order of their commits.
changes = sa.Table(
    "cluster_changes",
    metadata,
    sa.Column("serial", sa.BigInteger, primary_key=True),
    sa.Column("node", sa.String, nullable=False),
    sa.Column("kind", sa.String, nullable=False),
    sa.Column("record", sa.String, nullable=False),
    sa.Column("is_gone", sa.Boolean, nullable=False),
    sa.Column("created_at", _TIME, nullable=False, server_default=sa.func.now()),
)


@dataclass(frozen=True)
class Node:
    """A member of the cluster. Its id is that of its Nomad client."""

    id: str
    name: str
    address: str
    # This is equal on nodes that can restore each other's memory.
    hardware: str
    # An open node takes new machines. One that is being drained does not.
    is_open: bool
    # This counts the working workspaces of each organization whose plan limits them.
    at_work: dict[str, int] = field(default_factory=dict)


@dataclass(kw_only=True)
class Placement:
    id: str
    kind: Literal["workspace", "volume"]
    # This is the owner. Each change of owner raises the epoch, and writes of other epochs are refused.
    node: str | None = None
    epoch: int = 1
    # Only this node's copy of the files is valid.
    last_node: str | None = None
    hardware: str | None = None
    # These are the key of the copy in the bucket, and the moment that the copy is from.
    manifest: str | None = None
    state_as_of: datetime | None = None
    # This is false once a machine may have changed the files since that moment.
    is_current: bool = True
    stored_bytes: int = 0
    # These are its Nomad jobs, with the MiB of each.
    jobs: dict[str, int] = field(default_factory=dict)
    waiting_since: datetime | None = None
    # This is set from the loss of its host until its next start has reported the loss.
    lost_at: datetime | None = None
    # This is also set if the loss sent it back to the copy in the bucket.
    restored_as_of: datetime | None = None


placements = sa.Table(
    "cluster_placements",
    metadata,
    *columns_of(Placement),
    sa.Index("placements_by_node", "node", postgresql_where=sa.text("node IS NOT NULL")),
    sa.Index("placements_waiting", "waiting_since", postgresql_where=sa.text("waiting_since IS NOT NULL")),
)
