"""What both directions share. The work is done in a thread, which talks to the stream through `Pipe`."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from keyvm.protocol.link import Stream
from keyvm.protocol.messages import receive, send

T = TypeVar("T")
WHITEOUT = ".wh."
# Tells a deletion from a file that happens to have such a name.
IS_DELETION = "KEYVM.deleted"
CAPABILITIES = "security.capability"
XATTR = "SCHILY.xattr."
CHUNK_BYTES = 256 * 1024


class Pipe:
    """Bytes travel as messages, and an empty one ends them."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._loop = asyncio.get_running_loop()
        self._has_ended = False

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def write(self, data: bytes) -> None:
        if data:
            self._wait(send(self._stream, {}, data))

    def read(self, _: int) -> bytes:
        data = b"" if self._has_ended else self._wait(receive(self._stream)).data
        self._has_ended = not data
        return data
