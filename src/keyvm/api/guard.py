"""What every request passes first: an id, a credential and a size limit, before its body is read."""

import logging
import time
import uuid

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketDisconnect

from keyvm import metrics
from keyvm.accounts import tokens
from keyvm.accounts.keys import Caller, unauthenticated
from keyvm.api.context import Services
from keyvm.api.errors import error_response
from keyvm.errors import KeyvmError
from keyvm.logs import REQUEST_ID
from keyvm.workspaces import refusals
from keyvm.workspaces.workspace import Workspace

PUBLIC_PATHS = ("/v1/health", "/v1/client-versions", "/v1/template-recipe.schema.json")
_ANSWERS = ("http.response.start", "websocket.accept", "websocket.http.response.start")
MAX_JSON_BYTES = 8 << 20
_log = logging.getLogger(__name__)


class Guard:
    def __init__(self, app: ASGIApp, services: Services) -> None:
        self._app = app
        self._services = services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id, started = str(uuid.uuid4()), time.perf_counter()
        REQUEST_ID.set(request_id)
        state: dict[str, object] = {"request_id": request_id}
        scope["state"] = state
        answered = False

        async def send_with_id(message: Message) -> None:
            nonlocal answered
            if message["type"] in _ANSWERS:
                answered = True
                _note_answer(scope, message.get("status", 101), time.perf_counter() - started)
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
                if isinstance(tree := state.get("tree_of"), Workspace):
                    message["headers"].append((b"x-tree-revision", b"%d" % tree.record.tree_revision))
            await send(message)

        try:
            is_signed = scope["path"].startswith(tokens.SIGNED_PATH)
            if scope["path"] not in PUBLIC_PATHS and not is_signed:
                state["credential"] = await self._authenticate(Headers(scope=scope))
            is_upload = scope.get("method") == "PUT" and (is_signed or scope["path"].endswith("/files"))
            await self._app(scope, receive if is_upload else _limited(receive), send_with_id)
        except (ClientDisconnect, WebSocketDisconnect):
            pass
        except Exception as error:
            if not isinstance(error, KeyvmError) and not answered:
                _log.exception("a request failed")
            # Once the answer has begun, leaving it unfinished makes the server cut the connection.
            if not answered:
                await error_response(refusals.explain(error), request_id)(scope, receive, send_with_id)

    async def _authenticate(self, headers: Headers) -> Caller | tokens.Grant:
        scheme, _, credential = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise unauthenticated()
        if credential.startswith(tokens.PREFIX):
            return self._services.tokens.verify(credential)
        return await self._services.keys.authenticate(credential)


def _note_answer(scope: Scope, status: int, seconds: float) -> None:
    """By the name of its route, since a path or a query may hold a credential."""
    route = scope["route"].name if "route" in scope else "none"
    metrics.REQUESTS.labels(route, status).observe(seconds)
    if _log.isEnabledFor(level := logging.INFO if status >= 400 else logging.DEBUG):
        fields = {"route": route, "status": status, "ms": round(seconds * 1000)}
        _log.log(level, "request", extra={"fields": fields})


def _limited(receive: Receive) -> Receive:
    size = 0

    async def limited() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > MAX_JSON_BYTES:
            raise HTTPException(413, f"A request may have {MAX_JSON_BYTES >> 20} MiB.")
        return message

    return limited
