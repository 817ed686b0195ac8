"""Lending an SSH agent of this computer to a workspace, for listing its keys and signing with them."""

import contextlib
import struct
from typing import TYPE_CHECKING

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from keyvm.client.connection.cell import Cell
from keyvm.client.connection.wire import Exchange

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

_LENGTH = struct.Struct(">I")
# This is OpenSSH's own limit.
_MAX_MESSAGE_BYTES = 256 * 1024
_MAX_CONNECTIONS = 32
_FAILURE = b"\x05"
# These list the keys, sign, and bind the connection to a server. The others add or remove keys, lock the
# agent, or make it load a library on the host.
_ALLOWED = (b"\x0b", b"\x0d", b"\x1b" + _LENGTH.pack(24) + b"session-bind@openssh.com")


async def forward(cell: Cell, agent_path: str) -> None:
    """Serve the workspace's connections until the daemon closes the offer."""
    from websockets.exceptions import ConnectionClosed

    room = anyio.Semaphore(_MAX_CONNECTIONS)

    async def serve(socket: "ClientConnection", first: bytes) -> None:
        try:
            with contextlib.suppress(
                ConnectionClosed, OSError, anyio.BrokenResourceError, anyio.IncompleteRead
            ):
                await _answer(socket, first, agent_path)
        finally:
            room.release()

    async def take_next() -> None:
        await room.acquire()
        exchange = Exchange("GET", "/ssh-agent", is_socket=True)
        async with (await cell.send(exchange, wake=False)).extensions["socket"] as socket:
            try:
                first = await socket.recv()
            except ConnectionClosed:
                tasks.cancel_scope.cancel()
            else:
                tasks.start_soon(take_next)
                await serve(socket, first)

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(take_next)
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


async def _answer(socket: "ClientConnection", first: bytes, agent_path: str) -> None:
    received = bytearray(first)

    async def take(count: int) -> bytes:
        while len(received) < count:
            if not (data := await socket.recv(decode=False)):
                raise anyio.IncompleteRead
            received.extend(data)
        taken = bytes(received[:count])
        del received[:count]
        return taken

    async with await anyio.connect_unix(agent_path) as agent:
        answers = BufferedByteReceiveStream(agent)
        while (size := _LENGTH.unpack(await take(_LENGTH.size))[0]) <= _MAX_MESSAGE_BYTES:
            answer = _FAILURE
            if (request := await take(size)).startswith(_ALLOWED):
                await agent.send(_LENGTH.pack(size) + request)
                (size,) = _LENGTH.unpack(await answers.receive_exactly(_LENGTH.size))
                answer = await answers.receive_exactly(size)
            await socket.send(_LENGTH.pack(len(answer)) + answer)
