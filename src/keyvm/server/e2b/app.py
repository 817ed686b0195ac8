"""What every request to E2B's API passes first, and the table of its routes."""

import logging
import re
import uuid
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from keyvm.common.errors import KeyvmError
from keyvm.common.home import Home
from keyvm.common.logs import REQUEST_ID
from keyvm.common.settings import DaemonSettings
from keyvm.server.api.context import Services
from keyvm.server.api.limits import MAX_JSON_BYTES, with_checked_body
from keyvm.server.api.origins import own_origin, require_no_other_site
from keyvm.server.e2b import (
    errors,
    filesystem,
    interpreter,
    processes,
    sandboxes,
    snapshots,
    templates,
    transfers,
)
from keyvm.server.e2b.context import Edge
from keyvm.server.e2b.hosts import VIA_DOMAIN
from keyvm.server.e2b.rpc import Procedures
from keyvm.workspaces import refusals

_PROCEDURES = ("/process.Process/", "/filesystem.Filesystem/")
_IN_A_SANDBOX = ("/health", "/files", "/execute", "/contexts", *_PROCEDURES)
_SIGNED_UPLOAD = re.compile(r"/templates/uploads/[^/]+")
_log = logging.getLogger(__name__)


async def _raise_again(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        raise errors.unsupported(f"The route {request.method} {request.scope['path'][:200]}")
    assert isinstance(error, RequestValidationError)
    raise errors.invalid(error.errors())


def create_routes() -> FastAPI:
    routes = FastAPI(openapi_url=None, redirect_slashes=False)
    for module in (sandboxes, snapshots, templates, transfers, interpreter):
        routes.include_router(module.router)
    for kind in (HTTPException, RequestValidationError):
        routes.add_exception_handler(kind, _raise_again)
    return routes


class Application:
    def __init__(self, services: Services, settings: DaemonSettings, home: Home) -> None:
        self._edge = Edge(services, settings, home)
        self._routes = create_routes()
        self._routes.state.edge = self._edge
        self._procedures = Procedures(processes.service, filesystem.service)

        async def refuse(request: Request, error: Exception) -> Response:
            assert isinstance(error, KeyvmError)
            return errors.response_to(error, request.scope["path"].startswith(_IN_A_SANDBOX))

        self._routes.add_exception_handler(KeyvmError, refuse)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        REQUEST_ID.set(request_id := str(uuid.uuid4()))
        is_answered = False

        async def answer(message: Message) -> None:
            nonlocal is_answered
            if message["type"] == "http.response.start":
                is_answered = True
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                if scope["path"] == "/files":
                    # A signed URL is its own proof, so any page that holds it may use it.
                    message["headers"].append((b"access-control-allow-origin", b"*"))
            await send(message)

        try:
            await self._serve(scope, receive, answer)
        except ClientDisconnect:
            pass
        except Exception as error:
            if not isinstance(error, KeyvmError):
                _log.exception("a request failed")
            # Once the answer has begun, leaving it unfinished makes the server cut the connection.
            if not is_answered:
                response = errors.response_to(
                    refusals.explain(error), scope["path"].startswith(_IN_A_SANDBOX)
                )
                await response(scope, receive, answer)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        edge = self._edge
        path = scope["path"]
        headers = Headers(scope=scope)
        origin = own_origin(scope, headers, edge.services.public_url)
        if VIA_DOMAIN in headers:
            origin = edge.api_origin
        if path != "/files":
            require_no_other_site(headers, origin)
        state: dict[str, Any] = {"origin": origin}
        scope["state"] = state
        if path.startswith(_IN_A_SANDBOX):
            state["inside"] = await edge.enter(scope, headers)
        elif not _SIGNED_UPLOAD.fullmatch(path):
            state["control"] = edge.control(headers.get("x-api-key", ""))
        if path.startswith(_PROCEDURES):
            return await self._procedures.serve(state["inside"], scope, receive, send)
        if path != "/files" and not _SIGNED_UPLOAD.fullmatch(path):
            receive = await with_checked_body(headers, receive, MAX_JSON_BYTES)
        return await self._routes(scope, receive, send)

    async def close(self) -> None:
        await self._edge.close()
