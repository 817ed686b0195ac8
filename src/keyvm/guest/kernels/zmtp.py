"""As much of ZeroMQ's wire protocol, ZMTP 3.0, as a kernel's only client needs. The agent has no pyzmq."""

import asyncio

_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
_MORE = 1
_LONG = 2
_COMMAND = 4
_MAX_FRAME_BYTES = 24 << 20
_CHUNK_BYTES = 1 << 20


def _frame(flags: int, body: bytes) -> bytes:
    return bytes([flags | _LONG]) + len(body).to_bytes(8) + body


class Socket:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def connect(cls, path: str, kind: bytes) -> "Socket":
        reader, writer = await asyncio.open_unix_connection(path, limit=_CHUNK_BYTES)
        socket = cls(reader, writer)
        try:
            writer.write(_GREETING)
            await reader.readexactly(len(_GREETING))
            writer.write(_frame(_COMMAND, b"\x05READY\x0bSocket-Type" + len(kind).to_bytes(4) + kind))
            await socket._next_frame()
        except BaseException:
            writer.close()
            raise
        return socket

    def send(self, *frames: bytes) -> None:
        self._writer.write(b"".join([*(_frame(_MORE, one) for one in frames[:-1]), _frame(0, frames[-1])]))

    async def _next_frame(self) -> tuple[int, bytes | None]:
        flags, first = await self._reader.readexactly(2)
        size = int.from_bytes(bytes([first]) + await self._reader.readexactly(7)) if flags & _LONG else first
        if size <= _MAX_FRAME_BYTES:
            return flags, await self._reader.readexactly(size)
        for at in range(0, size, _CHUNK_BYTES):
            await self._reader.readexactly(min(size - at, _CHUNK_BYTES))
        return flags, None

    async def receive(self) -> list[bytes | None]:
        """Return a message's frames, with None for one that is too large. Raises EOFError at the end."""
        frames = []
        while True:
            flags, body = await self._next_frame()
            if not flags & _COMMAND:
                frames.append(body)
                if not flags & _MORE:
                    return frames

    def close(self) -> None:
        self._writer.close()
