"""Standing in for an HTTPS server, to put secrets in place of their placeholders in request headers."""

import asyncio
import base64
import contextlib
import socket
import ssl
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

import h11

from keyvm.protocol.link import EndOfStreamError, LinkDownError, Stream, StreamClosedError
from keyvm.protocol.messages import send
from keyvm.resources.egress.refusals import UnreachableError
from keyvm.resources.egress.requests import Headers, Requests
from keyvm.resources.egress.tls import Tls

# This is called for each request, so that a rotation or a withdrawal applies to open connections too.
Replacements = Callable[[], Mapping[bytes, bytes]]
_READ_BYTES = 64 * 1024
_HANDSHAKE_SECONDS = 30
_BASIC = b"basic "


def _replace(value: bytes, replacements: Mapping[bytes, bytes]) -> bytes:
    """Put secrets into a header's value. git and `curl -u` send a password in base64."""
    if value.lower().startswith(_BASIC):
        with contextlib.suppress(ValueError):
            plain = base64.b64decode(value[len(_BASIC) :], validate=True)
            if any(placeholder in plain for placeholder in replacements):
                return value[: len(_BASIC)] + base64.b64encode(_replace_plainly(plain, replacements))
    return _replace_plainly(value, replacements)


def _replace_plainly(value: bytes, replacements: Mapping[bytes, bytes]) -> bytes:
    for placeholder, secret in replacements.items():
        # A guest could otherwise make each header thousands of times longer.
        value = value.replace(placeholder, secret, 1)
    return value


class _WithSecrets(Requests):
    def __init__(
        self, read: Callable[[], Awaitable[bytes]], authority: str, replacements: Replacements
    ) -> None:
        super().__init__(read)
        self._authority = authority.encode()
        self._replacements = replacements

    def _head(self, request: h11.Request, headers: Headers) -> bytes:
        """Write the request's head, with the dialled Host, since a shared front end routes by it."""
        self._upgrades = any(name.lower() == b"upgrade" for name, _ in headers)
        replacements = self._replacements()
        kept = [(name, _replace(value, replacements)) for name, value in headers if name.lower() != b"host"]
        lines = (b"%b: %b\r\n" % pair for pair in [(b"Host", self._authority), *kept])
        start = b"%b %b HTTP/%b\r\n" % (request.method, request.target, request.http_version)
        return b"".join((start, *lines, b"\r\n"))


async def _pass_requests(requests: Requests, server: Tls) -> None:
    with contextlib.suppress(OSError, StreamClosedError, LinkDownError):
        while True:
            await server.write(await requests.read())


async def _pass_answers(server: Tls, guest: Tls, stream: Stream) -> None:
    """Forward responses. End TLS as the server did, so the guest can tell one that was cut."""
    with contextlib.suppress(OSError, StreamClosedError, LinkDownError):
        with contextlib.suppress(EndOfStreamError):
            while True:
                await guest.write(await server.read())
        if server.said_goodbye:
            await guest.say_goodbye()
        stream.finish_writing()
        # Closing first would reset the guest's connection, with its answer unread.
        await stream.wait_closed()


async def intercept(
    stream: Stream,
    upstream: socket.socket,
    host: str,
    port: int,
    trust: ssl.SSLContext,
    as_server: ssl.SSLContext,
    replacements: Replacements,
) -> None:
    """Proxy the guest's HTTPS connection. Raise UnreachableError unless the server proves its name."""
    loop = asyncio.get_running_loop()
    server = Tls(
        trust, host, lambda: loop.sock_recv(upstream, _READ_BYTES), partial(loop.sock_sendall, upstream)
    )
    try:
        await asyncio.wait_for(server.shake_hands(), _HANDSHAKE_SECONDS)
    except (OSError, EndOfStreamError) as error:
        why = error.verify_message if isinstance(error, ssl.SSLCertVerificationError) else "no TLS"
        raise UnreachableError(f"a secret is for it, and it did not prove its name ({why})") from None
    await send(stream, {"ok": True})
    guest = Tls(as_server, None, stream.read, stream.write)
    await guest.shake_hands()
    requests = _WithSecrets(guest.read, host if port == 443 else f"{host}:{port}", replacements)
    async with asyncio.TaskGroup() as tasks:
        answering = tasks.create_task(_pass_answers(server, guest, stream))
        asking = tasks.create_task(_pass_requests(requests, server))
        closing = tasks.create_task(stream.wait_closed())
        await asyncio.wait((answering, asking, closing), return_when=asyncio.FIRST_COMPLETED)
        if asking.done():
            # Answers that are under way are still due. The server hangs up after them.
            with contextlib.suppress(OSError):
                upstream.shutdown(socket.SHUT_WR)
            await asyncio.wait((answering, closing), return_when=asyncio.FIRST_COMPLETED)
        for task in (answering, asking, closing):
            task.cancel()
