"""E2B's API, as a translation into calls of /v1 that carry each caller's own key."""

import asyncio
import importlib
import re
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Receive, Scope, Send

from keyvm.common.home import Home
from keyvm.common.settings import DaemonSettings
from keyvm.server.api.context import Services

if TYPE_CHECKING:
    from keyvm.server.e2b.app import Application

PATHS = re.compile(
    r"(/v[23]|/unstable)?/(sandboxes|snapshots|templates|default-templates|volumes|secrets|health|files|execute"
    r"|contexts|process\.Process|filesystem\.Filesystem)(/.*)?",
    re.DOTALL,
)


class E2bFront:
    """Takes E2B's paths, and loads their code at the first request, which most daemons never get."""

    def __init__(self, others: ASGIApp, services: Services, settings: DaemonSettings, home: Home) -> None:
        self._others = others
        self._parts = services, settings, home
        self._application: Application | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not PATHS.fullmatch(scope["path"]):
            await self._others(scope, receive, send)
            return
        if not self._application:
            module = await asyncio.to_thread(importlib.import_module, "keyvm.server.e2b.app")
            self._application = self._application or module.Application(*self._parts)
        await self._application(scope, receive, send)

    async def aclose(self) -> None:
        if self._application:
            await self._application.close()
