"""Passing the host's changes to mounted folders on to the programs that watch them."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Sequence

from keyvm.guest.file_events import FileEvents, watch_queues
from keyvm.guest.own_changes import OwnChanges
from keyvm.guest.process_groups import Supervisor
from keyvm.guest.watches import Watches
from keyvm.protocol import methods
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Message, Request

_LOOK_SECONDS = 0.3
# Looking for watchers may take this share of the agent's time.
_LOOKING_SHARE = 0.02


class HostChanges:
    def __init__(
        self, events: FileEvents, supervisor: Supervisor, may_start: asyncio.Event, watches: Watches
    ) -> None:
        """`may_start` is set while the user's processes run."""
        self._watches = watches
        self._events = events
        self._supervisor = supervisor
        self._may_start = may_start
        self._own = OwnChanges()
        self._replaying = asyncio.Lock()
        # No watcher has missed a change from before this time.
        self._known_ns: int | None = None
        self._next_look = 0.0
        self._is_watched = False

    def _look(self) -> bool:
        if (started := time.monotonic()) >= self._next_look:
            now_ns = time.time_ns()
            self._is_watched = bool(self._watches) or (
                self._supervisor.any_user_process() and any(watch_queues())
            )
            self._next_look = started + max(_LOOK_SECONDS, (time.monotonic() - started) / _LOOKING_SHARE)
            if not self._is_watched:
                self._known_ns = now_ns
                self._own.stop()
        return self._is_watched

    async def await_watcher(self, _: object, __: Stream) -> Message:
        await self._may_start.wait()
        if not self._is_watched:
            # The clock has jumped if the machine was saved, and nothing can have begun to watch meanwhile.
            self._known_ns = max(self._known_ns or 0, time.time_ns() - 10**9)
        while not self._look():
            await asyncio.sleep(_LOOK_SECONDS)
            await self._may_start.wait()
        return Message({"since_ns": self._known_ns})

    async def replay(self, request: Request[methods.HostChanges], _: Stream) -> Message:
        while True:
            await self._may_start.wait()
            async with self._replaying:
                if self._may_start.is_set():
                    if self._look():
                        await self._replay(request.fields["changes"])
                        self._known_ns = max(self._known_ns or 0, request.fields["known_ns"])
                    return Message({"is_watched": self._is_watched})

    async def _replay(self, changes: Sequence[methods.HostChange]) -> None:
        self._own.catch_up()
        for change in changes:
            self._events.look_up(change["path"])
        # A path can be deleted and created in one batch.
        news = {path for path in {change["path"] for change in changes} if self._own.is_news(path)}
        wanted = [change for change in changes if change["path"] in news]
        async with self._frozen() if self._events.needs_freeze(wanted) else contextlib.nullcontext():
            self._own.catch_up()
            self._events.raise_for(wanted)
            self._own.skip_events()
        for folder in {os.path.dirname(change["path"]) for change in wanted}:
            self._own.watch(folder)

    @contextlib.asynccontextmanager
    async def _frozen(self) -> AsyncIterator[None]:
        self._may_start.clear()
        try:
            await self._supervisor.freeze()
            yield
        finally:
            self._supervisor.thaw()
            self._may_start.set()

    @contextlib.asynccontextmanager
    async def stopped(self) -> AsyncIterator[None]:
        """Wait for a replay under way, since a restored machine's guard knows of no announcement."""
        async with self._replaying:
            self._own.stop()
            yield
