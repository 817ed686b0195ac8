"""Resizing, sessions and retention, checkpoints, and exposed ports."""

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"
_TIME = sa.DateTime(timezone=True)


def _of_a_workspace(name: str, *columns: sa.schema.SchemaItem) -> None:
    op.create_table(
        name,
        sa.Column("id", sa.String(), primary_key=True),
        sa.Column("created_at", _TIME, nullable=False),
        sa.Column("workspace_id", sa.String(), sa.ForeignKey("workspaces.id"), nullable=False),
        *columns,
    )


def upgrade() -> None:
    op.add_column("projects", sa.Column("retention", sa.JSON()))
    op.add_column("workspaces", sa.Column("memory_mib_held", sa.Integer()))
    op.add_column("workspaces", sa.Column("applied", sa.JSON(), nullable=False, server_default="{}"))
    op.add_column("workspaces", sa.Column("base", sa.String()))
    op.add_column(
        "workspaces", sa.Column("lifetime", sa.String(), nullable=False, server_default="persistent")
    )
    op.add_column("workspaces", sa.Column("ended_reason", sa.String()))
    op.add_column("workspaces", sa.Column("retention_days", sa.Integer()))
    op.add_column("workspaces", sa.Column("last_used_at", _TIME))
    op.add_column("workspaces", sa.Column("keepalive_until", _TIME))
    op.add_column(
        "workspaces", sa.Column("upgrade_pending", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.execute("UPDATE workspaces SET last_used_at = updated_at")
    to_json = "json_object" if op.get_bind().dialect.name == "sqlite" else "json_build_object"
    sizes = "'cpus', cpus, 'memory_mib', memory_mib, 'disk_gib', disk_gib"
    op.execute(f"UPDATE workspaces SET applied = {to_json}({sizes})")
    _of_a_workspace(
        "checkpoints",
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("applied", sa.JSON(), nullable=False),
        sa.Column("expires_at", _TIME),
    )
    op.create_index("checkpoints_by_workspace", "checkpoints", ["workspace_id"])
    _of_a_workspace(
        "ports",
        sa.Column("port", sa.Integer(), nullable=False),
        sa.Column("handle", sa.String(), nullable=False),
        sa.Column("secret", sa.String(), nullable=False),
        sa.Column("callback_sha256", sa.String()),
        sa.Column("callback_created_at", _TIME),
    )
