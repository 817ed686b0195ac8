"""The times at which a workspace's machine is stopped for lack of memory while it pauses or wakes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator


class Stalls:
    def __init__(self) -> None:
        self._is_over = asyncio.Event()
        self._is_over.set()
        self._timeouts: dict[asyncio.Timeout, float] = {}

    def __bool__(self) -> bool:
        return not self._is_over.is_set()

    def begin(self) -> None:
        self._is_over.clear()
        for timeout in self._running_timeouts():
            timeout.reschedule(None)

    def end(self) -> None:
        if self:
            self._is_over.set()
            for timeout in self._running_timeouts():
                timeout.reschedule(asyncio.get_running_loop().time() + self._timeouts[timeout])

    def _running_timeouts(self) -> Iterator[asyncio.Timeout]:
        return (timeout for timeout in self._timeouts if not timeout.expired())

    async def wait_for_end(self) -> None:
        await self._is_over.wait()

    @contextlib.asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """Give the guest this long from its last stall, so that a stopped one is not taken for a dead one."""
        async with asyncio.timeout(None if self else seconds) as timeout:
            self._timeouts[timeout] = seconds
            try:
                yield
            finally:
                del self._timeouts[timeout]
