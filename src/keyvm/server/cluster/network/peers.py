"""Connections between nodes: TLS 1.3, in which both ends prove that they have the cluster's key."""

import asyncio
import collections
import contextlib
import socket
import ssl
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgpack
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from keyvm.common.errors import KeyvmError
from keyvm.server.cluster.database.members import Members
from keyvm.workspaces.tasks import Tasks

Frame = dict[str, Any]
_FORMAT = 1
_NAME = "node.keyvm.invalid"
_READ_BYTES = 256 << 10
_CONNECT_SECONDS = 2
_MOST_IDLE = 32


def _contexts(seed: bytes, private_folder: Path) -> tuple[ssl.SSLContext, ssl.SSLContext]:
    """Return the server's and the client's context. All nodes derive and trust one certificate."""
    key = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, _NAME)])
    span = datetime(2020, 1, 1, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *span)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(_NAME)]), False)
    pem = serialization.Encoding.PEM
    certificate = builder.sign(key, None).public_bytes(pem)
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    contexts = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # ssl reads a key only from a file.
    with tempfile.TemporaryDirectory(dir=private_folder) as folder:
        Path(folder, "pair").write_bytes(private + certificate)
        for context in contexts:
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_cert_chain(Path(folder, "pair"))
            context.load_verify_locations(cadata=certificate.decode())
    return contexts


class Line:
    """A connection between nodes that carries one exchange at a time. Its methods raise OSError."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._frames = msgpack.Unpacker(unicode_errors="surrogatepass")
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in ((socket.TCP_KEEPIDLE, 2), (socket.TCP_KEEPINTVL, 1), (socket.TCP_KEEPCNT, 4)):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)

    @property
    def is_open(self) -> bool:
        return not self._reader.at_eof() and not self._writer.is_closing()

    def send_soon(self, frame: Frame) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(msgpack.packb(frame, unicode_errors="surrogatepass"))

    async def send(self, frame: Frame) -> None:
        self.send_soon(frame)
        await self._writer.drain()

    async def receive(self) -> Frame:
        while (frame := next(self._frames, None)) is None:
            if not (data := await self._reader.read(_READ_BYTES)):
                raise ConnectionResetError
            self._frames.feed(data)
        return dict(frame)

    def close(self) -> None:
        self._writer.transport.abort()


class UnreachableError(KeyvmError):
    def __init__(self, *, was_sent: bool) -> None:
        super().__init__(
            "service_unavailable",
            "The node that has this "
            + ("went away during the request." if was_sent else "does not answer. Nothing was done."),
            reason="node_unreachable",
            hint="Send the request again, with the same Idempotency-Key or session id if it had one.",
            retryable=True,
        )
        self.was_sent = was_sent


Handler = Callable[[Frame, Line], Awaitable[None]]


class Peers:
    def __init__(self, members: Members, seed: bytes, private_folder: Path) -> None:
        self._members = members
        self._server_tls, self._client_tls = _contexts(seed, private_folder)
        self._idle = collections.defaultdict[str, list[Line]](list)
        self._busy = collections.defaultdict[str, set[Line]](set)
        self._tasks = Tasks()
        self._handlers: dict[str, Handler] = {}

    def route(self, kind: str, handler: Handler) -> None:
        """Have the handler answer the exchanges whose first frame is of this kind."""
        self._handlers[kind] = handler

    @contextlib.asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._tasks.spawn(self._serve(Line(reader, writer)))

        server = await asyncio.start_server(
            accept, sock=listener, ssl=self._server_tls, ssl_handshake_timeout=5, limit=_READ_BYTES
        )
        try:
            yield
        finally:
            server.close()
            await self._tasks.cancel()

    async def _serve(self, line: Line) -> None:
        with contextlib.closing(line), contextlib.suppress(OSError):
            while (first := await line.receive())["format"] == _FORMAT:
                await self._handlers[first["kind"]](first, line)

    async def _dial(self, node_id: str) -> Line:
        while self._idle[node_id]:
            if (line := self._idle[node_id].pop()).is_open:
                return line
            line.close()
        if node_id not in self._members.nodes:
            await self._members.refresh()
        with contextlib.suppress(OSError, KeyError):
            host, _, port = self._members.nodes[node_id].address.rpartition(":")
            async with asyncio.timeout(_CONNECT_SECONDS):
                return Line(
                    *await asyncio.open_connection(
                        host.strip("[]"),
                        int(port),
                        ssl=self._client_tls,
                        server_hostname=_NAME,
                        limit=_READ_BYTES,
                    )
                )
        raise UnreachableError(was_sent=False)

    @contextlib.asynccontextmanager
    async def exchange(self, node_id: str, kind: str, **fields: object) -> AsyncIterator[Line]:
        """Yield a line to the node. A block that succeeds must leave it with nothing unread, or closed."""
        self._busy[node_id].add(line := await self._dial(node_id))
        try:
            await line.send({"format": _FORMAT, "kind": kind, **fields})
            yield line
        except BaseException as error:
            line.close()
            if isinstance(error, OSError):
                raise UnreachableError(was_sent=True) from None
            raise
        finally:
            self._busy[node_id].discard(line)
        if len(self._idle[node_id]) < _MOST_IDLE:
            self._idle[node_id].append(line)
        else:
            line.close()

    async def ask(self, node_id: str, kind: str, seconds: float, **fields: object) -> Frame | None:
        """Send one frame and return the answer, or None if the node does not answer in time."""
        with contextlib.suppress(KeyvmError, TimeoutError):
            async with asyncio.timeout(seconds), self.exchange(node_id, kind, **fields) as line:
                return await line.receive()
        return None

    def close_lost_lines(self) -> None:
        """Close the lines to nodes that have left, since a vanished host resets no connection."""
        for node_id in self._idle.keys() - self._members.nodes.keys():
            for line in (*self._idle.pop(node_id), *self._busy[node_id]):
                line.close()
