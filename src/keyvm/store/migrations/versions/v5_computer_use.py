"""The switches for computer use."""

import sqlalchemy as sa
from alembic import op

revision = "5"
down_revision = "4"


def upgrade() -> None:
    for table in ("workspaces", "templates"):
        op.add_column(table, sa.Column("computer_use", sa.Boolean))
