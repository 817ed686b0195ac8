"""Getting each request to the node that it is for. Every node takes any request.

A node that finds a request to be another's answers with that node's id, and the first node sends it there.
"""

import asyncio
import contextlib
import re
import time
import uuid

from cachetools import LRUCache
from fastapi import FastAPI, Request, Response
from starlette.types import Message, Receive, Scope, Send

from keyvm.common.errors import KeyvmError
from keyvm.server.api.errors import error_response
from keyvm.server.api.limits import MAX_JSON_BYTES
from keyvm.server.cluster.database.members import Members
from keyvm.server.cluster.network import relay
from keyvm.server.cluster.network.peers import Frame, Line, Peers, UnreachableError
from keyvm.server.cluster.ownership.registry import NodeRegistry
from keyvm.workspaces.backend import MovedError

_OF_A_WORKSPACE = re.compile(r"/v1/workspaces/([0-9a-f-]{36})(/.*)?")
_ANY_NODES = re.compile(
    r"/|/(console|mcp|metrics|v1/(workspaces|operations|events|health|me|daemon|storage))(/.*)?"
)
_OPERATIONS = ("/resume", "/suspend", "/fork", "/caps", "/snapshot", "/rollback", "/reset", "/upgrade")
_MOVED = b"x-keyvm-moved"
_STARTS = ("http.response.start", "websocket.http.response.start")
# Clients give up on a silent request after 60 s.
_PATIENCE_SECONDS = 30
_AGAIN_SECONDS = 0.2
_QUICK_TRIES = 3
_REMEMBERED_OWNERS = 100_000


class _Visit:
    """One request, which can be made again for as long as its body is small."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._heard: list[Message] = []
        self._size = self._replayed = 0
        self.is_answered = False
        # After a redirect, this is the id of the node to ask, or empty if that is unknown.
        self.moved_to: str | None = None

    @property
    def can_repeat(self) -> bool:
        return not self.is_answered and self._size <= 2 * MAX_JSON_BYTES

    def rewind(self) -> None:
        self._replayed = 0
        self.moved_to = None

    async def receive(self) -> Message:
        if self._replayed < len(self._heard):
            self._replayed += 1
            return self._heard[self._replayed - 1]
        message = await self._receive()
        self._size += len(message.get("body", b""))
        if self.can_repeat:
            self._heard.append(message)
        else:
            self._heard.clear()
        self._replayed = len(self._heard)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] in _STARTS and message["status"] == 503 and self.can_repeat:
            moved = dict(message["headers"]).get(_MOVED)
            self.moved_to = None if moved is None else moved.decode()
        if self.moved_to is None:
            self.is_answered = True
            await self._send(message)


async def _say_moved(request: Request, error: Exception) -> Response:
    assert isinstance(error, MovedError)
    # The node that does the work audits it.
    request.state.trail.organization_id = None
    response = error_response(error, request.state.request_id)
    response.headers[_MOVED.decode()] = error.node_id or ""
    return response


async def _send_elsewhere(scope: Scope, receive: Receive, send: Send) -> None:
    """Send the request back. The asking node has a lease, and may be about to replace this one."""
    response = error_response(MovedError(), "")
    response.headers[_MOVED.decode()] = ""
    await response(scope, receive, send)


class Router:
    def __init__(self, app: FastAPI, members: Members, peers: Peers, registry: NodeRegistry) -> None:
        self._app = app
        self._members = members
        self._peers = peers
        self._registry = registry
        self._owners = LRUCache[str, str](_REMEMBERED_OWNERS)
        app.add_exception_handler(MovedError, _say_moved)
        peers.route(relay.KIND, self._answer_peer)

    async def _answer_peer(self, first: Frame, line: Line) -> None:
        await relay.answer(self._serve if self._members.has_lease else _send_elsewhere, first, line)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve the request here. Send nothing after the lease ends, as the owner may have changed."""
        has_begun = False

        async def send_with_lease(message: Message) -> None:
            nonlocal has_begun
            if self._members.has_lease:
                has_begun = True
                await send(message)

        if self._members.has_lease:
            await self._app(dict(scope), receive, send_with_lease)
        if not has_begun and not self._members.has_lease:
            await _refuse(self._members.isolation(), scope, receive, send)

    async def _likeliest(self, scope: Scope, workspace_id: str | None) -> str:
        me = self._members.me.id
        if not workspace_id:
            return me if _ANY_NODES.fullmatch(scope["path"]) else self._members.keeper
        if self._registry.holds(workspace_id):
            return me
        # A WebSocket says what is wrong only once it is accepted, which is too late to send it elsewhere.
        if scope["type"] == "websocket":
            return await self._registry.node_for(workspace_id)
        return known if (known := self._owners.get(workspace_id, "")) in self._members.nodes else me

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = _Visit(receive, send)
        try:
            await self._route(scope, visit)
        except KeyvmError as error:
            if not visit.is_answered:
                await _refuse(error, scope, receive, send)

    async def _route(self, scope: Scope, visit: _Visit) -> None:
        named = _OF_A_WORKSPACE.fullmatch(scope["path"])
        workspace_id = named and named[1]
        give_up_at = time.monotonic() + _PATIENCE_SECONDS
        is_operation = scope["path"] == "/v1/workspaces/open" or (named and named[2] in _OPERATIONS)
        if is_operation:
            _make_repeatable(scope)
        is_repeatable = is_operation or scope.get("method") == "GET"
        told = None
        tries = 0
        obstacle: KeyvmError
        while True:
            node_id = told or await self._likeliest(scope, workspace_id)
            try:
                if node_id == self._members.me.id:
                    await self._serve(scope, visit.receive, visit.send)
                else:
                    await relay.relay(self._peers, node_id, scope, visit.receive, visit.send)
                if visit.moved_to is None:
                    return
                told = visit.moved_to
                obstacle = MovedError()
            except UnreachableError as error:
                if error.was_sent and not (is_repeatable and visit.can_repeat):
                    raise
                told = None
                obstacle = error
            if workspace_id:
                self._owners[workspace_id] = told or ""
            if time.monotonic() > give_up_at or not visit.can_repeat:
                raise obstacle
            if (tries := tries + 1) > _QUICK_TRIES:
                await asyncio.sleep(_AGAIN_SECONDS)
            visit.rewind()


def _make_repeatable(scope: Scope) -> None:
    """Add an Idempotency-Key, since a workspace may move while a request waits for its operation."""
    if b"idempotency-key" not in dict(scope["headers"]):
        scope["headers"] = [*scope["headers"], (b"idempotency-key", uuid.uuid4().hex.encode())]


async def _refuse(error: KeyvmError, scope: Scope, receive: Receive, send: Send) -> None:
    response = error_response(error, request_id := str(uuid.uuid4()))
    response.headers["x-request-id"] = request_id
    with contextlib.suppress(OSError):
        await response(scope, receive, send)
