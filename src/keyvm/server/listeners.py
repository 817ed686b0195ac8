"""Where the daemon is reached: by its own user's clients, on loopback, and on the operator's address."""

import contextlib
import socket
import ssl
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import ValidationError

from keyvm.common.daemon_socket import socket_address, socket_path
from keyvm.common.errors import KeyvmError, invalid_setting
from keyvm.common.home import Home
from keyvm.common.settings import DaemonSettings
from keyvm.features.ports.listeners import PortListeners, listen
from keyvm.models.accounts import DaemonAddress
from keyvm.resources.egress.authority import Authority
from keyvm.runtimes.host.listeners import bind, require_privacy, tls_context

# Python has no Unix sockets on Windows.
HAS_UNIX_SOCKETS = hasattr(socket, "AF_UNIX")
_MOST_FORMER_PORTS = 100


@dataclass(frozen=True)
class Listeners:
    local: socket.socket
    public: socket.socket | None
    tls: ssl.SSLContext | None
    ports: PortListeners
    former_ports: list[int]


@dataclass(frozen=True)
class Channel:
    """The listener for keyvm's own clients, for which no other user's program can pass itself off."""

    listener: socket.socket
    tls: ssl.SSLContext | None = None
    certificate: str | None = None


@contextlib.contextmanager
def open_channel(home: Home) -> Iterator[Channel]:
    """Listen on the home's socket or else, with a certificate that clients read from the home, on loopback.

    The daemon's lock must be held.
    """
    if not HAS_UNIX_SOCKETS:
        with tempfile.TemporaryDirectory(dir=home.root) as folder:
            authority = Authority(Path(folder, "authority.pem"))
            tls = authority.context_for("localhost")
        yield Channel(socket.create_server(("127.0.0.1", 0)), tls, authority.certificate.decode())
        return
    path = socket_path(home)
    path.unlink(missing_ok=True)
    try:
        with socket_address(home) as address:
            yield Channel(_bind_socket(address, home))
    finally:
        path.unlink(missing_ok=True)


def _bind_socket(address: str, home: Home) -> socket.socket:
    if sys.platform == "win32":
        raise NotImplementedError
    try:
        return socket.create_server(address, family=socket.AF_UNIX)
    except OSError as error:
        message = f"No socket can be made in {home.root}: {error.strerror}."
        raise invalid_setting(message, "Put KEYVM_HOME on a local file system.") from None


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
    public = None
    tls = None
    last = _last_address(home)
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
    local = _on_loopback(settings.port, last)
    earlier = [*last.former_ports, urlsplit(last.url).port] if last else []
    former = [port for port in earlier if port and port != local.getsockname()[1]]
    return Listeners(local, public, tls, ports, former[-_MOST_FORMER_PORTS:])
