"""Elastic memory: asking the host for more before it runs out, and giving it back afterwards."""

import asyncio
import contextlib
import re
import time
from typing import cast

from keyvm.guest.process_groups import Supervisor, read, total_memory
from keyvm.protocol import methods
from keyvm.protocol.link import LinkDownError, Stream, StreamClosedError
from keyvm.protocol.messages import Fields, Message, RefusalError, Request, receive, send

_WATCH_SECONDS = 0.1
_SHRINK_AFTER_SECONDS = 3
_ASK_AGAIN_SECONDS = 5
_ANSWER_SECONDS = 60
_SHRINK_ATTEMPTS = 3
# Freed memory counts as used for a time: a killed process's, and what the balloon is reporting to the host.
_FREEING_SECONDS = 5
_LEAST_SPARE_MIB = 128
# These programs size their heaps and their number of workers by what they find at their start.
_HEAVY = re.compile(
    r"(?:^|[\s;&|(/])(?:(?:pip3?|uv|poetry|npm|pnpm|yarn|bun|apt|apt-get|bundle)\s[^;&|\n]{0,80}?"
    r"\b(?:install|ci|add|sync|build|test)|(?:go|vite|next|docker)\s+(?:build|test)|pytest|jest|vitest|"
    r"cargo|rustc|make|ninja|gcc|g\+\+|clang|tsc|javac|mvn|gradle|webpack|rollup|esbuild)(?=$|[\s;&|)])"
)


def is_heavy(fields: methods.Command) -> bool:
    hint = fields.get("resource_hint", "auto")
    return hint == "heavy" or (hint == "auto" and bool(_HEAVY.search(" ".join(fields["argv"])[:10_000])))


def available_mib() -> int:
    words = read("/proc/meminfo").split()
    return int(words[words.index(b"MemAvailable:") + 1]) >> 10


class Memory:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._lines: asyncio.Queue[Stream] = asyncio.Queue()
        self._size = self._least = self._most = 0
        self._asking = asyncio.Lock()
        self._watching: asyncio.Task[None] | None = None
        self._needed_at = self._refused_at = self._spare_at = 0.0
        # This is the memory that the kernel had when the limits were last set.
        self._limited_total = total_memory()
        self.heavy_commands = 0

    @property
    def is_elastic(self) -> bool:
        return self._least < self._most

    def configure(self, settings: methods.MemoryBounds) -> None:
        wanted = settings["size"], settings["least"], settings["most"]
        if wanted != (self._size, self._least, self._most):
            self._size, self._least, self._most = wanted
            self._limit()
        self.watch()

    def _limit(self) -> None:
        self._limited_total = total_memory()
        self._supervisor.limit_memory(self._size, may_grow=self._size < self._most and not self._refused_at)

    def _follow_kernel(self) -> None:
        """Set the limits again, since the kernel takes new memory a moment after the host reports it."""
        if self._size and total_memory() != self._limited_total:
            self._limit()

    async def make_room(self, request: Request[methods.MemorySize], _: Stream) -> Message:
        """Refuse a size that the processes would not fit in."""
        needed = self._supervisor.used_mib() + _LEAST_SPARE_MIB // 2
        if needed > request.fields["size"]:
            message = f"The workspace is using about {needed} MiB. Nothing was changed."
            raise RefusalError("conflict", "resize_failed", message, "End some processes, or ask for more.")
        return Message({})

    async def grow_fully(self) -> Fields | None:
        """Grow to the largest size and report the outcome, or return None if that is the size already."""
        if self._size >= self._most:
            return None
        before = self._size
        started = time.monotonic()
        await self._ask_for(self._most)
        outcome = "grown" if self._size >= self._most else "partial" if self._size > before else "failed"
        sizes = {"from_mib": before, "want_mib": self._most, "got_mib": self._size}
        return {"outcome": outcome, **sizes, "deliver_ms": round((time.monotonic() - started) * 1000)}

    async def take_line(self, _: object, stream: Stream) -> Message:
        """Hold a call that the host keeps open, on which the agent can ask for another size once."""
        while not self._lines.empty():
            self._lines.get_nowait()
        self._lines.put_nowait(stream)
        await stream.wait_closed()
        return Message({})

    async def _exchange(self, size: int) -> int:
        while True:
            line = await self._lines.get()
            with contextlib.suppress(LinkDownError, StreamClosedError), contextlib.closing(line):
                await send(line, {"size": size})
                return cast(methods.MemorySize, (await receive(line)).fields)["size"]

    async def _ask_for(self, size: int) -> None:
        async with self._asking:
            grows = size > (before := self._size)
            if not grows:
                # Until the answer comes, a command could otherwise run into the end of a shrinking memory.
                self._supervisor.expect_less_memory(before - size)
            with contextlib.suppress(TimeoutError):
                self._size = await asyncio.wait_for(self._exchange(size), _ANSWER_SECONDS)
            self._needed_at = time.monotonic()
            self._refused_at = self._needed_at if grows and self._size <= before else 0
            self._limit()

    def _comfortable_size(self) -> int:
        """Return a size with enough to spare that the agent will not ask for more at once."""
        used = self._supervisor.used_mib()
        return max(self._least, used + max(_LEAST_SPARE_MIB * 5 // 2, used // 2))

    @property
    def will_shrink(self) -> bool:
        is_watched = self._watching and not self._watching.done() and self._needed_at
        return bool(is_watched and (self._can_shrink() or self._had_spare_lately()))

    def _had_spare_lately(self) -> bool:
        return self._size > self._least and time.monotonic() < self._spare_at + _FREEING_SECONDS

    def _can_shrink(self) -> bool:
        size = self._comfortable_size()
        return not self.heavy_commands and (size == self._least < self._size or size < self._size * 3 // 4)

    def watch(self) -> None:
        self._follow_kernel()
        if self.is_elastic and (not self._watching or self._watching.done()):
            self._watching = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        busy_at = time.monotonic()
        attempts = 0
        while self.is_elastic:
            await asyncio.sleep(_WATCH_SECONDS)
            now = time.monotonic()
            self._follow_kernel()
            is_short = available_mib() < max(_LEAST_SPARE_MIB * 2, self._size // 4)
            if self._refused_at and not is_short:
                # The host may have room by the next time, and commands must then be slowed until it comes.
                self._refused_at = 0
                self._limit()
            if self._size < self._most and is_short:
                if now > self._refused_at + _ASK_AGAIN_SECONDS:
                    await self._ask_for(min(self._most, self._size * 2))
            elif not self._can_shrink():
                self._needed_at = now
                attempts = 0
                if self._supervisor.any_user_process():
                    busy_at = now
                elif now > busy_at + _FREEING_SECONDS and not self._had_spare_lately():
                    return
            elif self._needed_at and now > self._needed_at + _SHRINK_AFTER_SECONDS:
                await self._ask_for(self._comfortable_size())
                self._spare_at = time.monotonic()
                # What the kernel keeps refusing to give up, it is not asked for again until the need changes.
                if (attempts := attempts + 1) >= _SHRINK_ATTEMPTS:
                    self._needed_at = 0
            elif self._needed_at:
                self._spare_at = now
            elif not self._supervisor.any_user_process():
                return
