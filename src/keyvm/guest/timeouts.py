"""The timeouts of users' commands and cells. They stand still while the host holds the machine for memory."""

import asyncio
from collections.abc import Callable

_pending: set["Timeout"] = set()


class Timeout:
    def __init__(self, seconds: float, action: Callable[[], object]) -> None:
        self._seconds_left = seconds
        self._action = action
        self._timer: asyncio.TimerHandle | None = None
        _pending.add(self)
        self.start()

    def start(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(self._seconds_left, self._end)

    def stop(self) -> None:
        if self._timer:
            self._seconds_left = self._timer.when() - asyncio.get_running_loop().time()
            self._timer.cancel()
            self._timer = None

    def cancel(self) -> None:
        self.stop()
        _pending.discard(self)

    def _end(self) -> None:
        self.cancel()
        self._action()


def stop_all() -> None:
    for timeout in _pending:
        timeout.stop()


def start_all() -> None:
    for timeout in _pending:
        timeout.start()
