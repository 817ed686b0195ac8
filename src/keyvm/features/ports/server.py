"""The listener of all exposed ports. It shares no origin with the API."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus
from typing import NamedTuple

import h11

from keyvm.common.errors import KeyvmError
from keyvm.features.ports import gate
from keyvm.features.ports.exposures import Exposure, Exposures
from keyvm.features.ports.proxy import Peer, forward
from keyvm.protocol.link import EndOfStreamError, LinkDownError, StreamClosedError
from keyvm.workspaces.calls.tunnels import Tunnels
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.tasks import Tasks

MAX_CONNECTIONS = 512
_HEAD_SECONDS = 60
_LINGER_SECONDS = 5
_READ_BYTES = 256 * 1024
_OWN_HEADERS = [
    (b"Content-Type", b"text/plain; charset=utf-8"),
    (b"X-Content-Type-Options", b"nosniff"),
    (b"Cache-Control", b"no-store"),
]


class GuestConnection(NamedTuple):
    """A connection to a guest's port. `read` gives no bytes at the end."""

    read: Callable[[], Awaitable[bytes]]
    write: Callable[[bytes], Awaitable[None]]
    # After this is called, a suspend no longer waits for the connection.
    on_endless: Callable[[], object]


def _bad_gateway(why: str) -> KeyvmError:
    return KeyvmError("bad_gateway", f"The server in the workspace {why}.", hint="Try again.", status=502)


async def _answer(
    visitor: Peer, status: int, text: str, headers: gate.Headers, *, with_body: bool = True
) -> None:
    body = text.encode(errors="replace")
    headers = [
        *headers,
        *_OWN_HEADERS,
        (b"Content-Length", str(len(body)).encode()),
        (b"Connection", b"close"),
    ]
    response = h11.Response(status_code=status, reason=HTTPStatus(status).phrase, headers=headers)
    await visitor.send(response, h11.Data(body * with_body), h11.EndOfMessage())


async def _refuse(*_: object) -> None:
    raise gate.private()


class PortServer:
    def __init__(self, exposures: Exposures, registry: Registry, tunnels: Tunnels) -> None:
        self._exposures = exposures
        self._registry = registry
        self._tunnels = tunnels
        self._tasks = Tasks()
        self._connections = 0
        # This serves the requests whose host names no exposed port. It also gets the visitor's address.
        self.otherwise: Callable[[Peer, h11.Request, str], Awaitable[None]] = _refuse

    @contextlib.asynccontextmanager
    async def serving(
        self, listeners: list[socket.socket], tls: ssl.SSLContext | None
    ) -> AsyncIterator[None]:
        servers = [
            await asyncio.start_server(self._accept, sock=one, ssl=tls, limit=_READ_BYTES)
            for one in listeners
        ]
        try:
            yield
        finally:
            for server in servers:
                server.close()
            await self._tasks.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._connections >= MAX_CONNECTIONS:
            writer.transport.abort()
        else:
            self._connections += 1
            self._tasks.spawn(self._serve(reader, writer))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def write(data: bytes) -> None:
            if writer.is_closing():
                raise ConnectionResetError
            writer.write(data)
            await writer.drain()

        visitor = Peer(h11.SERVER, lambda: reader.read(_READ_BYTES), write)
        try:
            with contextlib.suppress(OSError, h11.ProtocolError, LinkDownError, StreamClosedError):
                while await self._exchange(visitor, (writer.get_extra_info("peername") or [""])[0]):
                    visitor.http.start_next_cycle()
                async with asyncio.timeout(_LINGER_SECONDS):
                    # Closing on unread bytes would reset the connection before the answer is read.
                    while visitor.http.their_state is h11.SEND_BODY and isinstance(
                        await visitor.receive(), h11.Data
                    ):
                        pass
        except asyncio.CancelledError:
            writer.transport.abort()
            raise
        finally:
            self._connections -= 1
            writer.close()

    async def _exchange(self, visitor: Peer, address: str) -> bool:
        """Serve one request, and tell whether another may follow on the connection."""
        try:
            async with asyncio.timeout(_HEAD_SECONDS):
                request = await visitor.receive()
        except h11.RemoteProtocolError as error:
            await _answer(
                visitor, error.error_status_hint, "That is not HTTP/1.1, or its head is over 64 KiB.\n", []
            )
            return False
        if not isinstance(request, h11.Request):
            return False
        try:
            if not (exposure := self._exposures.at_host(gate.header(request, b"host"))):
                await self.otherwise(visitor, request, address)
            elif isinstance(admitted := gate.admit(exposure, request), gate.Redirect):
                await _answer(visitor, 303, "", admitted.headers)
            else:
                await self.visit(exposure, visitor, request, admitted, address)
        except KeyvmError as error:
            if visitor.http.our_state is h11.SEND_RESPONSE:
                status = 502 if error.reason == "port_not_listening" else error.status or 500
                text = f"{error} [{error.reason or error.code}]\n"
                await _answer(visitor, status, text, [], with_body=request.method != b"HEAD")
        return visitor.http.our_state is h11.DONE and visitor.http.their_state is h11.DONE

    @contextlib.asynccontextmanager
    async def reach(self, workspace_id: str, port: int, resumes: bool) -> AsyncIterator[GuestConnection]:
        workspace = await self._registry.find(workspace_id)
        assert workspace
        async with self._tunnels.connect(workspace, port, resumes=resumes) as stream:

            async def read() -> bytes:
                with contextlib.suppress(EndOfStreamError):
                    return await stream.read()
                return b""

            with contextlib.ExitStack() as transfer:
                transfer.enter_context(workspace.activity.transfers.add(None))
                yield GuestConnection(read, stream.write, transfer.close)

    async def visit(
        self, exposure: Exposure, visitor: Peer, request: h11.Request, admitted: gate.Admitted, address: str
    ) -> None:
        task = asyncio.current_task()
        assert task
        with exposure.visit(task, admitted.issuer):
            await self._visit(
                exposure, visitor, gate.for_guest(exposure, request, admitted, address), admitted
            )

    async def _visit(
        self, exposure: Exposure, visitor: Peer, request: h11.Request, admitted: gate.Admitted
    ) -> None:
        try:
            record = exposure.record
            resumes = gate.header(request, b"x-keyvm-wake") != "no"
            async with self.reach(record.workspace_id, record.port, resumes) as connection:
                try:
                    guest = Peer(h11.CLIENT, connection.read, connection.write)
                    await forward(visitor, guest, request, admitted, connection.on_endless)
                except (h11.ProtocolError, StreamClosedError):
                    raise _bad_gateway("gave no whole HTTP answer") from None
        except LinkDownError:
            raise _bad_gateway("was cut off, as by a suspend") from None
