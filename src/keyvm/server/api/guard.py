"""What every request passes first: an id, its origin, a credential and a size limit."""

import asyncio
import contextlib
import logging
import re
import time
import uuid
from urllib.parse import quote, unquote_to_bytes

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketDisconnect

from keyvm.common import metrics
from keyvm.common.errors import KeyvmError
from keyvm.common.logs import REQUEST_ID
from keyvm.features.accounts.audit import Trail
from keyvm.features.accounts.tokens import SIGNED_PATH
from keyvm.models.base import NOTICE_HEADER
from keyvm.models.files import spell_bytes
from keyvm.server.api.audit_trail import note_change
from keyvm.server.api.context import Services
from keyvm.server.api.errors import error_response
from keyvm.server.api.file_links import FILE_LINKS
from keyvm.server.api.identity import MCP_PATH, MCP_SCOPE, SUBPROTOCOL, identify
from keyvm.server.api.limits import MAX_JSON_BYTES, with_checked_body
from keyvm.server.api.origins import own_origin, require_no_other_site
from keyvm.workspaces import refusals
from keyvm.workspaces.controller import WorkspaceController

# Clients in a browser find and use these from any origin. They carry their own proofs.
OAUTH_PATHS = (
    *("/.well-known/oauth-authorization-server", f"/.well-known/oauth-protected-resource{MCP_PATH}"),
    *("/authorize", "/token", "/register", "/revoke"),
)
_ANSWERS = ("http.response.start", "websocket.accept", "websocket.http.response.start")
_MAX_STRANGERS_BYTES = 16 << 10
# These routes take a body of any size, and pass it on as it arrives.
_UPLOADS = re.compile(f"/v1/workspaces/[^/]+/files(/archive)?|{SIGNED_PATH}(uploads|files)/.+")
_NOT_ASCII = re.compile(rb"(?:%[89a-fA-F][0-9a-fA-F]|[\x80-\xff])+")
_log = logging.getLogger(__name__)


class Guard:
    def __init__(self, app: ASGIApp, services: Services, public_paths: set[str]) -> None:
        self._app = app
        self._services = services
        self._public_paths = public_paths | {"/", "/console", *OAUTH_PATHS}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(self._services, scope, send)
        try:
            with exchange.watch:
                async with exchange.life:
                    await self._app(scope, await self._admit(exchange, scope, receive), exchange.send)
        except (ClientDisconnect, WebSocketDisconnect):
            pass
        except Exception as error:
            # Once the answer has begun, leaving it unfinished makes the server cut the connection.
            if not exchange.is_answered:
                if not isinstance(error, KeyvmError):
                    _log.exception("a request failed")
                await error_response(refusals.explain(error), exchange.request_id)(
                    scope, receive, exchange.send
                )

    async def _admit(self, exchange: "_Exchange", scope: Scope, receive: Receive) -> Receive:
        path = scope["path"]
        state = scope["state"]
        headers = exchange.headers
        scope["query_string"] = _NOT_ASCII.sub(_as_utf8, scope["query_string"])
        state["origin"] = own_origin(scope, headers, self._services.public_url)
        if path not in OAUTH_PATHS and not path.startswith(FILE_LINKS):
            require_no_other_site(headers, state["origin"])
        is_public = path in self._public_paths or path.startswith((SIGNED_PATH, "/console/"))
        if not is_public:
            _, state["credential"], state["session"] = identify(self._services, scope, headers)
        if scope["type"] != "http" or (scope["method"] == "PUT" and _UPLOADS.fullmatch(path)):
            return receive
        return await with_checked_body(
            headers, receive, _MAX_STRANGERS_BYTES if is_public else MAX_JSON_BYTES
        )


class _Exchange:
    def __init__(self, services: Services, scope: Scope, send: Send) -> None:
        self._services = services
        self._scope = scope
        self._send = send
        self._started = time.perf_counter()
        self._trail = Trail()
        self.headers = Headers(scope=scope)
        self.request_id = str(uuid.uuid4())
        self.is_answered = False
        self.life = asyncio.timeout(None)
        self.watch = contextlib.ExitStack()
        REQUEST_ID.set(self.request_id)
        scope["state"] = {"request_id": self.request_id, "trail": self._trail}

    async def send(self, message: Message) -> None:
        if message["type"] in _ANSWERS:
            await self._begin_answer(message)
        await self._send(message)

    async def _begin_answer(self, message: Message) -> None:
        scope = self._scope
        state = self._scope["state"]
        status = message.get("status", 101)
        headers = message["headers"] = [
            *message.get("headers", ()),
            (b"x-request-id", self.request_id.encode()),
        ]
        if status in (101, 200, 201) and "credential" in state and b"content-length" not in dict(headers):
            self._end_with_credential()
        self.is_answered = True
        _note_answer(scope, status, time.perf_counter() - self._started)
        if isinstance(workspace := state.get("workspace"), WorkspaceController):
            if workspace.is_file_first:
                headers.append((b"x-tree-revision", b"%d" % workspace.record.tree_revision))
            if (
                200 <= status < 300
                and NOTICE_HEADER in self.headers
                and (notice := workspace.notices.take_loss())
            ):
                headers.append((NOTICE_HEADER.encode(), quote(notice).encode()))
        if scope["path"].startswith(FILE_LINKS):
            # The link is its own proof, so any page that holds it may use it.
            headers.append((b"access-control-allow-origin", b"*"))
        if status == 101 and SUBPROTOCOL in scope["subprotocols"]:
            message["subprotocol"] = SUBPROTOCOL
        if status == 401:
            of_mcp = f' resource_metadata="{state["origin"]}{OAUTH_PATHS[1]}", scope="{MCP_SCOPE}"'
            metadata = of_mcp if scope["path"] == MCP_PATH else ""
            if b"www-authenticate" not in dict(headers):
                headers.append((b"www-authenticate", f"Bearer{metadata}".encode()))
        await note_change(self._services.accounts.audit, self._trail, scope, status)

    def _end_with_credential(self) -> None:
        """Have the stream cut when its key is revoked, or its person loses the project."""

        def cut() -> None:
            if not self.life.expired():
                self.life.reschedule(0)

        try:
            holder = identify(self._services, self._scope, self.headers).id
        except KeyvmError:
            cut()
        else:
            self.watch.enter_context(self._services.accounts.streams.holding(holder, cut))


def _note_answer(scope: Scope, status: int, seconds: float) -> None:
    """Count and log the response by its route's name, since a URL may hold a credential."""
    route = scope["route"].name if "route" in scope else "none"
    metrics.REQUESTS.labels(route, status).observe(seconds)
    if _log.isEnabledFor(level := logging.INFO if status >= 400 else logging.DEBUG):
        fields = {"route": route, "status": status, "ms": round(seconds * 1000)}
        _log.log(level, "request", extra={"fields": fields})


def _as_utf8(found: re.Match[bytes]) -> bytes:
    """Spell out bytes that are not UTF-8. Starlette would make them U+FFFD, and so change a name."""
    return quote(spell_bytes(unquote_to_bytes(found[0]).decode(errors="surrogateescape"))).encode()
