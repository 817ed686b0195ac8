"""Sockets and certificates from the operator's settings."""

import ipaddress
import socket
import ssl
from pathlib import Path

from keyvm.common.errors import invalid_setting


def bind(address: str, setting: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    try:
        return socket.create_server(
            (host.strip("[]"), int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise invalid_setting(f"{setting}: {error}.") from None


def tls_context(certificate: Path, key: Path | None, settings: str) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise invalid_setting(f"{settings} are not a PEM pair: {error}.") from None
    return context


def require_privacy(listener: socket.socket, setting: str, *, is_excused: bool) -> None:
    if not is_excused and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        listener.close()
        raise invalid_setting(
            f"{setting} is not loopback, and without TLS credentials would cross the network in the clear.",
            "Give it a certificate, or run `keyvm serve --allow-plain-http` if the network is private.",
        )
