"""What users and their agents tell the operator."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from keyvm.models.base import Reply, Request

MAX_MESSAGE_LENGTH = 1_000_000
Category = Literal["bug", "confusing", "missing", "idea", "praise", "other"]
_Topic = Literal["agent", "client", "workspace", "request_id", "error_code", "command", "page"]


class FeedbackRequest(Request):
    message: str = Field(max_length=MAX_MESSAGE_LENGTH, pattern=r"\S")
    category: Category = "other"
    context: dict[_Topic, Annotated[str, Field(max_length=4096)]] = Field(default_factory=dict)


class FeedbackReceipt(Reply):
    id: str
    received_at: datetime
    duplicate: bool


class Feedback(Reply):
    id: str
    created_at: datetime
    organization_id: str
    sender_name: str
    category: str
    message: str
    context: dict[str, str]
