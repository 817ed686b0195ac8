"""Messages on a stream: two lengths, a JSON object and raw bytes.

A call is one stream. Its first message names the method; the answer is any number of messages, or one with
an `error`.
"""

import json
import struct
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

from keyvm.protocol.frames import ProtocolError

_LENGTHS = struct.Struct(">II")
MAX_MESSAGE = 32 << 20

Fields = dict[str, Any]
F = TypeVar("F", bound=Mapping[str, object])
F_co = TypeVar("F_co", bound=Mapping[str, object], covariant=True)
S = TypeVar("S")
A = TypeVar("A")


class Message(NamedTuple):
    fields: Fields
    data: bytes = b""


class Request(NamedTuple, Generic[F_co]):
    """This is the first message of a call. The host makes one by calling a Method."""

    fields: F_co
    data: bytes = b""


AnyRequest = Request[Mapping[str, Any]]
# A handler gets a request and its stream, and returns the last answer.
Handler = Callable[[Request[F], S], Awaitable[A]]


class Method(Generic[F]):
    """A method ties a name to the type of its fields, so that mypy checks its callers and its handler."""

    def __init__(self, name: str, **fixed: str) -> None:
        self.head = {"method": name, **fixed}

    def __call__(self, fields: F, data: bytes = b"") -> Request[F]:
        return Request(cast(F, {**self.head, **fields}), data)

    def to(self, handler: Handler[F, S, A]) -> tuple[dict[str, str], Handler[Any, S, A]]:
        """Return the route from this method to its handler."""
        return self.head, handler


def routes_by(field: str, *routes: tuple[dict[str, str], A]) -> dict[str, A]:
    """Return the handlers by the value of the field that tells their methods apart."""
    return {head[field]: handler for head, handler in routes}


class RefusalError(Exception):
    """The guest could not do what a call asked. The error is in the terms of /v1."""

    def __init__(self, code: str, reason: str, message: str, hint: str, **details: int | str | None) -> None:
        super().__init__(message)
        self.fields: Fields = {
            "code": code,
            "message": message,
            "details": {"reason": reason, "hint": hint, **details},
        }


class Carrier(Protocol):
    async def read_exactly(self, size: int) -> bytes: ...

    async def write(self, data: bytes) -> None: ...


def encode(fields: Mapping[str, object], data: bytes = b"") -> bytes:
    text = json.dumps(fields).encode() if fields else b""
    return b"".join((_LENGTHS.pack(len(text), len(data)), text, data))


async def send(stream: Carrier, fields: Mapping[str, object], data: bytes = b"") -> None:
    await stream.write(encode(fields, data))


async def receive(stream: Carrier, limit: int = MAX_MESSAGE) -> Message:
    text_size, data_size = _LENGTHS.unpack(await stream.read_exactly(_LENGTHS.size))
    if text_size + data_size > limit:
        raise ProtocolError(f"a message of {text_size + data_size} bytes")
    text = await stream.read_exactly(text_size)
    try:
        fields = json.loads(text) if text else {}
    except (ValueError, RecursionError) as error:
        raise ProtocolError("a message that is not JSON") from error
    if not isinstance(fields, dict):
        raise ProtocolError("a message that is not an object")
    return Message(fields, await stream.read_exactly(data_size))
