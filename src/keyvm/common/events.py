"""An event bus, with which one part of the daemon tells others what has happened without knowing them."""

import collections
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

E = TypeVar("E")


class Events:
    def __init__(self) -> None:
        self._listeners = collections.defaultdict[type, list[Callable[[Any], object]]](list)

    def subscribe(self, kind: type[E], listener: Callable[[E], object]) -> None:
        self._listeners[kind].append(listener)

    def emit(self, event: object) -> None:
        """Call the event's listeners at once, in the order in which they subscribed."""
        for listener in self._listeners[type(event)]:
            listener(event)

    async def emit_and_wait(self, event: object) -> None:
        """Call the listeners one after another, and wait for each. Their errors reach the caller."""
        for listener in self._listeners[type(event)]:
            if inspect.isawaitable(work := listener(event)):
                await work
