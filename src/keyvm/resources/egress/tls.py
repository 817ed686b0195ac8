"""TLS over any two functions that carry bytes.

uvloop's own drops what it has not yet delivered when a server hangs up without TLS's goodbye, as many do.
"""

import asyncio
import contextlib
import ssl
from collections.abc import Awaitable, Callable
from typing import TypeVar

from keyvm.protocol.link import EndOfStreamError

T = TypeVar("T")
_RECORD_BYTES = 16 * 1024


class Tls:
    def __init__(
        self,
        context: ssl.SSLContext,
        server_name: str | None,
        receive: Callable[[], Awaitable[bytes]],
        send: Callable[[bytes], Awaitable[None]],
    ) -> None:
        """With no `server_name`, this is the server. Calls raise OSError and the transport's errors."""
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, not server_name, server_name)
        self._receive = receive
        self._send = send
        self._sending = asyncio.Lock()
        self.said_goodbye = False

    async def _flush(self) -> None:
        if self._outgoing.pending:
            async with self._sending:
                await self._send(self._outgoing.read())

    async def _complete(self, step: Callable[[], T]) -> T:
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                await self._flush()
                if not (data := await self._receive()):
                    raise EndOfStreamError from None
                self._incoming.write(data)

    async def shake_hands(self) -> None:
        await self._complete(self._session.do_handshake)
        await self._flush()

    async def read(self) -> bytes:
        """Return the next decrypted bytes, or raise EndOfStreamError at the end."""
        with contextlib.suppress(ssl.SSLZeroReturnError):
            if data := await self._complete(lambda: self._session.read(_RECORD_BYTES)):
                return data
        self.said_goodbye = True
        raise EndOfStreamError

    async def write(self, data: bytes) -> None:
        self._session.write(data)
        await self._flush()

    async def say_goodbye(self) -> None:
        with contextlib.suppress(ssl.SSLError):
            self._session.unwrap()
        await self._flush()
