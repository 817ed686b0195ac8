"""What decides when a workspace parks and when it is deleted."""

from datetime import datetime

from pydantic import Field

from keyvm.models.base import Reply, Request
from keyvm.models.workspaces import IdlePolicy, Labels, RetentionPolicy, State, SuspendRequest


class LabelsRequest(Request):
    labels: Labels


class IdlePolicyRequest(Request):
    idle_policy: IdlePolicy | None = Field(description="Null means adaptive")


class ProjectRetention(RetentionPolicy):
    labels: Labels | None = Field(None, description="It covers only workspaces that have all of these")


class KeepaliveRequest(Request):
    seconds: int = Field(ge=1, le=86_400)


class Keepalive(Reply):
    keepalive_until: datetime


class PolicyView(Reply):
    mode: str
    idle_minutes: float | None = None


class IdleView(Reply):
    observed_state: State
    residency: str | None = None
    idle_since: datetime | None = Field(description="Null while a call is under way")
    last_tool_at: datetime | None = Field(description="Null if there has been none since the daemon started")
    keepalive_until: datetime | None
    suspend_at: datetime | None = Field(description="When it will be suspended, if it stays idle")
    suspend_request: SuspendRequest | None
    policy: PolicyView
