"""The limits on a request's size and shape, which hold before anything parses it.

Validation takes time and memory for every value, and most for those that are wrong, all on the event loop.
"""

import itertools
import json
import uuid

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from keyvm.common.errors import KeyvmError
from keyvm.server.api.errors import error_response

MAX_JSON_BYTES = 8 << 20
MAX_HEAD_BYTES = 64 << 10
# The largest request that makes sense is a command with 65,536 arguments and 4,096 variables.
MAX_VALUES = 100_000
MAX_FIELDS = 10_000
MAX_DEPTH = 64
_ONLY_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def _too_large(reason: str, limit: str, status: int | None = None) -> KeyvmError:
    hint = "Send less. Put large content in a file with PUT /files."
    message = f"This request may have {limit}."
    return KeyvmError("payload_too_large", message, reason=reason, hint=hint, status=status)


def require_modest_json(document: bytes) -> None:
    """Count what is outside of strings, with a few passes that each run in C. It need not be valid JSON."""
    if len(document) <= MAX_FIELDS and document.count(b"[") + document.count(b"{") <= MAX_DEPTH:
        return
    if not (encoding := json.detect_encoding(document)).startswith("utf-8"):
        document = document.decode(encoding, "replace").encode()
    most_quotes = 2 * (MAX_VALUES + MAX_FIELDS)
    parts = document.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', most_quotes + 1)
    structure = b"".join(parts[::2])
    if structure.count(b":") > MAX_FIELDS:
        raise _too_large("too_many_fields", f"{MAX_FIELDS:,} fields")
    if len(parts) > most_quotes + 1 or sum(map(structure.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise _too_large("too_many_values", f"{MAX_VALUES:,} values")
    brackets = structure.translate(None, _ONLY_BRACKETS)[: 2 * MAX_VALUES]
    if max(itertools.accumulate(1 if one in b"[{" else -1 for one in brackets), default=0) > MAX_DEPTH:
        raise _too_large("nested_too_deeply", f"{MAX_DEPTH} levels of nesting")


async def with_checked_body(headers: Headers, receive: Receive, most_bytes: int) -> Receive:
    """Read and check the whole body, and return a `receive` that gives it again."""
    declared = int(headers.get("content-length", 0))
    if not declared and "transfer-encoding" not in headers:
        return receive
    body = bytearray()
    has_more = True
    while has_more and max(declared, len(body)) <= most_bytes:
        if (message := await receive())["type"] != "http.request":
            raise ClientDisconnect
        body += message.get("body", b"")
        has_more = message.get("more_body", False)
    if max(declared, len(body)) > most_bytes:
        raise _too_large("body_too_large", f"{most_bytes >> 10:,} KiB")
    unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]
    require_modest_json(unread[0]["body"])

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


class BoundedHttp(HttpToolsProtocol):
    """Limits a request's URL, headers and trailers, which uvicorn would buffer at any size."""

    # This counts the bytes since the parser last finished a head or gave a part of a body.
    _unfinished_bytes = 0
    _has_large_head = False

    def data_received(self, data: bytes) -> None:
        self._unfinished_bytes += len(data)
        super().data_received(data)
        if self._unfinished_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self._refuse_head()

    def on_headers_complete(self) -> None:
        self._unfinished_bytes = 0
        if len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers) > MAX_HEAD_BYTES:
            self._has_large_head = True
            # The parser stops, and uvicorn then calls `send_400_response`.
            raise ValueError("the head is too large")
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unfinished_bytes = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        if self._has_large_head:
            self._refuse_head()
        else:
            super().send_400_response(msg)

    def _refuse_head(self) -> None:
        error = _too_large("head_too_large", f"{MAX_HEAD_BYTES >> 10} KiB in its URL and headers", 431)
        request_id = str(uuid.uuid4())
        body = bytes(error_response(error, request_id).body)
        lines = ["HTTP/1.1 431 Request Header Fields Too Large", "content-type: application/json"]
        lines += [f"content-length: {len(body)}", f"x-request-id: {request_id}", "connection: close"]
        self.transport.write("\r\n".join([*lines, "", ""]).encode() + body)
        self.transport.close()
