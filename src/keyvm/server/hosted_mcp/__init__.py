"""The hosted MCP endpoint, and the OAuth routes that connect a client to it."""

import asyncio
import importlib
from typing import TYPE_CHECKING

from starlette.types import Receive, Scope, Send

from keyvm.features.accounts.service import Accounts

if TYPE_CHECKING:
    from keyvm.server.hosted_mcp.endpoint import Endpoint


class Hosted:
    """Loads the endpoint at the first request, as the MCP SDK takes a second and tens of megabytes."""

    def __init__(self, accounts: Accounts, daemon_url: str) -> None:
        self._accounts = accounts
        self._daemon_url = daemon_url
        self._endpoint: Endpoint | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._endpoint:
            module = await asyncio.to_thread(importlib.import_module, "keyvm.server.hosted_mcp.endpoint")
            self._endpoint = self._endpoint or module.Endpoint(self._accounts, self._daemon_url)
        await self._endpoint.serve(scope, receive, send)

    async def aclose(self) -> None:
        if self._endpoint:
            await self._endpoint.close()
