"""Where the daemon is reached: always on loopback, and on the operator's address if there is one."""

import contextlib
import socket
import ssl
from dataclasses import dataclass
from urllib.parse import urlsplit

from pydantic import ValidationError

from keyvm.errors import KeyvmError, invalid_setting
from keyvm.home import Home
from keyvm.host.listeners import bind, require_privacy, tls_context
from keyvm.models.accounts import DaemonAddress
from keyvm.ports.listening import Listening, listen
from keyvm.settings import DaemonSettings


@dataclass(frozen=True)
class Listeners:
    local: socket.socket
    public: socket.socket | None
    tls: ssl.SSLContext | None
    ports: Listening


def _last_address(home: Home) -> DaemonAddress | None:
    with contextlib.suppress(OSError, ValidationError):
        return DaemonAddress.model_validate_json(home.daemon_address.read_bytes())
    return None


def _on_loopback(port: int | None, last: DaemonAddress | None) -> socket.socket:
    """Without a setting, prefer the last port, so that addresses from `keyvm env` stay good."""
    if port:
        try:
            return socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise KeyvmError(
                "conflict", f"Port {port}: {error.strerror}.", hint="Change KEYVM_PORT."
            ) from None
    with contextlib.suppress(OSError):
        return socket.create_server(("127.0.0.1", (last and urlsplit(last.url).port) or 0))
    return socket.create_server(("127.0.0.1", 0))


def open_listeners(home: Home, settings: DaemonSettings, allows_plain: bool) -> Listeners:
    public, tls, last = None, None, _last_address(home)
    if settings.certificate or settings.certificate_key:
        if not settings.certificate or not settings.listen:
            raise invalid_setting("HTTPS needs both KEYVM_LISTEN and KEYVM_CERTIFICATE.")
        tls = tls_context(
            settings.certificate, settings.certificate_key, "KEYVM_CERTIFICATE and KEYVM_CERTIFICATE_KEY"
        )
    if settings.listen:
        public = bind(settings.listen, "KEYVM_LISTEN")
        require_privacy(public, "KEYVM_LISTEN", is_excused=bool(tls) or allows_plain)
    ports = listen(settings, last.ports_port if last else None, allows_plain)
    return Listeners(_on_loopback(settings.port, last), public, tls, ports)
