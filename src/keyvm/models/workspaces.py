"""Workspaces and their lifecycle operations."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from keyvm.models.accounts import TokenRequest, ToolToken
from keyvm.models.base import ErrorDetail, Reply, Request, printable
from keyvm.models.computer import ComputerUse
from keyvm.models.egress import EgressPolicy
from keyvm.models.mounts import MAX_MOUNTS, Mount
from keyvm.models.secrets import SecretNames
from keyvm.models.sizes import Caps, CapsRequest, MemoryView, Resized
from keyvm.models.volumes import Attachment, Volumes

State = Literal[
    "creating", "starting", "running", "suspending", "suspended", "resuming", "forking", "stopping", "failed",
    "deleting", "deleted",
]  # fmt: skip
DesiredState = Literal["running", "suspended", "deleted"]
Residency = Literal["resident", "frozen", "hibernated", "restoring"]
OperationKind = Literal[
    "open",
    "suspend",
    "resume",
    "fork",
    "delete",
    "resize",
    "snapshot",
    "rollback",
    "reset",
    "upgrade",
    "burst",
]
Lifetime = Literal["persistent", "session"]
Mode = Literal["processful", "file_first"]
OperationState = Literal["queued", "capacity_pending", "running", "succeeded", "failed", "canceled"]

# The shell server puts this label on a workspace in which it mounts a project.
SANDBOX_LABEL = "shell-sandbox"
MAX_KEY_LENGTH = 256
MAX_FORKS = 64


Key = Annotated[str, Field(min_length=1, max_length=MAX_KEY_LENGTH), AfterValidator(printable)]
Labels = Annotated[
    dict[Annotated[str, Field(min_length=1, max_length=128)], Annotated[str, Field(max_length=1024)]],
    Field(max_length=64),
]
Inputs = Annotated[dict[Annotated[str, Field(max_length=128)], str], Field(max_length=64)]
IdlePolicy = Annotated[str, Field(pattern=r"^(adaptive|never|fixed:[1-9][0-9]{0,6})$")]


class RetentionPolicy(Request):
    delete_after_idle_days: int = Field(ge=1, le=3650)


class OpenRequest(TokenRequest):
    key: Key
    template: Annotated[str, Field(min_length=1, max_length=128)] | None = None
    caps: CapsRequest | None = None
    labels: Labels | None = None
    idle_policy: IdlePolicy | None = None
    lifetime: Lifetime | None = None
    retention: RetentionPolicy | None = None
    like: Key | None = Field(
        None, description="The id or key of a workspace whose configuration a new one gets"
    )
    mode: Mode | None = None
    project_id: str | None = None
    image: Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(printable)] | None = None
    mounts: Annotated[list[Mount], Field(max_length=MAX_MOUNTS)] | None = None
    replace_mounts: bool = Field(
        False, description="Give an existing workspace these mounts, keeping its disk"
    )
    egress: EgressPolicy | None = None
    volumes: Volumes | None = Field(None, description="Volumes to attach besides those that it has")
    secrets: SecretNames | None = None
    inputs: Inputs | None = None
    computer_use: bool | None = None


class ForkOptions(Request):
    caps: CapsRequest | None = None
    labels: Labels | None = None
    lifetime: Lifetime | None = None


class ForkRequest(ForkOptions, TokenRequest):
    key: Key


class ForkManyRequest(ForkOptions):
    keys: list[Key] = Field(min_length=1, max_length=MAX_FORKS)


class SuspendOptions(Request):
    force: bool = Field(False, description="Give up the processes if they cannot be saved")


class SuspendWhenIdleRequest(Request):
    after_seconds: int = Field(ge=0, le=3600)


class Durability(Reply):
    state: Literal["pending", "durable", "lost"]
    durable_at: datetime | None = None
    reason: str | None = None


class HostLost(Reply):
    """The cluster's node on which the workspace ran has failed."""

    detected_at: datetime
    restored_from: Literal["disk", "checkpoint"] | None = None
    state_as_of: datetime | None = Field(None, description="The checkpoint's time; later changes are gone")


class OperationResult(Resized):
    """Each kind of operation fills the fields that concern it."""

    start_path: str | None = None
    resume_path: str | None = None
    memory_restored: bool | None = None
    cold_boot_reason: str | None = None
    host_lost: HostLost | None = None
    notice: str | None = None
    durable: bool | None = None
    durability: Durability | None = None
    checkpoint_id: str | None = None
    recovery_checkpoint_id: str | None = Field(None, description="The checkpoint of the replaced state")
    upgrade: Literal["scheduled", "applied"] | None = None


class Operation(Reply):
    id: str
    workspace_id: str
    kind: str
    state: OperationState
    state_reason: str | None = Field(None, description="What a running operation is doing now")
    input: dict[str, Any] = Field(default_factory=dict)
    result: OperationResult | None = None
    error: ErrorDetail | None = None
    created_at: datetime
    started_at: datetime | None = None
    updated_at: datetime
    completed_at: datetime | None = None

    @property
    def done(self) -> bool:
        return self.state in ("succeeded", "failed", "canceled")


class SuspendRequest(Reply):
    requested_at: datetime
    after_seconds: int
    not_before: datetime


class Idle(Reply):
    policy: str
    suspend_request: SuspendRequest | None = None


class Retention(Reply):
    delete_after_idle_days: int
    delete_at: datetime
    source: Literal["workspace", "project"]


class TemplateRef(Reply):
    slug: str
    version: int | None = Field(None, description="Null for an image")
    version_id: str | None = None
    template_id: str | None = None
    immutable_version: int | None = Field(None, description="The version that its immutable paths are from")


class Startup(Reply):
    """How far the template's start commands and services have come."""

    state: Literal["pending", "running", "ready", "failed"]
    trigger: Literal["create", "boot", "resume"]
    step: str | None = None
    service: str | None = None
    exit_code: int | None = None
    output_tail: str | None = None
    reason: str | None = None
    message: str | None = None
    operation_id: str
    at: datetime


class InputsReply(Reply):
    inputs: dict[str, str]


class Origin(Reply):
    kind: str
    workspace_id: str | None = None


class Failure(ErrorDetail):
    kind: str
    failed_at: datetime


class UpgradeTarget(Reply):
    agent: str
    caps: Caps


class WorkspaceView(Reply):
    id: str
    organization_id: str
    project_id: str
    workspace_key: str
    labels: dict[str, str]
    observed_state: State
    desired_state: DesiredState
    residency: Residency | None = Field(None, description="How far a running workspace is parked")
    mode: str = "processful"
    lifetime: str = "persistent"
    purpose: str = "standard"
    disk_layout: str = "layered"
    tree_revision: int | None = Field(None, description="A file-first workspace's newest revision")
    template: TemplateRef
    startup: Startup | None = None
    volumes: list[Attachment] = Field(default_factory=list)
    image: str | None = None
    mounts: list[Mount] = Field(default_factory=list)
    egress: EgressPolicy | None = None
    default_cwd: str | None = Field(None, description="Where commands start")
    runtime: str | None = Field(
        None, description="`qemu`, `gvisor` or `microsandbox`; null until it is chosen"
    )
    isolation: str | None = Field(None, description="`virtual_machine` or `user_space_kernel`")
    cell_endpoint: str
    ownership_epoch: int
    active_operation: Operation | None = None
    caps: Caps
    memory: MemoryView | None = None
    pending_reason: str | None = None
    idle: Idle | None = Field(None, description="Null for a session")
    idle_timeout_seconds: int | None = Field(None, description="Idle time before a session is deleted")
    ended_reason: str | None = None
    retention: Retention | None = None
    computer_use: ComputerUse = Field(default_factory=ComputerUse)
    upgrade_available: UpgradeTarget | None = None
    upgrade_pending: UpgradeTarget | None = Field(None, description="What the next resume will apply")
    origin: Origin | None = None
    forked_from_workspace_id: str | None = None
    failure: Failure | None = None
    created_at: datetime
    updated_at: datetime
    deleted_at: datetime | None = None


class LifecycleReply(Reply):
    """The answer to open, suspend, resume, fork and delete."""

    workspace: WorkspaceView
    operation: Operation | None = None
    tool_token: ToolToken | None = None
    created: bool | None = None
    notice: str | None = Field(None, description="What an open has asked for and not got")


class AttachmentReply(Reply):
    attachment: Attachment
    operation: Operation | None = Field(None, description="The boot, if the workspace needed one")


class ForkManyReply(Reply):
    forks: list[LifecycleReply]


class SuspendWhenIdleReply(Reply):
    workspace: WorkspaceView
    suspend_request: SuspendRequest | None = None
    operation: Operation | None = None


class OperationReply(Reply):
    operation: Operation


class WakeHint(Reply):
    residency: Residency


class SuspendProgress(Reply):
    operation_id: str
    state: OperationState
    workspace_state: State
    phase: str = Field(description="`preparing_snapshot`, `capturing`, `recovering` or `done`")
    cancelable: bool
    supported: bool = True
    safe_action: Literal["wait_for_terminal", "resume", "retry_tools", "inspect_failure"]
    phase_started_at: datetime
    deadline_at: datetime | None = Field(None, description="When the preparation ends at the latest")
    accepted: bool | None = None


class ProgressReply(Reply):
    progress: SuspendProgress


class CancelReply(ProgressReply):
    operation: Operation
