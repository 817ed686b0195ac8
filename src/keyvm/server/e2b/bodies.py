"""Reading uploads as they arrive: compressed ones, and those with several files."""

import collections
import zlib
from collections.abc import AsyncIterator

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from keyvm.common.errors import KeyvmError

_CHUNK_BYTES = 256 * 1024
_MAX_HEAD_BYTES = 16 << 10


def _damaged(what: str) -> KeyvmError:
    return KeyvmError("bad_request", f"The upload is not whole {what}.", hint="Send it again.")


async def gunzipped(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    stream = zlib.decompressobj(wbits=31)
    try:
        async for chunk in chunks:
            while data := stream.decompress(chunk, _CHUNK_BYTES):
                yield data
                chunk = stream.unconsumed_tail
            if stream.unused_data:
                raise _damaged("gzip")
    except zlib.error:
        raise _damaged("gzip") from None
    if not stream.eof:
        raise _damaged("gzip")


class Parts:
    """The files of a multipart form. Read each one's `content` to its end before asking for the next."""

    def __init__(self, content_type: str, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._events = collections.deque[tuple[str, bytes]]()
        self._head = bytearray()

        def in_head(data: bytes, start: int, end: int) -> None:
            self._head += data[start:end]
            if len(self._head) > _MAX_HEAD_BYTES:
                raise _damaged("multipart data")

        def in_name(data: bytes, start: int, end: int) -> None:
            in_head(data[start:end].lower(), 0, end - start)

        def after_head() -> None:
            self._events.append(("head", bytes(self._head)))
            self._head.clear()

        try:
            self._parser = MultipartParser(
                parse_options_header(content_type)[1].get(b"boundary", b""),
                {
                    "on_header_field": in_name,
                    "on_header_value": in_head,
                    "on_header_end": lambda: self._head.extend(b"\n"),
                    "on_headers_finished": after_head,
                    "on_part_data": lambda data, start, end: self._events.append(("data", data[start:end])),
                    "on_part_end": lambda: self._events.append(("part's end", b"")),
                    "on_end": lambda: self._events.append(("end", b"")),
                },
            )
        except FormParserError:
            raise _damaged("multipart data") from None

    async def _next(self) -> tuple[str, bytes]:
        while not self._events:
            try:
                self._parser.write(await anext(self._chunks))
            except (StopAsyncIteration, FormParserError):
                raise _damaged("multipart data") from None
        return self._events.popleft()

    async def next_name(self) -> str | None:
        """Return the name of the next file, which may be empty, or None after the last."""
        kind, head = await self._next()
        if kind == "end":
            return None
        lines = [line for line in head.split(b"\n") if line.startswith(b"content-disposition")]
        options = parse_options_header(b"".join(lines[:1]).removeprefix(b"content-disposition"))[1]
        name = options.get(b"filename", b"").decode(errors="replace")
        # Forms write these three characters so.
        return name.replace("%22", '"').replace("%0A", "\n").replace("%0D", "\r")

    async def content(self) -> AsyncIterator[bytes]:
        while (event := await self._next())[0] == "data":
            yield event[1]
