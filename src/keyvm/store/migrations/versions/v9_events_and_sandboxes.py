"""Each project's events."""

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
