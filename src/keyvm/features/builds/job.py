"""One build in the daemon's memory: its record, its log, and those who wait for either to change."""

import asyncio
import contextlib
import hashlib
import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from keyvm.common.events import Events
from keyvm.models.templates import Build
from keyvm.store.database import Store
from keyvm.store.records import BuildRecord, Record

MAX_LOG_BYTES = 16 << 20
_QUIET_SECONDS = 4


@dataclass(frozen=True)
class BuildChanged:
    """The build has begun to wait, or has entered another state."""

    job: "Job"


def shown_state(record: BuildRecord) -> str:
    """Return the state for callers. A record says `published` of every build that has made a version."""
    return "succeeded" if record.state == "published" and not record.request["auto_publish"] else record.state


class Job:
    def __init__(self, record: BuildRecord, logs: Path, events: Events) -> None:
        self._events = events
        self.record = record
        self.log_file = logs / f"{record.id}.v1.log"
        self.task: asyncio.Task[None] | None = None
        # This is set once the outcome is decided, after which a cancellation comes too late.
        self.is_ending = False
        self._writing = asyncio.Lock()
        self._changed = asyncio.Event()
        self._written_at = time.monotonic()
        self._is_mid_line = False

    def announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def observe(self, **progress: Any) -> None:
        """Show how far the build is. That need not be stored, since a restart works it out again."""
        self.record = replace(self.record, **progress)
        self.announce()
        if "state" in progress:
            self._events.emit(BuildChanged(self))

    def observe_step(self, index: int, state: str) -> None:
        steps = list(self.record.steps)
        steps[index] = steps[index] | {"state": state}
        self.observe(steps=steps)

    async def commit(self, store: Store, *others: Record, **fields: Any) -> None:
        """Store these fields together with `others`, and only then show them."""
        async with self._writing:
            await store.save(*others, replace(self.record, **fields))
            self.observe(**fields)

    @property
    def log_size(self) -> int:
        return self.log_file.stat().st_size if self.log_file.exists() else 0

    def write(self, data: bytes, *, always: bool = False) -> None:
        """Append to the log. Past the size limit, only the daemon's own lines are kept."""
        if always or (size := self.log_size) < MAX_LOG_BYTES:
            is_last = not always and size + len(data) >= MAX_LOG_BYTES
            self.log_file.parent.mkdir(exist_ok=True)
            with self.log_file.open("ab") as log:
                log.write(data + b"\n==> Further output is left out\n" * is_last)
            self._written_at = time.monotonic()
            self._is_mid_line = not data.endswith(b"\n")
            self.announce()

    @contextlib.asynccontextmanager
    async def kept_alive(self) -> AsyncIterator[None]:
        """Write a line whenever the log has been silent for a few seconds."""
        began = time.monotonic()

        async def remind() -> None:
            while self.log_size < MAX_LOG_BYTES:
                await asyncio.sleep(self._written_at + _QUIET_SECONDS - time.monotonic())
                if (now := time.monotonic()) - self._written_at >= _QUIET_SECONDS:
                    self._written_at = now
                    with contextlib.suppress(OSError):
                        self.write(
                            b"\n" * self._is_mid_line + b"==> Still working, after %d s\n" % (now - began)
                        )

        self._written_at = began
        reminding = asyncio.create_task(remind())
        try:
            yield
        finally:
            reminding.cancel()

    def say(self, line: str) -> None:
        self.write(f"==> {line}\n".encode(errors="replace"), always=True)

    async def read(self, offset: int, limit: int) -> bytes:
        def read_log() -> bytes:
            with contextlib.suppress(FileNotFoundError), self.log_file.open("rb") as log:
                log.seek(offset)
                return log.read(limit)
            return b""

        return await asyncio.to_thread(read_log)

    async def wait(self, seconds: float, log_offset: int | None = None) -> None:
        """Wait until the build's state changes or, with an offset, until its log is longer."""
        state = self.record.state
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self.record.completed_at and self.record.state == state:
                    if log_offset is not None and self.log_size > log_offset:
                        return
                    await self._changed.wait()

    def view(self) -> Build:
        record = self.record
        recipe = self.record.request["recipe"]
        digest = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest() if recipe else None
        fields = {
            "template_slug": record.slug,
            "state": shown_state(record),
            "registration": {"state": "registered" if record.state == "published" else "pending"},
            "provenance": {"recipe_sha256": digest},
        }
        return Build.model_validate(record.request | vars(record) | fields)
