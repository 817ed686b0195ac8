"""Messages on a stream: two lengths, a JSON object and raw bytes.

A call is one stream. Its first message names the method; the answer is any number of messages, or one with
an `error`.
"""

import json
import struct
from typing import Any, NamedTuple, Protocol

from keyvm.protocol.frames import ProtocolError

_LENGTHS = struct.Struct(">II")
MAX_MESSAGE = 32 << 20

Fields = dict[str, Any]


class Message(NamedTuple):
    fields: Fields
    data: bytes = b""


class RefusalError(Exception):
    """The guest's answer to a call that it could not do, in the terms of /v1."""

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


def encode(fields: Fields, data: bytes = b"") -> bytes:
    text = json.dumps(fields).encode() if fields else b""
    return b"".join((_LENGTHS.pack(len(text), len(data)), text, data))


async def send(stream: Carrier, fields: Fields, data: bytes = b"") -> None:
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
