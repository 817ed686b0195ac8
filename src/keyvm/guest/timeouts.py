"""The timeouts of users' commands and cells. They stand still while the machine does.

gVisor's monotonic clock runs on then, and the host can stop a machine without telling its agent. So a timeout
counts in ticks, and a tick that comes late counts no more than any other.
"""

import asyncio
from collections.abc import Callable

_TICK_SECONDS = 1
_pending: set["Timeout"] = set()


class Timeout:
    def __init__(self, seconds: float, action: Callable[[], object]) -> None:
        self._seconds_left = seconds
        self._action = action
        self._timer: asyncio.TimerHandle | None = None
        _pending.add(self)
        self.start()

    def start(self) -> None:
        if not self._timer:
            seconds = min(self._seconds_left, _TICK_SECONDS)
            self._seconds_left -= seconds
            self._timer = asyncio.get_running_loop().call_later(seconds, self._tick)

    def stop(self) -> None:
        if self._timer:
            self._seconds_left += max(0, self._timer.when() - asyncio.get_running_loop().time())
            self._timer.cancel()
            self._timer = None

    def cancel(self) -> None:
        self.stop()
        _pending.discard(self)

    def _tick(self) -> None:
        self._timer = None
        if self._seconds_left > 0:
            self.start()
        else:
            self.cancel()
            self._action()


def stop_all() -> None:
    for timeout in _pending:
        timeout.stop()


def start_all() -> None:
    for timeout in _pending:
        timeout.start()
