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
    """Return a UUIDv7 with the fraction of the millisecond in it, so that ids sort by age."""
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
    # This is a `BillingState`.
    billing: dict[str, Any] | None = None
    deleted_at: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class ProjectRecord(Record):
    organization_id: str
    name: str
    # This is a `ProjectRetention`, with `since`.
    retention: dict[str, Any] | None = None
    # This is an `EgressPolicy` that limits all of the project's machines.
    egress_ceiling: dict[str, Any] | None = None
    # A deleted project keeps its row, so that its usage keeps a name.
    deleted_at: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class KeyUseRecord(Record):
    """When an API key was last used. Its id is the key's."""

    used_at: datetime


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
    # These are set on an MCP connector's key.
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
    # These are the default user, folder and environment of commands.
    defaults: dict[str, Any]
    image: str | None = None
    mounts: list[dict[str, Any]] = field(default_factory=list)
    egress: dict[str, Any] = field(default_factory=dict)
    idle_policy: str = "adaptive"
    # This is set if memory is elastic.
    memory_mib_held: int | None = None
    # These are the cpus, memory_mib and disk_gib that the machine has by now, and its agent's name.
    applied: dict[str, Any] = field(default_factory=dict)
    # This names the image that the workspace was made from.
    base: str | None = None
    lifetime: Lifetime = "persistent"
    ended_reason: str | None = None
    retention_days: int | None = None
    last_used_at: datetime = field(default_factory=now)
    keepalive_until: datetime | None = None
    upgrade_pending: bool = False
    mode: Mode = "processful"
    # This is `scratch` for the machines of builds, bursts and executions, which /v1 never shows.
    purpose: str = "standard"
    # For one of the organization's own templates, this is a `TemplateRef` without its slug.
    template_version: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    # This is a `Startup`, with the names of the start commands that are still `to_run`.
    startup: dict[str, Any] | None = None
    secrets: list[str] = field(default_factory=list)
    # These are the mounted folders of the home. Each keeps its place in the list until the next boot.
    attachments: list[dict[str, Any]] = field(default_factory=list)
    tree_revision: int = 0
    # With None, the workspace follows its template.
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
    """A checkpoint. Its id is that of the operation that made it, and names its folder."""

    workspace_id: str
    name: str
    applied: dict[str, Any]
    expires_at: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class PortRecord(Record):
    workspace_id: str
    port: int
    handle: str
    # This signs the port's links and tokens, which therefore end with this record.
    secret: str = field(repr=False)
    callback_sha256: str | None = None
    callback_created_at: datetime | None = None
    # The callback ends with this `Caller.issuer`.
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
    # This is the `Mark` of the request that made the record, if that had an Idempotency-Key.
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
    # This is the newest value, encrypted. Older ones are not kept.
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
    """One version of a template. Only `published_at` ever changes."""

    template_id: str
    version: int
    description: str | None
    # This is None if the version was saved from a workspace.
    recipe: dict[str, Any] | None
    settings: dict[str, Any]
    immutable_paths: list[str]
    immutable_bytes: int
    # This names the version's image in the home.
    base: str
    # These are the ids of its languages, if it descends from one of keyvm's own templates.
    languages: list[str] | None
    # These are the project that built it, and the id of the key or the person that asked.
    project_id: str | None = None
    built_by: str | None = None
    # This is true if everyone who shaped the version may use the host's folders.
    is_operators: bool = False
    published_at: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class BuildRecord(MarkedRecord):
    organization_id: str
    project_id: str
    slug: str
    target_version: int
    # This has the request's fields, with the recipe or the `workspace_id` and `checkpoint_id` to save.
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
    # This is the reply to the request, which a repeat of it gets again.
    reply: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class RunRecord(Record):
    """A command that ran in a machine of its own: an execution, or a burst."""

    workspace_id: str
    kind: str
    # This is the execution id or session id that the client chose.
    name: str
    fingerprint: str
    result: dict[str, Any]
    # The keys are `stdout`, `stderr` and, until a burst's changes are applied, `layer`.
    blobs: dict[str, str] = field(default_factory=dict)
    completed_at: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class EventRecord(Record):
    # The store numbers events in the order in which they become visible.
    serial: int = 0
    project_id: str
    type: str
    workspace_id: str | None
    workspace_key: str | None
    data: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class SandboxRecord(Record):
    """What a workspace has besides its own record if it was made through E2B's API."""

    # This is the id that E2B's clients know.
    name: str
    project_id: str
    workspace_id: str
    template: str
    sealed_env: str | None = None
    # These keys have been given its tokens.
    key_ids: list[str] = field(default_factory=list)
    is_public: bool = False
    timeout_seconds: int = 0
    pauses_at_timeout: bool = False
    resumes_on_use: bool = False
    retention_seconds: int | None = None
    is_paused: bool = False
    started_at: datetime = field(default_factory=now)
    # This is when it times out or, if it is paused, when it is deleted.
    ends_at: datetime | None = None
    # A snapshot names the sandbox that it was taken of, and may have a name of the user's.
    snapshot_of: str | None = None
    alias: str | None = None
