"""Saved states of a workspace, and the requests that replace its state."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from keyvm.models.base import Reply, Request
from keyvm.models.workspaces import Key

MAX_CHECKPOINTS = 32
# This many are kept of the checkpoints whose name was used again, and as many of the states that a
# rollback, reset or upgrade replaced.
MAX_REPLACED = 10


class SnapshotRequest(Request):
    label: Key | None = Field(
        None, description="Its name. An earlier checkpoint of that name stays for 7 days, as NAME.replaced-N"
    )


class RollbackRequest(Request):
    checkpoint: Key = Field(description="A name or an id")


class ResetRequest(Request):
    confirm_destructive: Literal[True]


class UpgradeRequest(Request):
    at: Literal["now", "next_resume"] = "now"


class Checkpoint(Reply):
    id: str
    name: str
    created_at: datetime
    expires_at: datetime | None = Field(None, description="Set on replaced states, which are kept for 7 days")
