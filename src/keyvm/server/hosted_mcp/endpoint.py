"""The server of `keyvm mcp` over Streamable HTTP. It calls /v1 with each caller's own key."""

import asyncio
import contextlib
import contextvars
import functools
from dataclasses import replace
from typing import Any

from mcp.server import ServerRequestContext
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from keyvm.client import AsyncClient, ClientConfig
from keyvm.features.accounts.keys import Caller
from keyvm.features.accounts.service import Accounts
from keyvm.features.accounts.throttle import Rate
from keyvm.mcp.call import Connection
from keyvm.mcp.config import Config
from keyvm.mcp.server import assemble
from keyvm.server.api.audit_trail import address_of
from keyvm.server.api.identity import MCP_PATH
from keyvm.server.api.limits import MAX_JSON_BYTES
from keyvm.server.hosted_mcp.oauth import oauth_routes

_KEPT_CONNECTIONS = 256
_HANDSHAKES = Rate(120, 600)
_OAUTH_STARTS = Rate(100, 600)


class Endpoint:
    def __init__(self, accounts: Accounts, daemon_url: str) -> None:
        self._accounts = accounts
        self._config = Config(
            ClientConfig(daemon_url, accounts.keys.internal_key("a" * 16), is_agent=True), is_hosted=True
        )
        # This client sends nothing itself. The callers' clients share its connections.
        self._client = AsyncClient(self._config.client)
        self._connection = functools.lru_cache(_KEPT_CONNECTIONS)(self._connect)
        self._oauth = functools.lru_cache(8)(functools.partial(oauth_routes, accounts))
        server = assemble(self._config, lambda _: contextlib.nullcontext(), self._connection_of)
        self._sessions = StreamableHTTPSessionManager(server, max_request_body_size=MAX_JSON_BYTES)
        self._ready = asyncio.Event()
        self._running = asyncio.create_task(self._run(), context=contextvars.Context())

    async def _run(self) -> None:
        async with self._client, self._sessions.run():
            self._ready.set()
            await asyncio.Future()

    def _connect(self, key_id: str, name: str) -> Connection:
        settings = replace(
            self._config.client, api_key=self._accounts.keys.internal_key(key_id), agent_label=name[:128]
        )
        return Connection(replace(self._config, client=settings), self._client._as(settings))

    def _connection_of(self, context: ServerRequestContext[Any, Any]) -> Connection:
        assert context.request
        caller: Caller = context.request.state.credential
        return self._connection(caller.key.key_id, caller.name)

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope["state"]
        throttle = self._accounts.throttle
        if scope["path"] != MCP_PATH:
            if scope["path"] in ("/register", "/authorize"):
                throttle.admit("attempts to connect", (("oauth", address_of(scope)), _OAUTH_STARTS))
            return await self._oauth(state["origin"])(scope, receive, send)
        key_id = state["credential"].key.key_id
        headers = Headers(scope=scope)
        if "mcp-session-id" not in headers and headers.get("mcp-protocol-version", "") in (
            "",
            *HANDSHAKE_PROTOCOL_VERSIONS,
        ):
            throttle.admit("new MCP sessions", (("mcp", key_id), _HANDSHAKES))
        # The SDK keeps each session to the one who began it.
        scope["user"] = AuthenticatedUser(AccessToken(token="", client_id=key_id, scopes=[]))
        await self._ready.wait()
        return await self._sessions.handle_request(scope, receive, send)

    async def close(self) -> None:
        self._running.cancel()
        await asyncio.wait([self._running])
