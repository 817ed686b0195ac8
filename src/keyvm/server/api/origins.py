"""Keeping other sites' pages out. Browsers hold no credential of ours that they would send by themselves."""

import functools
import ipaddress
import re
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from keyvm.common.errors import KeyvmError


@functools.lru_cache(maxsize=64)
def _cannot_be_rebound(host: str) -> bool:
    parts = re.fullmatch(r"(localhost|[0-9.]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?", host)
    try:
        return bool(parts and (parts[1] == "localhost" or ipaddress.ip_address(parts[1].strip("[]"))))
    except ValueError:
        return False


def own_origin(scope: Scope, headers: Headers, public_url: str | None) -> str:
    """Return the origin that the client used. Refuse unknown names, which may be DNS rebinding."""
    host = headers.get("host", "").lower()
    if public_url and host.removesuffix(":443") == urlsplit(public_url).netloc:
        return public_url
    if not _cannot_be_rebound(host):
        hint = "Use the server's own address. The operator names it in KEYVM_PUBLIC_URL."
        raise KeyvmError(
            "forbidden", "This server does not go by that name.", reason="unknown_host", hint=hint
        )
    return f"{'https' if scope['scheme'] in ('https', 'wss') else 'http'}://{host}"


def require_no_other_site(headers: Headers, origin: str) -> None:
    if headers.get("origin", origin).lower() != origin:
        hint = "Call it from your server, not from a page."
        raise KeyvmError(
            "forbidden", "Another site's page cannot use this server.", reason="cross_origin", hint=hint
        )
