"""Where exposed ports are served: under `localhost`, or under the operator's domain."""

import contextlib
import socket
import ssl
from dataclasses import dataclass

from keyvm.common.errors import invalid_setting
from keyvm.common.settings import DaemonSettings
from keyvm.runtimes.host.listeners import bind, require_privacy, tls_context


@dataclass(frozen=True)
class PortListeners:
    sockets: list[socket.socket]
    tls: ssl.SSLContext | None
    port: int
    # This has `{}` in place of the label of an exposed port.
    url_pattern: str


def _tls(settings: DaemonSettings) -> ssl.SSLContext | None:
    if not settings.ports_certificate and not settings.ports_key:
        return None
    if not settings.ports_domain or not settings.ports_certificate:
        raise invalid_setting("HTTPS for ports needs both KEYVM_PORTS_DOMAIN and KEYVM_PORTS_CERTIFICATE.")
    return tls_context(
        settings.ports_certificate, settings.ports_key, "KEYVM_PORTS_CERTIFICATE and KEYVM_PORTS_KEY"
    )


def _on_loopback(port: int) -> list[socket.socket]:
    sockets = [socket.create_server(("127.0.0.1", port))]
    # Browsers try this address first for a name under localhost.
    with contextlib.suppress(OSError):
        sockets.append(socket.create_server(("::1", sockets[0].getsockname()[1]), family=socket.AF_INET6))
    return sockets


def _bind(address: str | None, last_port: int | None) -> list[socket.socket]:
    if not address:
        with contextlib.suppress(OSError):
            return _on_loopback(last_port or 0)
        return _on_loopback(0)
    return [bind(address, "KEYVM_PORTS_LISTEN")]


def listen(settings: DaemonSettings, last_port: int | None, allows_plain: bool) -> PortListeners:
    tls = _tls(settings)
    sockets = _bind(settings.ports_listen, last_port)
    require_privacy(sockets[0], "KEYVM_PORTS_LISTEN", is_excused=bool(tls) or allows_plain)
    port = sockets[0].getsockname()[1]
    if not settings.ports_domain:
        return PortListeners(sockets, tls, port, f"http://{{}}.localhost{f':{port}' if port != 80 else ''}")
    # Without a certificate, a proxy of the operator's is in front.
    suffix = f":{port}" if tls and port != 443 else ""
    return PortListeners(sockets, tls, port, f"https://{{}}.{settings.ports_domain}{suffix}")
