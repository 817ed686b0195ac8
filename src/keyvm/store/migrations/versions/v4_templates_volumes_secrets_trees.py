"""Templates and their builds, volumes, secrets, file-first workspaces and bursts."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"

_TIME = sa.DateTime(timezone=True)


def _required(name: str, kind: Any = sa.String, default: str | None = None) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=default)


def _reference(name: str, table: str) -> sa.Column[str]:
    return sa.Column(name, sa.String, sa.ForeignKey(f"{table}.id"), nullable=False)


def _create(name: str, *parts: sa.schema.SchemaItem) -> None:
    op.create_table(
        name, sa.Column("id", sa.String, primary_key=True), _required("created_at", _TIME), *parts
    )


def upgrade() -> None:
    for column in (
        _required("mode", default="processful"),
        _required("purpose", default="standard"),
        _required("template_version", sa.JSON, "{}"),
        _required("inputs", sa.JSON, "{}"),
        sa.Column("startup", sa.JSON),
        _required("secrets", sa.JSON, "[]"),
        _required("attachments", sa.JSON, "[]"),
        _required("tree_revision", sa.Integer, "0"),
    ):
        op.add_column("workspaces", column)
    _create(
        "secrets",
        sa.Column("mark", sa.String),
        _reference("project_id", "projects"),
        _required("name"),
        sa.Column("description", sa.String),
        sa.Column("allowed_workspace_ids", sa.JSON),
        _required("allowed_tools", sa.JSON),
        sa.Column("allowed_hosts", sa.JSON),
        _required("placeholder"),
        sa.Column("sealed", sa.String),
        _required("version", sa.Integer),
        _required("updated_at", _TIME),
        sa.Column("deleted_at", _TIME),
    )
    _create(
        "secret_versions",
        sa.Column("mark", sa.String),
        _reference("secret_id", "secrets"),
        _required("version", sa.Integer),
    )
    _create(
        "volumes",
        sa.Column("mark", sa.String),
        _reference("organization_id", "organizations"),
        _reference("project_id", "projects"),
        _required("name"),
        _required("quota_gib", sa.Integer),
        _required("org_shared", sa.Boolean),
        _required("used_bytes", sa.BigInteger),
        _required("measured_at", _TIME),
        sa.Column("deleted_at", _TIME),
    )
    _create(
        "templates",
        _reference("organization_id", "organizations"),
        _required("slug"),
        _required("name"),
    )
    _create(
        "template_versions",
        _reference("template_id", "templates"),
        _required("version", sa.Integer),
        sa.Column("description", sa.String),
        sa.Column("recipe", sa.JSON),
        _required("settings", sa.JSON),
        _required("immutable_paths", sa.JSON),
        _required("immutable_bytes", sa.BigInteger),
        _required("base"),
        sa.Column("languages", sa.JSON),
        sa.Column("published_at", _TIME),
    )
    _create(
        "builds",
        sa.Column("mark", sa.String),
        _reference("organization_id", "organizations"),
        _reference("project_id", "projects"),
        _required("slug"),
        _required("target_version", sa.Integer),
        _required("request", sa.JSON),
        _required("state"),
        _required("steps", sa.JSON),
        sa.Column("failure", sa.JSON),
        sa.Column("cancel_requested_at", _TIME),
        sa.Column("started_at", _TIME),
        sa.Column("completed_at", _TIME),
    )
    _create(
        "uploads",
        _reference("organization_id", "organizations"),
        _required("sha256"),
        _required("kind"),
        _required("size", sa.BigInteger),
    )
    _create("steps", _required("layer"))
    _create(
        "revisions",
        sa.Column("mark", sa.String),
        _reference("workspace_id", "workspaces"),
        _required("number", sa.Integer),
        _required("root"),
        _required("cause"),
        sa.Column("reply", sa.JSON),
        sa.Index("revisions_by_number", "workspace_id", "number", unique=True),
        sa.Index("revisions_by_mark", "mark"),
    )
    _create(
        "runs",
        _reference("workspace_id", "workspaces"),
        _required("kind"),
        _required("name"),
        _required("fingerprint"),
        _required("result", sa.JSON),
        _required("blobs", sa.JSON),
        sa.Column("completed_at", _TIME),
        sa.Index("runs_by_name", "workspace_id", "name", unique=True),
    )
