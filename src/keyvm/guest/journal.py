"""What has happened in the guest, kept until the host has fetched it for the project's events."""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable

from keyvm.protocol import methods
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Fields, Message, Request

_KEPT = 2000
_AT_ONCE = 200
# The answer to a command must not have to share the processor with its entry.
_GATHER_SECONDS = 0.2


class Journal:
    def __init__(self, listening: Callable[[], set[int]]) -> None:
        self._listening = listening
        self._entries: deque[Fields] = deque(maxlen=_KEPT)
        self._numbers = itertools.count(1)
        self._has_entries = asyncio.Event()
        self._is_urgent = asyncio.Event()
        self._ports: set[int] = set()
        self._owner = ""

    def add(self, kind: str, /, **data: object) -> None:
        self._entries.append({"number": next(self._numbers), "at": time.time(), "type": kind, "data": data})
        self._has_entries.set()

    def look_at_ports(self) -> None:
        ports = self._listening()
        for kind, changed in (("port.opened", ports - self._ports), ("port.closed", self._ports - ports)):
            for port in sorted(changed):
                self.add(kind, port=port)
        self._ports = ports

    def on_wake(self, machine_id: str) -> None:
        """Drop what a copy has inherited, which has happened to its source."""
        self._is_urgent.clear()
        if machine_id != self._owner:
            self._entries.clear()
        self._owner = machine_id

    def on_pause(self) -> None:
        self._is_urgent.set()

    async def fetch(self, request: Request[methods.JournalPlace], _: Stream) -> Message:
        """Forget the entries that the host has, and wait for others."""
        while self._entries and self._entries[0]["number"] <= request.fields["after"]:
            self._entries.popleft()
        while not self._entries:
            self._has_entries.clear()
            await self._has_entries.wait()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_urgent.wait(), _GATHER_SECONDS)
        return Message({"entries": list(itertools.islice(self._entries, _AT_ONCE))})
