"""Going through the host's own HTTP proxy, whose password the guest never holds."""

import asyncio
import base64
import contextlib
import ipaddress
import re
import socket
import urllib.request
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

import h11

from keyvm.protocol.link import Stream
from keyvm.resources.egress.policy import Host, parse_host
from keyvm.resources.egress.refusals import UnreachableError
from keyvm.resources.egress.requests import Headers, Requests

HTTP_PORT = 80
_MAX_ANSWER_BYTES = 16 * 1024
_ANSWER_SECONDS = 30
_REWRITTEN = (b"host", b"proxy-authorization", b"upgrade")


@dataclass(frozen=True)
class Proxy:
    host: Host
    port: int
    authorization: bytes = field(repr=False)


class Proxies:
    """HTTP_PROXY is for port 80, and HTTPS_PROXY for every other."""

    def __init__(self) -> None:
        self._urls = urllib.request.getproxies_environment()
        self._exempt = self._urls.get("no", "").lower().replace(",", " ").split()

    def choose(self, host: Host, port: int | None) -> Proxy | None:
        """Return the proxy to use, or any likely one if there is no port. Raises UnreachableError."""
        schemes = ["https", "http"] if port is None else ["http" if port == HTTP_PORT else "https"]
        url = next(filter(None, map(self._urls.get, (*schemes, "all"))), None)
        if not url or any(_exempts(entry, host, port) for entry in self._exempt):
            return None
        with contextlib.suppress(ValueError):
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme == "http":
                secret = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode())
                authorization = b"Proxy-Authorization: Basic %b\r\n" % secret if parts.username else b""
                return Proxy(parse_host(parts.hostname or ""), parts.port or HTTP_PORT, authorization)
        raise UnreachableError("the host's proxy setting is not an http:// URL")


def _exempts(entry: str, host: Host, port: int | None) -> bool:
    if port:
        entry = entry.removesuffix(f":{port}")
    if isinstance(host, str):
        return entry == "*" or f".{host}".endswith("." + entry.lstrip("*.").removesuffix("."))
    try:
        return host in ipaddress.ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        return entry == "*"


def _in_url(host: Host) -> bytes:
    return (f"[{host}]" if isinstance(host, ipaddress.IPv6Address) else str(host)).encode()


async def open_tunnel(connection: socket.socket, proxy: Proxy, host: Host, port: int) -> None:
    """Have the proxy open a tunnel to the host, or raise UnreachableError."""
    loop = asyncio.get_running_loop()
    target = b"%b:%d" % (_in_url(host), port)
    request = b"CONNECT %b HTTP/1.1\r\nHost: %b\r\n%b\r\n" % (target, target, proxy.authorization)
    head = b""
    with contextlib.suppress(OSError):
        async with asyncio.timeout(_ANSWER_SECONDS):
            await loop.sock_sendall(connection, request)
            # This reads byte by byte, because a server that speaks first may be right behind the answer.
            while not head.endswith((b"\n\r\n", b"\n\n")) and len(head) < _MAX_ANSWER_BYTES:
                if not (byte := await loop.sock_recv(connection, 1)):
                    break
                head += byte
    status = re.fullmatch(rb"HTTP/1\.[01] (\d{3}).*\n\r?\n", head, re.DOTALL)
    if not status:
        raise UnreachableError("the host's proxy did not answer")
    if not status[1].startswith(b"2"):
        raise UnreachableError(f"the host's proxy answered {status[1].decode()}")


class ForwardedRequests(Requests):
    """A guest's plain HTTP requests as a proxy wants them, since proxies refuse tunnels to port 80."""

    def __init__(self, stream: Stream, proxy: Proxy, host: Host) -> None:
        super().__init__(stream.read)
        self._proxy = proxy
        self._host = _in_url(host)

    def _head(self, request: h11.Request, headers: Headers) -> bytes:
        start = b"%b http://%b%b HTTP/%b\r\n" % (
            request.method,
            self._host,
            request.target,
            request.http_version,
        )
        kept = [pair for pair in headers if pair[0].lower() not in _REWRITTEN]
        lines = (b"%b: %b\r\n" % pair for pair in [(b"Host", self._host), *kept])
        return b"".join((start, *lines, self._proxy.authorization, b"\r\n"))
