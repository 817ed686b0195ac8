"""The host's end of the link to an agent. Nothing that arrives is trusted."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Callable

from keyvm.common import faults
from keyvm.common.errors import KeyvmError
from keyvm.models.base import ErrorDetail
from keyvm.protocol import methods
from keyvm.protocol.frames import PADDING, Decoder, Kind, ProtocolError, encode
from keyvm.protocol.link import Link, LinkDownError, Stream
from keyvm.protocol.messages import AnyRequest, Message, receive, send
from keyvm.runtimes.contract import Machine

BOOT_SECONDS = 180 * faults.PATIENCE
_GIVEN_UP_CALLS = 3
_READ_BYTES = 64 * 1024
_MAX_ANSWER_BYTES = 16 << 20
_CPU_SHARE = 0.2
_BURST_SECONDS = 0.25
_HELLO_PREFIX = 7
_CODES_A_GUEST_MAY_USE = {
    "conflict", "internal_error", "not_found", "payload_too_large", "range_not_satisfiable",
    "validation_failed", "workspace_disk_full",
}  # fmt: skip

_log = logging.getLogger(__name__)


class AgentConnection(asyncio.BufferedProtocol):
    def __init__(self, on_stream: Callable[[Stream], object] | None) -> None:
        self._on_stream = on_stream
        self._nonce = os.urandom(16)
        self._buffer = bytearray(_READ_BYTES)
        self._before_hello = b""
        self._decoder = Decoder()
        self._greeted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.agent_version = 0
        # The log calls the guest by this name.
        self.name = ""
        self._complained = False
        self._paid_until = 0.0
        self._held: list[bytes] | None = None

    @classmethod
    async def establish(
        cls, machine: Machine, on_stream: Callable[[Stream], object] | None = None
    ) -> "AgentConnection":
        """Connect, and wait for as long as the guest takes. Raise LinkDownError or MachineError."""
        # Where the guest dials, the call that the host picks up may be one that the guest has just given up.
        for _ in range(_GIVEN_UP_CALLS):
            with contextlib.suppress(LinkDownError):
                return await cls._greet(machine, on_stream)
        return await cls._greet(machine, on_stream)

    @classmethod
    async def _greet(
        cls, machine: Machine, on_stream: Callable[[Stream], object] | None
    ) -> "AgentConnection":
        connection = cls(on_stream)
        try:
            await machine.connect(connection)
            await connection._greeted
        except BaseException:
            if hasattr(connection, "_transport"):
                connection.close()
            raise
        return connection

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.Transport = transport  # type: ignore[assignment]
        self._link = Link(self._write, is_host=True, on_stream=self._on_stream)
        self._transport.write(PADDING + encode(Kind.HELLO, 0, self._nonce))

    def _write(self, data: bytes) -> None:
        if self._held is None:
            self._transport.write(data)
        else:
            self._held.append(data)

    def hold_writes(self) -> None:
        """Send nothing until `release_writes`, as is needed while the machine is frozen.

        gVisor notes arriving bytes even while it saves. Its image may then say that the guest has been told
        of them when it has not, and a guest that is restored from that image never hears its link again.
        """
        self._held = self._held or []

    def release_writes(self) -> None:
        held, self._held = self._held, None
        if held and self.is_up:
            self._transport.write(b"".join(held))

    def get_buffer(self, sizehint: int) -> bytearray:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        started = time.thread_time()
        data = bytes(memoryview(self._buffer)[:nbytes])
        if not self._greeted.done():
            data = self._skip_to_hello(data)
        frames = self._decoder.feed(data)
        try:
            if self._decoder.voided:
                raise ProtocolError("bytes that are not frames")
            for frame in frames:
                self._link.receive(frame)
        except ProtocolError as error:
            self._complain(str(error))
            self.close()
            return
        self._throttle(time.thread_time() - started)

    def _throttle(self, cost: float) -> None:
        """Pause reading as needed, so that decoding one guest's link gets only a share of the time."""
        now = time.monotonic()
        self._paid_until = max(self._paid_until, now - _BURST_SECONDS) + cost / _CPU_SHARE
        if self._paid_until > now + 0.001:
            self._complain("it floods its link")
            self._transport.pause_reading()
            asyncio.get_running_loop().call_later(self._paid_until - now, self._resume_reading)

    def _complain(self, why: str) -> None:
        if not self._complained:
            self._complained = True
            _log.warning("a guest misbehaved: %s", why, extra={"fields": {"workspace_id": self.name}})

    def _resume_reading(self) -> None:
        if self.is_up:
            self._transport.resume_reading()

    def _skip_to_hello(self, data: bytes) -> bytes:
        """Drop what precedes the echo of our nonce, which was meant for an earlier connection."""
        data = self._before_hello + data
        position = data.find(self._nonce + encode(Kind.HELLO, 0)[-1:])
        if position < _HELLO_PREFIX:
            self._before_hello = data[-64:]
            return b""
        self.agent_version = int.from_bytes(data[position - 6 : position - 2])
        self._greeted.set_result(None)
        return data[position + len(self._nonce) + 1 :]

    def pause_writing(self) -> None:
        self._link.set_congested(True)

    def resume_writing(self) -> None:
        self._link.set_congested(False)

    def connection_lost(self, exc: Exception | None) -> None:
        self._link.drop()
        if not self._greeted.done():
            self._greeted.set_exception(LinkDownError())

    @property
    def is_up(self) -> bool:
        return self._link.is_up

    def close(self) -> None:
        self._link.drop()
        self._transport.abort()

    @contextlib.asynccontextmanager
    async def open_call(self, request: AnyRequest) -> AsyncIterator[Stream]:
        """Send a request, and yield its stream. Leaving the block cancels the call in the guest."""
        with contextlib.closing(self._link.open()) as stream:
            await send(stream, *request)
            yield stream

    async def call(self, request: AnyRequest) -> Message:
        async with self.open_call(request) as stream:
            return await receive_answer(stream)

    async def wake(self, machine_id: str, hostname: str, settings: methods.Settings) -> None:
        """Set the guest's clock, randomness and identity, and only then let its processes run."""
        fields: methods.Wake = {
            "time_ns": time.time_ns(),
            "machine_id": machine_id,
            "hostname": hostname,
            **settings,
        }
        await self.call(methods.WAKE(fields, os.urandom(32)))


async def receive_answer(stream: Stream) -> Message:
    """Return the next message, or raise KeyvmError if it is the guest's refusal."""
    answer = await receive(stream, _MAX_ANSWER_BYTES)
    if not isinstance(answer.fields.get("error"), dict):
        return answer
    refusal = ErrorDetail.model_validate(answer.fields["error"])
    if refusal.code not in _CODES_A_GUEST_MAY_USE:
        raise ProtocolError("a refusal that only the daemon may give")
    raise KeyvmError(refusal.code, refusal.message[:4000], details=refusal.details)
