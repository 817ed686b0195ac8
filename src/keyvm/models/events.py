"""A project's events, and what a workspace uses just now."""

from datetime import datetime
from typing import Any

from pydantic import Field

from keyvm.models.base import Reply
from keyvm.models.workspaces import Residency, State


class Event(Reply):
    cursor: int = Field(description="Pass it as `after` to get the events that follow")
    type: str
    at: datetime
    workspace_id: str | None = None
    workspace_key: str | None = None
    data: dict[str, Any]


class EventPage(Reply):
    data: list[Event]
    cursor: int = Field(description="Where to go on, even if there was no event")


class Metrics(Reply):
    """Memory and disk are measured in the guest, so they are null unless it is awake."""

    at: datetime
    state: State
    residency: Residency
    cpu_millis: int = Field(description="The processor time in use: 1000 is one whole CPU")
    cpu_limit_millis: int
    memory_used_bytes: int | None = None
    memory_limit_bytes: int
    disk_used_bytes: int | None = None
    disk_limit_bytes: int
