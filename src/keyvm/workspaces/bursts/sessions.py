"""A burst as a session. Its machine is gone in the end, so the host has its state and its output."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from keyvm.models.commands import (
    Burst,
    Excerpt,
    ExecRequest,
    ExitEvent,
    HeartbeatEvent,
    OutputEvent,
    ReadReply,
    RunReply,
    Session,
    Slice,
    StreamName,
)
from keyvm.protocol.output import HEAD_BYTES, TAIL_BYTES, Output
from keyvm.store.blobs import Blobs
from keyvm.store.records import RunRecord
from keyvm.workspaces.calls.commands import Event
from keyvm.workspaces.controller import WorkspaceController

_STREAMS: tuple[StreamName, ...] = ("stdout", "stderr")
_HEARTBEAT_SECONDS = 15
_CHUNK_BYTES = 256 * 1024


class BurstSession:
    def __init__(
        self, workspace: WorkspaceController, record: RunRecord, request: ExecRequest | None = None
    ) -> None:
        self.workspace = workspace
        self.record = record
        # The request may hold secrets, so it is never stored.
        self.request = request
        self.session = Session.model_validate(record.result["session"])
        self.is_active = False
        self._outputs = {name: Output() for name in _STREAMS}
        self._changed = asyncio.Event()

    @property
    def burst(self) -> Burst:
        assert self.session.burst
        return self.session.burst

    def load_output(self, blobs: Blobs) -> None:
        for name in _STREAMS:
            if f"{name}_head" in self.record.blobs:
                head, tail = (
                    blobs.path(self.record.blobs[f"{name}_{end}"]).read_bytes() for end in ("head", "tail")
                )
                self._outputs[name] = Output.of(head, tail, getattr(self.session, f"{name}_size"))

    def store_output(self, blobs: Blobs) -> dict[str, str]:
        return {
            f"{name}_{end}": blob
            for name, output in self._outputs.items()
            for end, blob in zip(("head", "tail"), blobs.put(*output.parts), strict=True)
        }

    def take_output(self, name: StreamName, data: bytes) -> None:
        self._outputs[name].append(data)
        self._outputs[name].trim(HEAD_BYTES, TAIL_BYTES)
        setattr(self.session, f"{name}_size", self._outputs[name].size)
        self.announce()

    def announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def describe(self) -> Session:
        """Return the session, which shows as running until its changes are applied."""
        unfinished = {"state": "running", "exit_code": None, "ended_at": None}
        return self.session.model_copy(update=unfinished if self.is_active else {}, deep=True)

    async def _wait_for_end(self, wait_ms: int) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_ms / 1000):
                while self.is_active:
                    await self._changed.wait()

    async def run_reply(self, max_bytes: int, wait_ms: int) -> RunReply:
        await self._wait_for_end(wait_ms)
        parts = ((output.size, *output.excerpt(max_bytes)) for output in self._outputs.values())
        stdout, stderr = (
            Excerpt(head=head, tail=tail, omitted_bytes=size - len(head) - len(tail))
            for size, head, tail in parts
        )
        return RunReply(
            session=self.describe(), stdout=stdout, stderr=stderr, notices=self.workspace.notices.take()
        )

    async def read_reply(
        self, offsets: tuple[int | None, int | None], max_bytes: int, wait_ms: int
    ) -> ReadReply:
        await self._wait_for_end(wait_ms)
        pieces = (
            output.read_end(max_bytes) if offset is None else output.read(offset, max_bytes)
            for output, offset in zip(self._outputs.values(), offsets, strict=True)
        )
        stdout, stderr = (Slice(offset=offset, data=data) for offset, data in pieces)
        return ReadReply(
            session=self.describe(), stdout=stdout, stderr=stderr, notices=self.workspace.notices.take()
        )

    async def events(self, offsets: tuple[int, int], follow: bool) -> AsyncGenerator[Event]:
        yield self.describe()
        sent = dict(zip(_STREAMS, offsets, strict=True))
        while True:
            changed = self._changed
            session = self.describe()
            for name, output in self._outputs.items():
                while sent[name] < getattr(session, f"{name}_size"):
                    offset, data = output.read(sent[name], _CHUNK_BYTES)
                    sent[name] = offset + len(data)
                    yield OutputEvent(stream=name, offset=offset, data=data)
            if not session.active:
                yield ExitEvent(session=session)
            if not session.active or not follow:
                return
            try:
                await asyncio.wait_for(changed.wait(), _HEARTBEAT_SECONDS)
            except TimeoutError:
                yield HeartbeatEvent()
