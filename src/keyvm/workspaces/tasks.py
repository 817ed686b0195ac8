"""The owners of work that no request waits for: single tasks, and the background loops."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from keyvm.common import metrics
from keyvm.common.errors import KeyvmError
from keyvm.runtimes.contract import MachineError

T = TypeVar("T")
_FIRST_RESTART_SECONDS = 1
_LONGEST_RESTART_SECONDS = 60
_log = logging.getLogger(__name__)


def log_failure(what: str, error: BaseException) -> None:
    """Log an error that nobody waits for. Only one that keyvm does not expect gets a traceback."""
    if isinstance(error, KeyvmError | MachineError | OSError):
        _log.warning("%s failed: %s", what, error)
    else:
        _log.error("%s failed", what, exc_info=error)


class Tasks:
    """These are not in a task group, where the refusal of one would cancel the work of other workspaces."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T], *, for_request: bool = False) -> asyncio.Task[T]:
        """Start a task. With `for_request`, its lines in the log have the id of the request under way."""
        task = asyncio.create_task(work, context=None if for_request else contextvars.Context())
        self._running.add(task)
        task.add_done_callback(self._on_done)
        return task

    def follow(self, begun: Awaitable[object]) -> None:
        """Log the failure of a write that has begun, and that nobody waits for."""

        async def wait() -> None:
            await begun

        self.spawn(wait())

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._running.remove(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, KeyvmError):
            _log.debug("background work was refused: %s", error.code)
        elif error:
            log_failure("background work", error)

    async def wait(self) -> None:
        while self._running:
            await asyncio.wait(self._running)

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await self.wait()


class Supervisor:
    """A daemon has one supervisor, whose task group owns all of its background loops."""

    def __init__(self) -> None:
        self._group = asyncio.TaskGroup()
        self._owner: asyncio.Task[None] | None = None

    async def open(self) -> None:
        entered = asyncio.Event()

        # The group has a task of its own, since it would wrap the errors of the daemon's main task.
        async def own() -> None:
            async with self._group:
                entered.set()
                await asyncio.Future()

        self._owner = asyncio.create_task(own())
        await entered.wait()

    def start(self, name: str, loop: Callable[[], Awaitable[object]]) -> asyncio.Task[None]:
        """Run a loop until it returns. After any error it is logged, counted and started again."""
        owner = self._owner
        assert owner

        async def keep_running() -> None:
            pause = _FIRST_RESTART_SECONDS
            while not owner.cancelling():
                started = time.monotonic()
                try:
                    await loop()
                    return
                except Exception as error:
                    log_failure(f"the {name} loop", error)
                    metrics.LOOP_FAILURES.labels(name).inc()
                if time.monotonic() - started > _LONGEST_RESTART_SECONDS:
                    pause = _FIRST_RESTART_SECONDS
                await asyncio.sleep(pause)
                pause = min(pause * 2, _LONGEST_RESTART_SECONDS)

        # A machine can wake while the daemon stops. The group then takes no task, and this one ends at once.
        create = asyncio.create_task if owner.cancelling() else self._group.create_task
        return create(keep_running(), context=contextvars.Context())

    async def close(self) -> None:
        if self._owner:
            self._owner.cancel()
            await asyncio.wait([self._owner])
