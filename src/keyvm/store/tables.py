"""The schema as it is today, with a column for each field of a record.

A change here or in a record needs a migration. A test compares the two.
"""

import dataclasses
from collections.abc import Collection
from datetime import UTC, datetime
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import sqlalchemy as sa

from keyvm.store import consent_records, records, team_records

metadata = sa.MetaData()
TABLE_OF: dict[type[records.Record], sa.Table] = {}


class UtcTime(sa.TypeDecorator[datetime]):
    """A time that is read back in UTC, since SQLite forgets time zones."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value.replace(tzinfo=UTC) if value and not value.tzinfo else value


_SQL_TYPES: dict[object, Any] = {
    str: sa.String,
    Literal: sa.String,
    bool: sa.Boolean,
    int: sa.Integer,
    float: sa.Double,
    datetime: UtcTime,
    list: sa.JSON,
    dict: sa.JSON,
}
# Integer fields with these endings can outgrow 32 bits.
_LARGE = ("_bytes", "_cents", "size", "serial")


def _column(name: str, annotation: Any, references: str | None, nullable: bool) -> sa.Column[Any]:
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    kind = get_origin(options[0]) or options[0]
    return sa.Column(
        name,
        sa.BigInteger if kind is int and name.endswith(_LARGE) else _SQL_TYPES[kind],
        *([sa.ForeignKey(f"{references}.id")] if references else []),
        primary_key=name == "id",
        nullable=nullable or NoneType in options,
    )


def columns_of(kind: type, nullable: Collection[str] = (), **references: str) -> list[sa.Column[Any]]:
    """Return a column for each field of a dataclass. `references` has the table of each foreign key."""
    fields = dataclasses.fields(kind)
    return [_column(one.name, one.type, references.get(one.name), one.name in nullable) for one in fields]


def _table(name: str, kind: type[records.Record], *indexes: sa.Index, **options: Any) -> sa.Table:
    TABLE_OF[kind] = sa.Table(name, metadata, *columns_of(kind, **options), *indexes)
    return TABLE_OF[kind]


organizations = _table("organizations", records.OrganizationRecord)
projects = _table("projects", records.ProjectRecord, organization_id="organizations")
signing_keys = _table("signing_keys", records.SigningKeyRecord)
api_keys = _table(
    "api_keys",
    records.ApiKeyRecord,
    sa.Index("api_keys_by_key_id", "key_id", unique=True),
    project_id="projects",
)
key_uses = _table("key_uses", records.KeyUseRecord)
_LIVE = sa.text("deleted_at IS NULL")
workspaces = _table(
    "workspaces",
    records.WorkspaceRecord,
    sa.Index(
        "one_live_workspace_per_key",
        "project_id",
        "key",
        unique=True,
        sqlite_where=_LIVE,
        postgresql_where=_LIVE,
    ),
    sa.Index("workspaces_by_key", "project_id", "key"),
    sa.Index("workspaces_by_project", "project_id", "id"),
    nullable=["last_used_at"],
    project_id="projects",
)
operations = _table(
    "operations",
    records.OperationRecord,
    sa.Index("operations_by_workspace", "workspace_id", "id"),
    workspace_id="workspaces",
)
checkpoints = _table(
    "checkpoints",
    records.CheckpointRecord,
    sa.Index("checkpoints_by_workspace", "workspace_id"),
    workspace_id="workspaces",
)
ports = _table("ports", records.PortRecord, workspace_id="workspaces")
agent_sessions = _table(
    "agent_sessions",
    records.AgentSessionRecord,
    sa.Index("agent_sessions_by_label", "workspace_id", "agent_label", unique=True),
    workspace_id="workspaces",
)
receipts = _table(
    "receipts", records.ReceiptRecord, sa.Index("receipts_by_age", "created_at"), workspace_id="workspaces"
)
secrets = _table("secrets", records.SecretRecord, project_id="projects")
secret_versions = _table("secret_versions", records.SecretVersionRecord, secret_id="secrets")
volumes = _table("volumes", records.VolumeRecord, organization_id="organizations", project_id="projects")
templates = _table("templates", records.TemplateRecord, organization_id="organizations")
template_versions = _table("template_versions", records.TemplateVersionRecord, template_id="templates")
builds = _table("builds", records.BuildRecord, organization_id="organizations", project_id="projects")
uploads = _table("uploads", records.UploadRecord, organization_id="organizations")
steps = _table("steps", records.StepRecord)
revisions = _table(
    "revisions",
    records.RevisionRecord,
    sa.Index("revisions_by_mark", "mark"),
    sa.Index("revisions_by_number", "workspace_id", "number", unique=True),
    workspace_id="workspaces",
)
runs = _table(
    "runs",
    records.RunRecord,
    sa.Index("runs_by_name", "workspace_id", "name", unique=True),
    workspace_id="workspaces",
)
events = _table(
    "events",
    records.EventRecord,
    sa.Index("events_in_order", "serial", unique=True),
    sa.Index("events_by_project", "project_id", "serial"),
)
sandboxes = _table(
    "sandboxes",
    records.SandboxRecord,
    sa.Index("sandboxes_by_name", "name", unique=True),
    sa.Index("sandboxes_by_workspace", "workspace_id"),
    sa.Index("sandboxes_by_alias", "project_id", "alias"),
    sa.Index("sandboxes_by_end", "ends_at"),
)
people = _table("people", team_records.PersonRecord, sa.Index("people_by_email", "email", unique=True))
sessions = _table("sessions", team_records.SessionRecord, person_id="people")
members = _table("members", team_records.MemberRecord, organization_id="organizations", person_id="people")
invitations = _table(
    "invitations", team_records.InvitationRecord, organization_id="organizations", invited_by="people"
)
oauth_clients = _table("oauth_clients", team_records.OauthClientRecord)
audit_events = _table(
    "audit_events",
    team_records.AuditRecord,
    sa.Index("audit_events_by_organization", "organization_id", "id"),
)
feedback = _table("feedback", team_records.FeedbackRecord, sa.Index("feedback_by_fingerprint", "fingerprint"))
usage = _table("usage", team_records.UsageRecord, sa.Index("usage_by_day", "organization_id", "day"))
storage_gauges = _table("storage_gauges", team_records.StorageGaugeRecord)
machine_gauges = _table("machine_gauges", team_records.MachineGaugeRecord)
approval_policies = _table("approval_policies", consent_records.PolicyRecord)
approval_requests = _table(
    "approval_requests",
    consent_records.RequestRecord,
    sa.Index("approval_requests_by_mark", "mark"),
    sa.Index("approval_requests_by_state", "organization_id", "state"),
    sa.Index("approval_requests_by_workspace", "workspace_id"),
)
approval_activity = _table(
    "approval_activity",
    consent_records.ActivityRecord,
    sa.Index("approval_activity_by_organization", "organization_id", "id"),
)
site_logins = _table(
    "site_logins", consent_records.LoginRecord, sa.Index("site_logins_by_organization", "organization_id")
)
login_links = _table("login_links", consent_records.LoginLinkRecord)
agent_accounts = _table(
    "agent_accounts",
    consent_records.AgentAccountRecord,
    sa.Index("agent_accounts_by_organization", "organization_id"),
)
