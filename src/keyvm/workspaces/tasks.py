"""An owner for work that outlives the request that began it."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar

from keyvm.errors import KeyvmError

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Tasks:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T], *, for_request: bool = False) -> asyncio.Task[T]:
        """With `for_request`, its lines in the log have the id of the request under way."""
        task = asyncio.create_task(work, context=None if for_request else contextvars.Context())
        self._running.add(task)
        task.add_done_callback(self._on_done)
        return task

    def follow(self, begun: Awaitable[object]) -> None:
        """For a write that nobody waits for."""

        async def wait() -> None:
            await begun

        self.spawn(wait())

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._running.remove(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, KeyvmError):
            _log.debug("background work was refused: %s", error.code)
        elif error:
            _log.error("background work failed", exc_info=error)

    async def wait(self) -> None:
        while self._running:
            await asyncio.wait(self._running)

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await self.wait()
