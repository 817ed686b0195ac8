"""Builds requests and parses their answers."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from keyvm.common.errors import KeyvmError
from keyvm.models.base import ErrorBody, ErrorDetail

M = TypeVar("M", bound=BaseModel)


@dataclass
class Exchange:
    """One request, however often it is sent."""

    method: str
    path: str
    query: dict[str, Any] | None = None
    body: dict[str, Any] | None = None
    headers: dict[str, str] = field(default_factory=dict)
    content: Callable[[], bytes | AsyncIterator[bytes]] | None = None
    """Makes a raw body afresh for each attempt."""
    consume: Callable[[httpx.Response], Awaitable[None]] | None = None
    """Reads a successful answer as it arrives. It starts over if the request is resent."""
    is_socket: bool = False
    """Whether to open a WebSocket, which is then the answer's `extensions["socket"]`."""
    before_attempt: Callable[[], None] | None = None
    repeatable: bool = True
    """Whether it may be sent again when it may have arrived already."""
    waits: float = 0
    """How many seconds the daemon was asked to wait. They are added to the usual timeout."""
    may_have_arrived: bool = False
    resends: int = 0

    def encode(self) -> tuple[bytes | AsyncIterator[bytes] | None, dict[str, str]]:
        if self.before_attempt:
            self.before_attempt()
        if self.body is not None:
            return json.dumps(self.body).encode(), self.headers | {"Content-Type": "application/json"}
        return self.content() if self.content else None, self.headers


class Sender(ABC):
    @abstractmethod
    async def send(self, exchange: Exchange) -> httpx.Response: ...

    async def call(
        self, reply: type[M], method: str, path: str, query: dict[str, Any] | None = None, **options: Any
    ) -> M:
        """Send a request and parse its answer. `options` are further fields of `Exchange`."""
        return parse(reply, await self.send(Exchange(method, path, query, **options)))


class RefusedError(KeyvmError):
    """An error that the daemon sent. `source` is `api`, or `cell` for commands and files."""

    source = "api"
    retry_after: float | None = None

    @classmethod
    def from_detail(cls, detail: ErrorDetail, status: int | None = None) -> "RefusedError":
        return cls(**detail.model_dump(), status=status)

    @classmethod
    def from_response(cls, response: httpx.Response) -> "RefusedError":
        try:
            detail = ErrorBody.model_validate_json(response.content).error
        except ValidationError:
            detail = _not_keyvm(response)
        error = cls.from_detail(detail, response.status_code)
        if (seconds := response.headers.get("Retry-After", "")).isdecimal():
            error.retry_after = float(seconds)
        return error


def _not_keyvm(response: httpx.Response) -> ErrorDetail:
    return ErrorDetail(
        code="protocol_error",
        message=f"The answer to {response.url.path} (HTTP {response.status_code}) is not one of keyvm's.",
        retryable=response.status_code in (502, 503, 504),
        details={"hint": "Check that the API URL leads to a keyvm daemon."},
    )


def parse(model: type[M], response: httpx.Response) -> M:
    try:
        return model.model_validate_json(response.content)
    except ValidationError as error:
        raise RefusedError.from_detail(_not_keyvm(response), response.status_code) from error


def checked(model: type[BaseModel], /, **fields: object) -> dict[str, Any]:
    """Validate the fields as the daemon would, and return those that are not None as JSON values."""
    try:
        request = model.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        issues = [
            {"path": "/" + "/".join(map(str, issue["loc"])), "message": issue["msg"]}
            for issue in error.errors()
        ]
        summary = "; ".join(f"{issue['path'][1:]}: {issue['message']}" for issue in issues)
        # The error is not chained, because pydantic's text quotes the input.
        raise KeyvmError(
            "validation_failed", f"{summary}.", hint="Correct it and try again.", details={"issues": issues}
        ) from None
    return request.model_dump(mode="json", exclude_unset=True)


def once() -> dict[str, str]:
    """Return a header with a new idempotency key, which makes a change safe to resend."""
    return {"Idempotency-Key": f"keyvm-{uuid.uuid4()}"}


def if_match(tree_revision: int | None) -> dict[str, str]:
    return {} if tree_revision is None else {"If-Match": str(tree_revision)}


def milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)
