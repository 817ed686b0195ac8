"""Credentials, and what the daemon says about itself."""

from datetime import datetime
from typing import Annotated, Literal, get_args

from pydantic import Field

from keyvm.models.base import Reply, Request
from keyvm.models.egress import EgressPolicy

Permission = Literal["exec", "files", "pty", "process", "git", "browser", "computer"]
PERMISSIONS: tuple[Permission, ...] = get_args(Permission)


class TokenRequest(Request):
    agent_label: Annotated[str, Field(min_length=1, max_length=128)] | None = None
    tools: Annotated[list[Permission], Field(max_length=32)] | None = None


class ToolToken(Reply):
    token: str = Field(repr=False)
    token_type: str = "Bearer"
    issued_at: datetime
    expires_at: datetime
    kid: str
    audience: str
    workspace_id: str
    agent_session_id: str
    ownership_epoch: int
    tools: list[str]
    cell_endpoint: str


class AgentSession(Reply):
    id: str
    workspace_id: str
    agent_label: str
    created_at: datetime


class KeyLimits(Reply):
    egress_ceiling: EgressPolicy | None = None
    secrets: list[str] | None = None
    host_folders: bool = False


class ApiKeyInfo(KeyLimits):
    id: str
    key_id: str
    organization_id: str
    project_id: str
    tool_permissions: list[str]


class Me(Reply):
    type: str = "api_key"
    user: None = None
    memberships: list[str] = Field(default_factory=list)
    api_key: ApiKeyInfo


class ClientVersion(Reply):
    package: str
    ecosystem: str
    latest: str
    minimum_supported: str
    upgrade_command: str
    release_notes_url: str | None = None


class ClientVersions(Reply):
    clients: list[ClientVersion]


class Health(Reply):
    status: str = "ok"


class DaemonAddress(Reply):
    """The content of daemon.json, written once the daemon listens and its key file exists."""

    format: Literal[1] = 1
    pid: int
    url: str
    # The port on which workspaces' ports are served. The next daemon takes it too, so that links stay good.
    ports_port: int | None = None
    # How local clients reach it. A daemon of an earlier keyvm has neither way.
    channel: Literal["socket", "tls"] | None = None
    tls_port: int | None = None
    certificate: str | None = None
    # Ports that earlier daemons of this home had, to which clients may still be pointed.
    former_ports: list[int] = Field(default_factory=list)


class Stopped(Reply):
    notices: list[str] = Field(description="Each names a workspace that was saved without its processes")


class DaemonStatus(Reply):
    pid: int
    url: str
    version: str
    runtime: str = Field(description="The runtime of new workspaces; `auto` until one is chosen")
    isolation: str | None = None
    accelerator: str | None = Field(
        description="Such as `kvm`, `tcg` (emulated) or `systrap` (gVisor); null until a runtime is chosen"
    )
    accelerator_reason: str
