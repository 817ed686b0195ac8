"""One frozen dataclass for each table.

A change makes a new record, stores it, and only then puts it in the old one's place. The lists and
dictionaries in a record are shared between its versions, so they are never changed either.
"""

import os
import time
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from keyvm.models.workspaces import DesiredState, Lifetime, Mode, OperationKind, OperationState, State


def now() -> datetime:
    return datetime.now(UTC)


def new_id() -> str:
    """A UUIDv7 with the fraction of the millisecond in it, so that ids sort by age."""
    milliseconds, nanoseconds = divmod(time.time_ns(), 1_000_000)
    high = milliseconds << 16 | 0x7000 | nanoseconds * 4096 // 1_000_000
    return str(uuid.UUID(int=high << 64 | 1 << 63 | int.from_bytes(os.urandom(8)) >> 2))


@dataclass(frozen=True, kw_only=True)
class Record:
    id: str = field(default_factory=new_id)
    created_at: datetime = field(default_factory=now)


@dataclass(frozen=True, kw_only=True)
class OrganizationRecord(Record):
    name: str
    # A `BillingState`.
    billing: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class ProjectRecord(Record):
    organization_id: str
    name: str
    # A `ProjectRetention`, with `since`.
    retention: dict[str, Any] | None = None
    # An `EgressPolicy` that none of its machines gets beyond.
    egress_ceiling: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class ApiKeyRecord(Record):
    project_id: str
    name: str
    key_id: str
    secret_sha256: str
    tool_permissions: list[str]
    is_operator: bool
    # These are its `KeyLimits`.
    egress_ceiling: dict[str, Any] | None = None
    secrets: list[str] | None = None
    host_folders: bool = False
    created_by: str | None = None
    expires_at: datetime | None = None
    revoked_at: datetime | None = None
    # Set on an MCP connector's key.
    oauth_client_id: str | None = None
    refresh_sha256: str | None = None


@dataclass(frozen=True, kw_only=True)
class SigningKeyRecord(Record):
    secret: str = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class WorkspaceRecord(Record):
    project_id: str
    key: str
    template: str
    runtime: str
    cpus: int
    memory_mib: int
    disk_gib: int
    labels: dict[str, str]
    # The user, folder and environment of commands.
    defaults: dict[str, Any]
    image: str | None = None
    mounts: list[dict[str, Any]] = field(default_factory=list)
    egress: dict[str, Any] = field(default_factory=dict)
    idle_policy: str = "adaptive"
    # Set if memory is elastic.
    memory_mib_held: int | None = None
    # The cpus, memory_mib and disk_gib that its machine has by now, and the name of its agent.
    applied: dict[str, Any] = field(default_factory=dict)
    # The name of the image that it was made from.
    base: str | None = None
    lifetime: Lifetime = "persistent"
    ended_reason: str | None = None
    retention_days: int | None = None
    last_used_at: datetime = field(default_factory=now)
    keepalive_until: datetime | None = None
    upgrade_pending: bool = False
    mode: Mode = "processful"
    # `scratch` for the short-lived machines of builds, bursts and executions, which /v1 never shows.
    purpose: str = "standard"
    # For one of the organization's own templates: a `TemplateRef` without its slug.
    template_version: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    # A `Startup`, with the names of the start commands that are still `to_run`.
    startup: dict[str, Any] | None = None
    secrets: list[str] = field(default_factory=list)
    # Folders of the home that it has mounted. Each keeps its place in the list until the next boot.
    attachments: list[dict[str, Any]] = field(default_factory=list)
    tree_revision: int = 0
    # With None, it follows its template.
    computer_use: bool | None = None
    observed_state: State = "creating"
    desired_state: DesiredState = "running"
    epoch: int = 1
    forked_from: str | None = None
    suspend_requested_at: datetime | None = None
    suspend_after_seconds: int | None = None
    failure: dict[str, Any] | None = None
    notice: str | None = None
    updated_at: datetime = field(default_factory=now)
    deleted_at: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class OperationRecord(Record):
    workspace_id: str
    kind: OperationKind
    input: dict[str, Any] = field(default_factory=dict)
    state: OperationState = "queued"
    state_reason: str | None = None
    result: dict[str, Any] | None = None
    error: dict[str, Any] | None = None
    awaits_durability: bool = False
    started_at: datetime | None = None
    updated_at: datetime = field(default_factory=now)
    completed_at: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class CheckpointRecord(Record):
    """Its id is that of the operation that made it, and names its folder."""

    workspace_id: str
    name: str
    applied: dict[str, Any]
    expires_at: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class PortRecord(Record):
    workspace_id: str
    port: int
    handle: str
    # Signs its links and tokens, which therefore end with this record.
    secret: str = field(repr=False)
    callback_sha256: str | None = None
    callback_created_at: datetime | None = None
    # The `Caller.issuer` that the callback ends with.
    callback_issuer: str | None = None


@dataclass(frozen=True, kw_only=True)
class AgentSessionRecord(Record):
    workspace_id: str
    agent_label: str


@dataclass(frozen=True, kw_only=True)
class ReceiptRecord(Record):
    """What a request with an Idempotency-Key did. Its id is a hash of that key and the project."""

    fingerprint: str
    workspace_id: str
    operation_id: str | None
    created_workspace: bool


@dataclass(frozen=True, kw_only=True)
class MarkedRecord(Record):
    # Of the request that made it, if that had an Idempotency-Key. See `marks`.
    mark: str | None = None


@dataclass(frozen=True, kw_only=True)
class SecretRecord(MarkedRecord):
    project_id: str
    name: str
    description: str | None
    allowed_workspace_ids: list[str] | None
    allowed_tools: list[str]
    allowed_hosts: list[str] | None
    placeholder: str = field(repr=False)
    # The newest value, encrypted. Older ones are not kept.
    sealed: str | None = field(default=None, repr=False)
    version: int = 1
    updated_at: datetime = field(default_factory=now)
    deleted_at: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class SecretVersionRecord(MarkedRecord):
    secret_id: str
    version: int


@dataclass(frozen=True, kw_only=True)
class VolumeRecord(MarkedRecord):
    organization_id: str
    project_id: str
    name: str
    quota_gib: int
    org_shared: bool = False
    used_bytes: int = 0
    measured_at: datetime = field(default_factory=now)
    deleted_at: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class TemplateRecord(Record):
    organization_id: str
    slug: str
    name: str
    computer_use: bool | None = None


@dataclass(frozen=True, kw_only=True)
class TemplateVersionRecord(Record):
    """Only `published_at` ever changes."""

    template_id: str
    version: int
    description: str | None
    # None if it was saved from a workspace.
    recipe: dict[str, Any] | None
    settings: dict[str, Any]
    immutable_paths: list[str]
    immutable_bytes: int
    # The name of its image in the home.
    base: str
    # The ids of the languages that it has, if it descends from one of keyvm's own templates.
    languages: list[str] | None
    # Where it was built, and the id of the key or the person that asked for it.
    project_id: str | None = None
    built_by: str | None = None
    # Nobody who is kept from the host's folders had a hand in it.
    is_operators: bool = False
    published_at: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class BuildRecord(MarkedRecord):
    organization_id: str
    project_id: str
    slug: str
    target_version: int
    # The recipe, or the `workspace_id` and `checkpoint_id` to save; and the request's other fields.
    request: dict[str, Any]
    state: str = "queued"
    steps: list[dict[str, Any]] = field(default_factory=list)
    failure: dict[str, Any] | None = None
    cancel_requested_at: datetime | None = None
    started_at: datetime | None = None
    completed_at: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class UploadRecord(Record):
    organization_id: str
    sha256: str
    kind: str
    size: int


@dataclass(frozen=True, kw_only=True)
class StepRecord(Record):
    """What a build step changed. Its id is a hash of the base and of every step up to this one."""

    layer: str


@dataclass(frozen=True, kw_only=True)
class RevisionRecord(MarkedRecord):
    """One state of a file-first workspace's tree."""

    workspace_id: str
    number: int
    root: str
    cause: str
    # What the request was answered, for a repeat of it.
    reply: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class RunRecord(Record):
    """A command that ran in a machine of its own: an execution, or a burst."""

    workspace_id: str
    kind: str
    # The execution id or session id that the client chose.
    name: str
    fingerprint: str
    result: dict[str, Any]
    # `stdout`, `stderr` and, until a burst's changes are applied, `layer`.
    blobs: dict[str, str] = field(default_factory=dict)
    completed_at: datetime | None = None
