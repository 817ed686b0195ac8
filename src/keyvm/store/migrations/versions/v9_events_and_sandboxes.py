"""Events, the sandboxes of E2B's API, keys' last use, and deleted projects and organizations."""

import sqlalchemy as sa
from alembic import op

revision = "9"
down_revision = "8"


def upgrade() -> None:
    op.create_table(
        "events",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("serial", sa.BigInteger, nullable=False),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("type", sa.String, nullable=False),
        sa.Column("workspace_id", sa.String),
        sa.Column("workspace_key", sa.String),
        sa.Column("data", sa.JSON, nullable=False),
        sa.Index("events_in_order", "serial", unique=True),
        sa.Index("events_by_project", "project_id", "serial"),
    )
    op.create_table(
        "sandboxes",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("workspace_id", sa.String, nullable=False),
        sa.Column("template", sa.String, nullable=False),
        sa.Column("sealed_env", sa.String),
        sa.Column("key_ids", sa.JSON, nullable=False),
        sa.Column("is_public", sa.Boolean, nullable=False),
        sa.Column("timeout_seconds", sa.Integer, nullable=False),
        sa.Column("pauses_at_timeout", sa.Boolean, nullable=False),
        sa.Column("resumes_on_use", sa.Boolean, nullable=False),
        sa.Column("retention_seconds", sa.Integer),
        sa.Column("is_paused", sa.Boolean, nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("ends_at", sa.DateTime(timezone=True)),
        sa.Column("snapshot_of", sa.String),
        sa.Column("alias", sa.String),
        sa.Index("sandboxes_by_name", "name", unique=True),
        sa.Index("sandboxes_by_workspace", "workspace_id"),
        sa.Index("sandboxes_by_alias", "project_id", "alias"),
        sa.Index("sandboxes_by_end", "ends_at"),
    )
    op.create_table(
        "key_uses",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("used_at", sa.DateTime(timezone=True), nullable=False),
    )
    for table in ("organizations", "projects"):
        op.add_column(table, sa.Column("deleted_at", sa.DateTime(timezone=True)))
