"""A call's stream as a file, for the thread that writes or applies a layer."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from keyvm.protocol.layers import CHUNK_BYTES
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import receive, send

T = TypeVar("T")


class Channel:
    """A channel sends and receives bytes as messages, of which an empty one marks the end."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._loop = asyncio.get_running_loop()
        self._has_ended = False
        self._unsent = bytearray()

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def write(self, data: bytes) -> None:
        self._unsent += data
        if len(self._unsent) >= CHUNK_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._unsent:
            self._wait(send(self._stream, {}, bytes(self._unsent)))
            self._unsent.clear()

    def read(self, _: int) -> bytes:
        data = b"" if self._has_ended else self._wait(receive(self._stream)).data
        self._has_ended = not data
        return data
