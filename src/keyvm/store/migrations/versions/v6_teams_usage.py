"""People, members, the audit log, feedback and usage."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "6"
down_revision = "5"

Columns = Mapping[str, Any]
_TEXT = sa.String()
_TIME = sa.DateTime(timezone=True)
_SUBJECT = dict.fromkeys(("organization_id", "project_id", "subject_id", "name"), _TEXT) | {
    "labels": sa.JSON()
}
_METERS = ("cpu_hours", "memory_gib_hours", "resident_gib_hours", "storage_gib_hours", "egress_gib")


def _create(name: str, required: Columns, optional: Columns | None = None, **references: str) -> None:
    op.create_table(
        name,
        sa.Column("id", _TEXT, primary_key=True),
        sa.Column("created_at", _TIME, nullable=False),
        *(
            sa.Column(column, _TEXT, sa.ForeignKey(f"{table}.id"), nullable=False)
            for column, table in references.items()
        ),
        *(sa.Column(column, kind, nullable=False) for column, kind in required.items()),
        *(sa.Column(column, kind) for column, kind in (optional or {}).items()),
    )


def _texts(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, _TEXT)


def upgrade() -> None:
    op.add_column("organizations", sa.Column("billing", sa.JSON))
    of_keys = _texts("created_by", "oauth_client_id", "refresh_sha256") | {
        "expires_at": _TIME,
        "revoked_at": _TIME,
    }
    for name, kind in of_keys.items():
        op.add_column("api_keys", sa.Column(name, kind))
    op.create_index("workspaces_by_project", "workspaces", ["project_id", "id"])

    _create(
        "people",
        {"email": _TEXT, "is_operator": sa.Boolean()},
        _texts("display_name", "password_hash", "identity"),
    )
    op.create_index("people_by_email", "people", ["email"], unique=True)
    _create("sessions", {"secret_sha256": _TEXT, "expires_at": _TIME}, person_id="people")
    _create(
        "members", _texts("role"), {"seated_at": _TIME}, organization_id="organizations", person_id="people"
    )
    _create(
        "invitations",
        _texts("email", "role", "secret_sha256") | {"expires_at": _TIME},
        organization_id="organizations",
        invited_by="people",
    )
    _create("oauth_clients", {"registration": sa.JSON(), "is_used": sa.Boolean()})
    _create(
        "audit_events",
        _texts("organization_id", "actor_type", "actor_id", "actor_name", "action", "outcome"),
        _texts("project_id", "target_id", "target_name", "request_id", "address"),
    )
    op.create_index("audit_events_by_organization", "audit_events", ["organization_id", "id"])
    of_feedback = _texts("organization_id", "sender_id", "sender_name", "category", "message", "fingerprint")
    _create("feedback", of_feedback | {"context": sa.JSON()})
    op.create_index("feedback_by_fingerprint", "feedback", ["fingerprint"])
    _create("usage", _SUBJECT | {"day": _TEXT} | dict.fromkeys(_METERS, sa.Double()))
    op.create_index("usage_by_day", "usage", ["organization_id", "day"])
    _create(
        "storage_gauges",
        _SUBJECT | {"stored_bytes": sa.BigInteger(), "measured_at": _TIME, "counted_until": _TIME},
    )
    _create("machine_gauges", {"pid": sa.Integer(), "cpu_seconds": sa.Double(), "counted_until": _TIME})
