"""Base classes and field types."""

import base64
import unicodedata
from typing import Annotated, Any, Generic, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, WithJsonSchema

T = TypeVar("T")

# A client that will show a notice asks for one with this header. The answer has it in the same header.
NOTICE_HEADER = "x-keyvm-notice"


class Request(BaseModel):
    """Unknown fields are refused, so that nothing is accepted and then ignored."""

    model_config = ConfigDict(extra="forbid")


class Reply(BaseModel):
    """Unknown fields are dropped, so that an older client can read a newer daemon."""

    model_config = ConfigDict(defer_build=True)


def printable(text: str) -> str:
    if any(unicodedata.category(character) == "Cc" for character in text):
        raise ValueError("control characters are not allowed")
    return text


def _decode_text(value: object) -> object:
    return base64.b64decode(value, validate=True) if isinstance(value, str) else value


# A field of this type is bytes in Python and base64 in JSON.
Binary = Annotated[
    bytes,
    BeforeValidator(_decode_text),
    PlainSerializer(lambda data: base64.b64encode(data).decode(), return_type=str, when_used="json"),
    WithJsonSchema({"type": "string", "contentEncoding": "base64"}),
]


Id = Annotated[str, Field(pattern=r"^[0-9a-f-]{36}$")]


class Page(Reply, Generic[T]):
    data: list[T]
    next_cursor: str | None = None


class ErrorDetail(Reply):
    code: str
    message: str
    retryable: bool = False
    request_id: str | None = None
    operation_id: str | None = None
    details: dict[str, Any] = {}


class ErrorBody(Reply):
    error: ErrorDetail
