"""The routes to a daemon, and how the client knows on each that it is the daemon that answers."""

import contextlib
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx

from keyvm.client.config import is_loopback
from keyvm.common.daemon_socket import socket_address
from keyvm.common.home import Home
from keyvm.models.accounts import DaemonAddress


@dataclass(frozen=True)
class Route:
    url: str
    # One of these is set for the local daemon's own channel: a Unix socket, or TLS with a pinned authority.
    socket: str | None = None
    pinned: ssl.SSLContext | None = None

    @property
    def needs_proof(self) -> bool:
        """Tell whether any program could be listening there."""
        return self.url.startswith("http:") and not self.socket

    @property
    def uses_proxy(self) -> bool:
        return not is_loopback(httpx.URL(self.url).host)

    def http_options(
        self, kind: type[httpx.HTTPTransport | httpx.AsyncHTTPTransport], **pool: Any
    ) -> dict[str, Any]:
        """Return the arguments of an httpx client that takes this route."""
        # Loading certificates takes longer than many requests, and plain HTTP has no use for them.
        pool["verify"] = self.pinned or self.url.startswith("https:")
        if self.socket:
            return {"transport": kind(uds=self.socket, **pool), "trust_env": False}
        return pool | {"trust_env": self.uses_proxy}


def route_to(url: str) -> Route:
    return Route(str(httpx.URL(url)).rstrip("/"))


@contextlib.contextmanager
def local_route(home: Home, address: DaemonAddress) -> Iterator[Route]:
    if address.channel == "tls":
        # This daemon made the authority for itself, and has signed nothing else with it.
        pinned = ssl.create_default_context(cadata=address.certificate)
        pinned.check_hostname = False
        yield Route(f"https://127.0.0.1:{address.tls_port}", pinned=pinned)
    else:
        with socket_address(home) as path:
            yield Route(address.url, socket=path)
