"""Who may reach a port, and what is taken out of a request and its answer on the way. It does no I/O."""

import hmac
import re
import time
from dataclasses import dataclass, field
from urllib.parse import parse_qs, quote

import h11

from keyvm.common.errors import KeyvmError
from keyvm.features.accounts.credentials import digest
from keyvm.features.ports import passes
from keyvm.features.ports.exposures import CALLBACK_PATH, LINK_PATH, RESERVED_PATH, Exposure

Headers = list[tuple[bytes, bytes]]
_TOKEN_HEADER = b"x-shardflux-token"
SANDBOX_TOKEN_HEADER = b"e2b-traffic-access-token"
_OUR_BEARER = re.compile(rb"(?i:bearer) +((?:sf[kpu]|kvt)_\S*)")
_OUR_COOKIE = re.compile(rb"\s*=?\s*(__host-)?keyvm-(port|frame)\b", re.IGNORECASE)
_COOKIE_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)
_OF_ONE_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"te", b"upgrade"}
_NO_REFERRER = (b"Referrer-Policy", b"no-referrer")
_POLICY = b"Content-Security-Policy"


@dataclass(frozen=True)
class Redirect:
    headers: Headers


@dataclass(frozen=True)
class Admitted:
    target: bytes
    # The visit is cut when this issuer's credentials end.
    issuer: str | None
    # These are added to the guest's response.
    headers: Headers = field(default_factory=list)


def header(request: h11.Request, name: bytes) -> str:
    return b"; ".join(value for key, value in request.headers if key == name).decode("latin-1")


def private() -> KeyvmError:
    return KeyvmError(
        "unauthenticated",
        "This port is private, and the link or token is missing, wrong, expired or closed.",
        hint="Ask for a new link to it.",
    )


def _cookie_name(exposure: Exposure, in_frame: bool) -> str:
    """Return the cookie's name. With `__Host-`, a page under the same domain cannot plant one."""
    if in_frame:
        return "__Host-keyvm-frame"
    return "__Host-keyvm-port" if exposure.url.startswith("https:") else "keyvm-port"


def _start_session(exposure: Exposure, query: str) -> Redirect:
    link = exposure.verify(parse_qs(query).get("token", [""])[0], "link")
    if not link:
        raise private()
    session = passes.Pass(kind="session", expires=link.expires, origins=link.origins, issuer=link.issuer)
    name = _cookie_name(exposure, bool(link.origins))
    cookie = f"{name}={session.sign(exposure.record.secret)}; Path=/; HttpOnly"
    cookie += f"; Max-Age={link.expires - int(time.time())}"
    cookie += "; Secure" if name.startswith("__Host-") else ""
    cookie += "; SameSite=None; Partitioned" if link.origins else "; SameSite=Lax"
    location = quote(link.path, safe="/?#&=%+,;:@!$'()*[]")
    return Redirect([(b"Location", location.encode()), (b"Set-Cookie", cookie.encode()), _NO_REFERRER])


def _sessions(exposure: Exposure, request: h11.Request) -> list[passes.Pass]:
    cookies = (cookie.strip().partition("=") for cookie in header(request, b"cookie").split(";"))
    names = (_cookie_name(exposure, False), _cookie_name(exposure, True))
    found = (exposure.verify(value, "session") for name, _, value in cookies if name in names)
    return [session for session in found if session]


def _is_first_party(exposure: Exposure, request: h11.Request, may_be_framed: bool) -> bool:
    """Tell whether the user or the port's own page made the request.

    To a browser, ports under one domain are one site, so it also sends the cookie for other ports' pages.
    """
    if not (site := header(request, b"sec-fetch-site")):
        return header(request, b"origin") in ("", exposure.url)
    places = ("document", "iframe") if may_be_framed else ("document",)
    return site in ("same-origin", "none") or (
        request.method == b"GET" and header(request, b"sec-fetch-dest") in places
    )


def _admit_browser(exposure: Exposure, request: h11.Request) -> Admitted:
    if not (sessions := _sessions(exposure, request)):
        raise private()
    origins = [origin for session in sessions for origin in session.origins]
    if not _is_first_party(exposure, request, bool(origins)):
        raise KeyvmError("forbidden", "Another site's page cannot use this port.", hint="Use a port token.")
    if header(request, b"service-worker"):
        # A service worker could read the token of the next link that this browser opens.
        raise KeyvmError("forbidden", "A port cannot have a service worker.", hint="Use `keyvm ws forward`.")
    return Admitted(
        request.target,
        sessions[0].issuer,
        [(_POLICY, " ".join(["frame-ancestors 'self'", *origins]).encode())],
    )


def admit(exposure: Exposure, request: h11.Request) -> Admitted | Redirect:
    """Admit the request, or redirect it if it opens a link. Raise KeyvmError to refuse it."""
    target = request.target.decode("latin-1")
    path, _, query = target.partition("?")
    if path == LINK_PATH:
        return _start_session(exposure, query)
    if called := re.fullmatch(rf"{CALLBACK_PATH}([^/?]+)/?(.*)", target):
        issuer = exposure.record.callback_issuer
        is_right = hmac.compare_digest(digest(called[1]), exposure.record.callback_sha256 or "")
        if not (is_right and exposure.honours(issuer)):
            raise private()
        # In a browser, the answer could otherwise read the secret from its own address.
        return Admitted(
            f"/{called[2]}".encode("latin-1"),
            issuer,
            [(_POLICY, b"sandbox; default-src 'none'"), _NO_REFERRER],
        )
    if path.startswith(RESERVED_PATH) or not path.startswith("/"):
        raise private()
    bearer = _OUR_BEARER.fullmatch(header(request, b"authorization").encode("latin-1"))
    tokens = (header(request, _TOKEN_HEADER), bearer[1].decode("latin-1") if bearer else "")
    for token in tokens:
        if token and (found := exposure.verify(token, "token")):
            return Admitted(request.target, found.issuer)
    return _admit_browser(exposure, request)


def for_guest(exposure: Exposure, request: h11.Request, admitted: Admitted, address: str) -> h11.Request:
    headers: Headers = []
    is_chunked = bool(header(request, b"transfer-encoding"))
    for name, value in request.headers.raw_items():
        key = name.lower()
        if key == b"cookie":
            value = b";".join(part for part in value.split(b";") if not _OUR_COOKIE.match(part)).strip()
        is_ours = key in (_TOKEN_HEADER, SANDBOX_TOKEN_HEADER) or (
            key == b"authorization" and _OUR_BEARER.match(value)
        )
        is_replaced = key in _OF_ONE_HOP or key.startswith(b"x-forwarded-") or key == b"forwarded"
        is_void = (key == b"cookie" and not value) or (key == b"content-length" and is_chunked)
        if not (is_ours or is_replaced or is_void):
            headers.append((name, value))
    scheme, _, host = exposure.url.partition("://")
    added = {
        "X-Forwarded-Proto": scheme,
        "X-Forwarded-Host": host,
        "X-Forwarded-For": address,
        "Connection": "close",
    }
    if upgrade := header(request, b"upgrade"):
        added |= {"Connection": "Upgrade", "Upgrade": upgrade}
    headers += [(name.encode(), value.encode("latin-1")) for name, value in added.items()]
    return h11.Request(method=request.method, target=admitted.target, headers=headers)


def for_visitor(answer: h11.Response | h11.InformationalResponse, admitted: Admitted) -> Headers:
    """Filter the response's headers. A guest sets cookies only for its origin, and never ours."""
    dropped = {b"transfer-encoding", b"clear-site-data"} | (
        set() if answer.status_code == 101 else _OF_ONE_HOP
    )
    if b"transfer-encoding" in dict(answer.headers):
        dropped.add(b"content-length")
    headers: Headers = []
    for name, value in answer.headers.raw_items():
        is_cookie = name.lower() == b"set-cookie"
        if name.lower() not in dropped and not (is_cookie and _OUR_COOKIE.match(value)):
            headers.append((name, _COOKIE_DOMAIN.sub(b"", value).strip() if is_cookie else value))
    return headers + admitted.headers
