"""Requests to a port whose workspace is on another node. This node admits them, and that one connects."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from keyvm.common.errors import KeyvmError
from keyvm.features.ports.server import GuestConnection, PortServer
from keyvm.protocol.concurrency import until_first_ends
from keyvm.protocol.link import LinkDownError, StreamClosedError
from keyvm.server.cluster.network.peers import Frame, Line, UnreachableError
from keyvm.server.cluster.parts import Parts
from keyvm.workspaces.backend import MovedError

_KIND = "port"
_PATIENCE_SECONDS = 60
_AGAIN_SECONDS = 0.2


class NodePortServer(PortServer):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts.services.exposures, parts.workspaces.registry, parts.workspaces.tunnels)
        self._parts = parts
        parts.peers.route(_KIND, self._answer_peer)

    @contextlib.asynccontextmanager
    async def reach(self, workspace_id: str, port: int, resumes: bool) -> AsyncIterator[GuestConnection]:
        node_id = None
        give_up_at = time.monotonic() + _PATIENCE_SECONDS
        while True:
            self._parts.members.require_lease()
            async with contextlib.AsyncExitStack() as held:
                try:
                    connection = await held.enter_async_context(
                        self._reach_through(node_id, workspace_id, port, resumes)
                        if node_id and node_id != self._parts.me
                        else super().reach(workspace_id, port, resumes)
                    )
                except (MovedError, UnreachableError) as error:
                    if time.monotonic() > give_up_at:
                        raise
                    node_id = error.node_id if isinstance(error, MovedError) else None
                    await asyncio.sleep(0 if node_id else _AGAIN_SECONDS)
                else:
                    yield connection
                    return

    @contextlib.asynccontextmanager
    async def _reach_through(self, node_id: str, *asked: object) -> AsyncIterator[GuestConnection]:
        async with self._parts.peers.exchange(node_id, _KIND, asked=asked) as line:
            with contextlib.closing(line):
                if "moved_to" in (answer := await line.receive()):
                    raise MovedError(answer["moved_to"])
                if refusal := answer.get("refusal"):
                    raise KeyvmError(**refusal)

                async def read() -> bytes:
                    try:
                        return bytes((await line.receive())["data"])
                    except OSError:
                        raise LinkDownError from None

                async def write(data: bytes) -> None:
                    try:
                        await line.send({"data": data})
                    except OSError:
                        raise StreamClosedError from None

                yield GuestConnection(read, write, lambda: line.send_soon({"is_endless": True}))

    async def _answer_peer(self, first: Frame, line: Line) -> None:
        with contextlib.closing(line), contextlib.suppress(LinkDownError):
            try:
                self._parts.members.require_lease()
                async with super().reach(*first["asked"]) as connection:
                    await line.send({})
                    await until_first_ends(_pass_in(line, connection), _pass_out(connection, line))
            except MovedError as moved:
                await line.send({"moved_to": moved.node_id})
            except KeyvmError as error:
                fields = {name: getattr(error, name) for name in ("code", "message", "details", "status")}
                await line.send({"refusal": fields})
            else:
                return
            await line.receive()


async def _pass_in(line: Line, connection: GuestConnection) -> None:
    while True:
        if "is_endless" in (frame := await line.receive()):
            connection.on_endless()
        else:
            # A guest may answer without reading all of the request.
            with contextlib.suppress(StreamClosedError):
                await connection.write(frame["data"])


async def _pass_out(connection: GuestConnection, line: Line) -> None:
    """Forward the guest's bytes, then wait. The other node hangs up once it has read them all."""
    with contextlib.suppress(StreamClosedError):
        while data := await connection.read():
            await line.send({"data": data})
    await line.send({"data": b""})
    await asyncio.Future()
