"""Approvals, saved logins and agent accounts."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "7"
down_revision = "6"

_TIME = sa.DateTime(timezone=True)


def _columns(kind: Any, names: str, *, nullable: bool = False) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=nullable) for name in names.split()]


def _create(name: str, *groups: list[sa.Column[Any]], **indexes: str) -> None:
    columns = [column for group in (_columns(_TIME, "created_at"), *groups) for column in group]
    op.create_table(name, sa.Column("id", sa.String, primary_key=True), *columns)
    for suffix, indexed in indexes.items():
        op.create_index(f"{name}_{suffix}", name, indexed.split())


def upgrade() -> None:
    _create(
        "approval_policies",
        _columns(sa.String, "default_mode month"),
        _columns(sa.JSON, "project_modes rules"),
        _columns(sa.BigInteger, "limit_cents", nullable=True),
        _columns(sa.BigInteger, "spent_cents"),
    )
    _create(
        "approval_requests",
        _columns(sa.String, "organization_id project_id requested_by action summary state"),
        _columns(
            sa.String,
            "mark workspace_id workspace_key subject username login_id decision text",
            nullable=True,
        ),
        _columns(sa.BigInteger, "amount_cents"),
        _columns(sa.JSON, "fields"),
        _columns(_TIME, "expires_at"),
        by_state="organization_id state",
        by_workspace="workspace_id",
        by_mark="mark",
    )
    _create(
        "approval_activity",
        _columns(sa.String, "organization_id actor kind summary outcome"),
        _columns(sa.String, "project_id", nullable=True),
        _columns(sa.BigInteger, "amount_cents"),
        by_organization="organization_id id",
    )
    _create(
        "site_logins",
        _columns(sa.String, "organization_id created_by site username sealed"),
        _columns(sa.String, "project_id owner_id", nullable=True),
        _columns(sa.JSON, "related_origins"),
        _columns(sa.Boolean, "has_password has_totp"),
        _columns(sa.Integer, "passkey_count version"),
        _columns(_TIME, "updated_at"),
        _columns(_TIME, "last_used_at", nullable=True),
        by_organization="organization_id",
    )
    _create(
        "login_links",
        _columns(sa.String, "organization_id project_id requested_by site"),
        _columns(sa.String, "username", nullable=True),
        _columns(_TIME, "expires_at"),
    )
    _create(
        "agent_accounts",
        _columns(sa.String, "organization_id provider label sealed"),
        _columns(sa.Boolean, "active"),
        _columns(sa.JSON, "variable_names"),
        _columns(_TIME, "updated_at"),
        by_organization="organization_id",
    )
