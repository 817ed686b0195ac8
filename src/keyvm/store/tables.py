"""The schema as it is today. A change here needs a migration; a test compares the two."""

from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from keyvm.models.usage import METERS
from keyvm.store import consent_records, records, team_records

metadata = sa.MetaData()


class UtcTime(sa.TypeDecorator[datetime]):
    """SQLite forgets time zones."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value.replace(tzinfo=UTC) if value and not value.tzinfo else value


def _table(name: str, *parts: sa.schema.SchemaItem) -> sa.Table:
    identity = sa.Column("id", sa.String, primary_key=True)
    return sa.Table(name, metadata, identity, _required("created_at", UtcTime), *parts)


def _required(name: str, kind: Any = sa.String) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def _optional(*names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.String) for name in names]


def _reference(name: str, table: str) -> sa.Column[str]:
    return sa.Column(name, sa.String, sa.ForeignKey(f"{table}.id"), nullable=False)


organizations = _table("organizations", _required("name"), sa.Column("billing", sa.JSON))
projects = _table(
    "projects",
    _reference("organization_id", "organizations"),
    _required("name"),
    sa.Column("retention", sa.JSON),
    sa.Column("egress_ceiling", sa.JSON),
)
signing_keys = _table("signing_keys", _required("secret"))
api_keys = _table(
    "api_keys",
    _reference("project_id", "projects"),
    _required("name"),
    _required("key_id"),
    _required("secret_sha256"),
    _required("tool_permissions", sa.JSON),
    _required("is_operator", sa.Boolean),
    sa.Column("egress_ceiling", sa.JSON),
    sa.Column("secrets", sa.JSON),
    _required("host_folders", sa.Boolean),
    sa.Column("created_by", sa.String),
    sa.Column("expires_at", UtcTime),
    sa.Column("revoked_at", UtcTime),
    sa.Column("oauth_client_id", sa.String),
    sa.Column("refresh_sha256", sa.String),
    sa.Index("api_keys_by_key_id", "key_id", unique=True),
)
_LIVE = sa.text("deleted_at IS NULL")
workspaces = _table(
    "workspaces",
    _reference("project_id", "projects"),
    _required("key"),
    _required("template"),
    _required("runtime"),
    _required("cpus", sa.Integer),
    _required("memory_mib", sa.Integer),
    _required("disk_gib", sa.Integer),
    _required("labels", sa.JSON),
    _required("defaults", sa.JSON),
    sa.Column("image", sa.String),
    _required("mounts", sa.JSON),
    _required("egress", sa.JSON),
    _required("idle_policy"),
    sa.Column("memory_mib_held", sa.Integer),
    _required("applied", sa.JSON),
    sa.Column("base", sa.String),
    _required("lifetime"),
    sa.Column("ended_reason", sa.String),
    sa.Column("retention_days", sa.Integer),
    sa.Column("last_used_at", UtcTime),
    sa.Column("keepalive_until", UtcTime),
    _required("upgrade_pending", sa.Boolean),
    _required("mode"),
    _required("purpose"),
    _required("template_version", sa.JSON),
    _required("inputs", sa.JSON),
    sa.Column("startup", sa.JSON),
    _required("secrets", sa.JSON),
    _required("attachments", sa.JSON),
    _required("tree_revision", sa.Integer),
    sa.Column("computer_use", sa.Boolean),
    _required("observed_state"),
    _required("desired_state"),
    _required("epoch", sa.Integer),
    sa.Column("forked_from", sa.String),
    sa.Column("suspend_requested_at", UtcTime),
    sa.Column("suspend_after_seconds", sa.Integer),
    sa.Column("failure", sa.JSON),
    sa.Column("notice", sa.String),
    _required("updated_at", UtcTime),
    sa.Column("deleted_at", UtcTime),
    sa.Index("workspaces_by_project", "project_id", "id"),
    sa.Index("workspaces_by_key", "project_id", "key"),
    sa.Index(
        "one_live_workspace_per_key",
        "project_id",
        "key",
        unique=True,
        sqlite_where=_LIVE,
        postgresql_where=_LIVE,
    ),
)
operations = _table(
    "operations",
    _reference("workspace_id", "workspaces"),
    _required("kind"),
    _required("input", sa.JSON),
    _required("state"),
    sa.Column("state_reason", sa.String),
    sa.Column("result", sa.JSON),
    sa.Column("error", sa.JSON),
    _required("awaits_durability", sa.Boolean),
    sa.Column("started_at", UtcTime),
    _required("updated_at", UtcTime),
    sa.Column("completed_at", UtcTime),
    sa.Index("operations_by_workspace", "workspace_id", "id"),
)
checkpoints = _table(
    "checkpoints",
    _reference("workspace_id", "workspaces"),
    _required("name"),
    _required("applied", sa.JSON),
    sa.Column("expires_at", UtcTime),
    sa.Index("checkpoints_by_workspace", "workspace_id"),
)
ports = _table(
    "ports",
    _reference("workspace_id", "workspaces"),
    _required("port", sa.Integer),
    _required("handle"),
    _required("secret"),
    sa.Column("callback_sha256", sa.String),
    sa.Column("callback_created_at", UtcTime),
    sa.Column("callback_issuer", sa.String),
)
agent_sessions = _table(
    "agent_sessions",
    _reference("workspace_id", "workspaces"),
    _required("agent_label"),
    sa.Index("agent_sessions_by_label", "workspace_id", "agent_label", unique=True),
)
receipts = _table(
    "receipts",
    _required("fingerprint"),
    _reference("workspace_id", "workspaces"),
    sa.Column("operation_id", sa.String),
    _required("created_workspace", sa.Boolean),
    sa.Index("receipts_by_age", "created_at"),
)

secrets = _table(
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
    _required("updated_at", UtcTime),
    sa.Column("deleted_at", UtcTime),
)
secret_versions = _table(
    "secret_versions",
    sa.Column("mark", sa.String),
    _reference("secret_id", "secrets"),
    _required("version", sa.Integer),
)
volumes = _table(
    "volumes",
    sa.Column("mark", sa.String),
    _reference("organization_id", "organizations"),
    _reference("project_id", "projects"),
    _required("name"),
    _required("quota_gib", sa.Integer),
    _required("org_shared", sa.Boolean),
    _required("used_bytes", sa.BigInteger),
    _required("measured_at", UtcTime),
    sa.Column("deleted_at", UtcTime),
)
templates = _table(
    "templates",
    _reference("organization_id", "organizations"),
    _required("slug"),
    _required("name"),
    sa.Column("computer_use", sa.Boolean),
)
template_versions = _table(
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
    *_optional("project_id", "built_by"),
    _required("is_operators", sa.Boolean),
    sa.Column("published_at", UtcTime),
)
builds = _table(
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
    sa.Column("cancel_requested_at", UtcTime),
    sa.Column("started_at", UtcTime),
    sa.Column("completed_at", UtcTime),
)
uploads = _table(
    "uploads",
    _reference("organization_id", "organizations"),
    _required("sha256"),
    _required("kind"),
    _required("size", sa.BigInteger),
)
steps = _table("steps", _required("layer"))
revisions = _table(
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
runs = _table(
    "runs",
    _reference("workspace_id", "workspaces"),
    _required("kind"),
    _required("name"),
    _required("fingerprint"),
    _required("result", sa.JSON),
    _required("blobs", sa.JSON),
    sa.Column("completed_at", UtcTime),
    sa.Index("runs_by_name", "workspace_id", "name", unique=True),
)

people = _table(
    "people",
    _required("email"),
    sa.Column("display_name", sa.String),
    sa.Column("password_hash", sa.String),
    sa.Column("identity", sa.String),
    _required("is_operator", sa.Boolean),
    sa.Index("people_by_email", "email", unique=True),
)
sessions = _table(
    "sessions",
    _reference("person_id", "people"),
    _required("secret_sha256"),
    _required("expires_at", UtcTime),
    _required("ends_with_daemon", sa.Boolean),
)
members = _table(
    "members",
    _reference("organization_id", "organizations"),
    _reference("person_id", "people"),
    _required("role"),
    sa.Column("seated_at", UtcTime),
)
invitations = _table(
    "invitations",
    _reference("organization_id", "organizations"),
    _required("email"),
    _required("role"),
    _required("secret_sha256"),
    _reference("invited_by", "people"),
    _required("expires_at", UtcTime),
)
oauth_clients = _table("oauth_clients", _required("registration", sa.JSON), _required("is_used", sa.Boolean))
audit_events = _table(
    "audit_events",
    _required("organization_id"),
    *map(_required, ("actor_type", "actor_id", "actor_name", "action", "outcome")),
    *(
        sa.Column(name, sa.String)
        for name in ("project_id", "target_id", "target_name", "request_id", "address")
    ),
    sa.Index("audit_events_by_organization", "organization_id", "id"),
)
feedback = _table(
    "feedback",
    *map(_required, ("organization_id", "sender_id", "sender_name", "category", "message", "fingerprint")),
    _required("context", sa.JSON),
    sa.Index("feedback_by_fingerprint", "fingerprint"),
)
usage = _table(
    "usage",
    *map(_required, ("organization_id", "project_id", "subject_id", "name", "day")),
    _required("labels", sa.JSON),
    *(_required(name, sa.Double) for name in METERS),
    sa.Index("usage_by_day", "organization_id", "day"),
)
storage_gauges = _table(
    "storage_gauges",
    *map(_required, ("organization_id", "project_id", "subject_id", "name")),
    _required("labels", sa.JSON),
    _required("stored_bytes", sa.BigInteger),
    _required("measured_at", UtcTime),
    _required("counted_until", UtcTime),
)
machine_gauges = _table(
    "machine_gauges",
    _required("pid", sa.Integer),
    _required("cpu_seconds", sa.Double),
    _required("counted_until", UtcTime),
)

approval_policies = _table(
    "approval_policies",
    *map(_required, ("default_mode", "month")),
    *(_required(name, sa.JSON) for name in ("project_modes", "rules")),
    sa.Column("limit_cents", sa.BigInteger),
    _required("spent_cents", sa.BigInteger),
)
approval_requests = _table(
    "approval_requests",
    *map(_required, ("organization_id", "project_id", "requested_by", "action", "summary", "state")),
    *_optional(
        "mark", "workspace_id", "workspace_key", "subject", "username", "login_id", "decision", "text"
    ),
    _required("amount_cents", sa.BigInteger),
    _required("fields", sa.JSON),
    _required("expires_at", UtcTime),
    sa.Index("approval_requests_by_state", "organization_id", "state"),
    sa.Index("approval_requests_by_workspace", "workspace_id"),
    sa.Index("approval_requests_by_mark", "mark"),
)
approval_activity = _table(
    "approval_activity",
    *map(_required, ("organization_id", "actor", "kind", "summary", "outcome")),
    *_optional("project_id"),
    _required("amount_cents", sa.BigInteger),
    sa.Index("approval_activity_by_organization", "organization_id", "id"),
)
site_logins = _table(
    "site_logins",
    *map(_required, ("organization_id", "created_by", "site", "username", "sealed")),
    *_optional("project_id", "owner_id"),
    _required("related_origins", sa.JSON),
    *(_required(name, sa.Boolean) for name in ("has_password", "has_totp", "is_taken_over")),
    *(_required(name, sa.Integer) for name in ("passkey_count", "version")),
    _required("updated_at", UtcTime),
    sa.Column("last_used_at", UtcTime),
    sa.Index("site_logins_by_organization", "organization_id"),
)
login_links = _table(
    "login_links",
    *map(_required, ("organization_id", "project_id", "requested_by", "site")),
    *_optional("username"),
    _required("expires_at", UtcTime),
)
agent_accounts = _table(
    "agent_accounts",
    *map(_required, ("organization_id", "provider", "label", "sealed")),
    *(_required(name, sa.Boolean) for name in ("active", "is_operators")),
    _required("variable_names", sa.JSON),
    _required("updated_at", UtcTime),
    sa.Index("agent_accounts_by_organization", "organization_id"),
)

TABLE_OF: dict[type[records.Record], sa.Table] = {
    records.OrganizationRecord: organizations,
    records.ProjectRecord: projects,
    records.SigningKeyRecord: signing_keys,
    records.ApiKeyRecord: api_keys,
    records.WorkspaceRecord: workspaces,
    records.OperationRecord: operations,
    records.CheckpointRecord: checkpoints,
    records.PortRecord: ports,
    records.AgentSessionRecord: agent_sessions,
    records.ReceiptRecord: receipts,
    records.SecretRecord: secrets,
    records.SecretVersionRecord: secret_versions,
    records.VolumeRecord: volumes,
    records.TemplateRecord: templates,
    records.TemplateVersionRecord: template_versions,
    records.BuildRecord: builds,
    records.UploadRecord: uploads,
    records.StepRecord: steps,
    records.RevisionRecord: revisions,
    records.RunRecord: runs,
    team_records.PersonRecord: people,
    team_records.SessionRecord: sessions,
    team_records.MemberRecord: members,
    team_records.InvitationRecord: invitations,
    team_records.OauthClientRecord: oauth_clients,
    team_records.AuditRecord: audit_events,
    team_records.FeedbackRecord: feedback,
    team_records.UsageRecord: usage,
    team_records.StorageGaugeRecord: storage_gauges,
    team_records.MachineGaugeRecord: machine_gauges,
    consent_records.PolicyRecord: approval_policies,
    consent_records.RequestRecord: approval_requests,
    consent_records.ActivityRecord: approval_activity,
    consent_records.LoginRecord: site_logins,
    consent_records.LoginLinkRecord: login_links,
    consent_records.AgentAccountRecord: agent_accounts,
}
