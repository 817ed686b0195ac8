"""Adding a credential to a guest's HTTP requests.

Each is parsed and written afresh, so that it can name no other host and no body can swallow the next
request's credential.
"""

import abc
from collections.abc import Awaitable, Callable

import h11

from keyvm.protocol.link import EndOfStreamError

Headers = list[tuple[bytes, bytes]]
_FRAMING = (b"content-length", b"transfer-encoding")


class Requests(abc.ABC):
    def __init__(self, read: Callable[[], Awaitable[bytes]]) -> None:
        self._read = read
        self._parser = h11.Connection(h11.SERVER)
        self._chunked = False
        # After this request the connection speaks another protocol, to which nothing is added.
        self._upgrades = False
        self._is_upgraded = False

    @abc.abstractmethod
    def _head(self, request: h11.Request, headers: Headers) -> bytes:
        """Return the request's rewritten head, or raise h11.RemoteProtocolError to refuse it."""

    async def read(self) -> bytes:
        """Return the next rewritten bytes. This raises what `Stream.read` raises."""
        try:
            while not self._is_upgraded:
                event = self._parser.next_event()
                if event is h11.NEED_DATA:
                    self._parser.receive_data(await self._read())
                elif data := self._rewrite(event):
                    return data
        except h11.RemoteProtocolError as error:
            # Answers to the requests before it are still due.
            raise EndOfStreamError from error
        return await self._read()

    def _rewrite(self, event: object) -> bytes:
        if isinstance(event, h11.Request):
            return self._rewrite_head(event)
        if isinstance(event, h11.Data):
            data = bytes(event.data)
            return b"%x\r\n%b\r\n" % (len(data), data) if self._chunked and data else data
        rest = self._parser.trailing_data[0]
        self._parser = h11.Connection(h11.SERVER)
        end = b"0\r\n\r\n" if self._chunked else b""
        self._is_upgraded = self._upgrades
        if self._is_upgraded:
            return end + rest
        if rest:
            self._parser.receive_data(rest)
        return end

    def _rewrite_head(self, request: h11.Request) -> bytes:
        # TRACE is answered with the request, credential included.
        if request.method.upper() in (b"CONNECT", b"TRACE") or not request.target.startswith(b"/"):
            raise h11.RemoteProtocolError("not a request for this host")
        given = dict(request.headers)
        self._chunked = b"transfer-encoding" in given
        headers = [pair for pair in request.headers.raw_items() if pair[0].lower() not in _FRAMING]
        if self._chunked:
            headers.append((b"Transfer-Encoding", b"chunked"))
        elif b"content-length" in given:
            headers.append((b"Content-Length", given[b"content-length"]))
        return self._head(request, headers)
