"""Connections from the host to a port in the guest."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from keyvm.guest.process_groups import read
from keyvm.protocol import methods
from keyvm.protocol.link import Stream, relay
from keyvm.protocol.messages import Message, RefusalError, Request, send

_LISTENING = b"0A"
_CONNECT_SECONDS = 20
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Listener(NamedTuple):
    address: str
    port: int
    inode: int


def listeners() -> Iterator[Listener]:
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        with contextlib.suppress(FileNotFoundError):
            for row in map(bytes.split, read(f"/proc/net/{table}").splitlines()[1:]):
                if row[3] == _LISTENING:
                    address, port = row[1].split(b":")
                    words = (int(address[at : at + 8], 16) for at in range(0, len(address), 8))
                    packed = b"".join(struct.pack("=I", word) for word in words)
                    yield Listener(socket.inet_ntop(family, packed), int(port, 16), int(row[9]))


def _addresses(port: int) -> Iterator[str]:
    """Yield the addresses to try. The kernel's tables are read only if the usual one has refused."""
    yield "127.0.0.1"
    yield from (_LOOPBACK_FOR.get(one.address, one.address) for one in listeners() if one.port == port)


async def _dial(port: int) -> socket.socket:
    for address in _addresses(port):
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_connected:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            connection = unless_connected.enter_context(socket.socket(family))
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            async with asyncio.timeout(_CONNECT_SECONDS):
                await asyncio.get_running_loop().sock_connect(connection, (address, port))
            unless_connected.pop_all()
            return connection
    raise RefusalError(
        "conflict",
        "port_not_listening",
        f"Nothing in the workspace listens on port {port}.",
        "Start its server.",
    )


async def connect(request: Request[methods.Port], stream: Stream) -> Message:
    """Connect to a port, send an empty message, and then relay the connection's bytes."""
    with await _dial(request.fields["port"]) as connection, contextlib.closing(stream):
        await send(stream, {})
        await relay(stream, connection, stream.read)
    return Message({})
