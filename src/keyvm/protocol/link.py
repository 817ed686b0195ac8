"""Many streams over one connection, each with its own flow control. Both ends use this code."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Awaitable, Callable

from keyvm.protocol.frames import MAX_PAYLOAD, Frame, Kind, ProtocolError, encode

# One stream can make its receiver hold this many unread bytes.
WINDOW = 512 * 1024
MAX_STREAMS = 1024
_SOCKET_READ_BYTES = 2 * MAX_PAYLOAD


class LinkDownError(Exception):
    """The connection ended. What was sent may or may not have arrived."""


class StreamClosedError(Exception):
    """One end closed this stream; the link itself is fine."""


class EndOfStreamError(StreamClosedError):
    """The peer has sent all that it meant to, and it has all been read."""


class Stream:
    """A stream is a two-way pipe for one reader and one writer. Bytes sent before a close can be read."""

    def __init__(self, link: "Link", number: int) -> None:
        self._link = link
        self._number = number
        self._received = bytearray()
        self._unacknowledged = 0
        self._credit = WINDOW
        self._ended: type[Exception] | None = None
        self._peer_finished = False
        self._over = asyncio.Event()
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self.closed_by_peer = False
        self.on_end: Callable[[], object] | None = None
        self.on_read: Callable[[int], object] | None = None

    async def read(self, limit: int = WINDOW) -> bytes:
        """Wait for at least one byte, and return up to `limit`."""
        while not self._received:
            if self._peer_finished:
                raise EndOfStreamError
            if self._ended:
                raise self._ended
            self._readable.clear()
            await self._readable.wait()
        data = bytes(self._received[:limit])
        del self._received[:limit]
        if self.on_read:
            self.on_read(len(data))
        self._unacknowledged += len(data)
        if self._unacknowledged >= WINDOW // 4 and not self._ended:
            self._link.send(Kind.CREDIT, self._number, self._unacknowledged.to_bytes(4))
            self._unacknowledged = 0
        return data

    async def wait_readable(self, seconds: float) -> bool:
        """Wait at most so long, and tell whether `read` would now return or raise at once."""
        if not (self._received or self._ended or self._peer_finished):
            self._readable.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._readable.wait()
        return bool(self._received or self._ended or self._peer_finished)

    async def read_exactly(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            data += await self.read(size - len(data))
        return bytes(data)

    async def write(self, data: bytes) -> None:
        position = 0
        while position < len(data):
            if self._link.congested:
                await self._link.wait_uncongested()
            if self._ended:
                raise self._ended
            if not self._credit:
                self._writable.clear()
                await self._writable.wait()
                continue
            part = data[position : position + min(self._credit, MAX_PAYLOAD)]
            self._credit -= len(part)
            position += len(part)
            self._link.send(Kind.DATA, self._number, part)

    def finish_writing(self) -> None:
        if not self._ended:
            self._link.send(Kind.END, self._number)

    async def wait_closed(self) -> None:
        await self._over.wait()

    def close(self) -> None:
        self.on_end = None
        if not self._ended:
            self._link.send(Kind.CLOSE, self._number)
            self.end(StreamClosedError)

    def end(self, error: type[Exception]) -> None:
        self._ended = error
        self._link.forget(self._number)
        self._over.set()
        self._readable.set()
        self._writable.set()
        if self.on_end:
            self.on_end()

    def deliver(self, frame: Frame) -> None:
        if frame.kind == Kind.DATA:
            if len(self._received) + self._unacknowledged + len(frame.payload) > WINDOW:
                raise ProtocolError("more data than the window allows")
            self._received += frame.payload
            self._readable.set()
        elif frame.kind == Kind.CREDIT:
            self._credit += int.from_bytes(frame.payload[:4])
            if self._credit > WINDOW:
                raise ProtocolError("credit for bytes that were never sent")
            self._writable.set()
        elif frame.kind == Kind.END:
            self._peer_finished = True
            self._readable.set()
        else:
            self.closed_by_peer = True
            self.end(StreamClosedError)


class Link:
    """A link has one connection's streams. The host numbers its own 1, 3, 5 and the guest 2, 4, 6."""

    def __init__(
        self,
        write: Callable[[bytes], object],
        *,
        is_host: bool,
        on_stream: Callable[[Stream], object] | None = None,
    ) -> None:
        self._write = write
        self._on_stream = on_stream
        self._next_number = 1 if is_host else 2
        self._streams: dict[int, Stream] = {}
        self._outgoing: list[bytes] = []
        self._uncongested = asyncio.Event()
        self._uncongested.set()
        self.is_up = True

    def open(self) -> Stream:
        if not self.is_up:
            raise LinkDownError
        number = self._next_number
        self._next_number += 2
        self.send(Kind.OPEN, number)
        stream = self._streams[number] = Stream(self, number)
        return stream

    def receive(self, frame: Frame) -> None:
        if frame.kind == Kind.OPEN:
            self._accept(frame.stream)
        elif frame.kind not in (Kind.DATA, Kind.CREDIT, Kind.END, Kind.CLOSE):
            raise ProtocolError(f"frame of kind {frame.kind}")
        # Frames for a stream that this end has closed may still be on their way.
        elif stream := self._streams.get(frame.stream):
            stream.deliver(frame)

    def _accept(self, number: int) -> None:
        if not self._on_stream or number in self._streams or number % 2 == self._next_number % 2:
            raise ProtocolError("a stream that the peer may not open")
        if len(self._streams) >= MAX_STREAMS:
            self.send(Kind.CLOSE, number)
            return
        stream = self._streams[number] = Stream(self, number)
        self._on_stream(stream)

    def send(self, kind: Kind, number: int, payload: bytes = b"") -> None:
        # Frames of one loop turn leave together, since each write costs the guest an interrupt.
        if not self._outgoing:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outgoing.append(encode(kind, number, payload))

    def _flush(self) -> None:
        data = b"".join(self._outgoing)
        self._outgoing.clear()
        if self.is_up:
            self._write(data)

    def forget(self, number: int) -> None:
        self._streams.pop(number, None)

    @property
    def congested(self) -> bool:
        return not self._uncongested.is_set()

    def set_congested(self, congested: bool) -> None:
        """Make streams wait before they write, so that a peer that never reads cannot fill our memory."""
        if congested and self.is_up:
            self._uncongested.clear()
        else:
            self._uncongested.set()

    async def wait_uncongested(self) -> None:
        await self._uncongested.wait()

    def drop(self) -> None:
        self.is_up = False
        self._uncongested.set()
        for stream in list(self._streams.values()):
            stream.end(LinkDownError)


async def relay(stream: Stream, connection: socket.socket, read: Callable[[], Awaitable[bytes]]) -> None:
    """Copy both ways until both are done. After any other end, closing the socket resets it.

    `read` is the stream's own, or a filter around it.
    """
    loop = asyncio.get_running_loop()
    reset_on_close(connection)
    sending = loop.create_task(_send_from(connection, stream))
    closing = loop.create_task(stream.wait_closed())
    try:
        received_all = await _receive_into(connection, read)
        await asyncio.wait((sending, closing), return_when=asyncio.FIRST_COMPLETED)
        if received_all and sending.done() and sending.result():
            reset_on_close(connection, False)
    finally:
        sending.cancel()
        closing.cancel()
        await asyncio.wait((sending, closing))


def reset_on_close(connection: socket.socket, reset: bool = True) -> None:
    """Make a close reset the connection, so that its program does not take cut data for complete."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))


async def _send_from(connection: socket.socket, stream: Stream) -> bool:
    loop = asyncio.get_running_loop()
    try:
        while data := await loop.sock_recv(connection, _SOCKET_READ_BYTES):
            await stream.write(data)
    except (OSError, StreamClosedError, LinkDownError):
        stream.close()
        return False
    stream.finish_writing()
    return True


async def _receive_into(connection: socket.socket, read: Callable[[], Awaitable[bytes]]) -> bool:
    loop = asyncio.get_running_loop()
    with contextlib.suppress(OSError, StreamClosedError, LinkDownError):
        try:
            while True:
                await loop.sock_sendall(connection, await read())
        except EndOfStreamError:
            connection.shutdown(socket.SHUT_WR)
            return True
    return False
