"""A workspace's ports: private URLs for HTTP, and raw connections."""

import asyncio
import contextlib
from collections.abc import Sequence

from keyvm.client.connection.cell import Cell
from keyvm.client.connection.transport import Transport
from keyvm.client.connection.wire import Exchange, checked
from keyvm.client.resources import ssh_agent
from keyvm.models.ports import (
    Callback,
    LinkRequest,
    ListeningPorts,
    Port,
    PortLink,
    PortList,
    PortToken,
    PortTokenRequest,
)

_READ_BYTES = 256 * 1024


class AsyncPorts:
    def __init__(self, transport: Transport, cell: Cell) -> None:
        self._transport = transport
        self._cell = cell

    def _path(self, port: int, rest: str = "") -> str:
        return f"{self._cell.path}/ports/{int(port)}{rest}"

    async def expose(self, port: int) -> Port:
        """Give a port a private URL, which can be used only with a link, a token or the callback."""
        return await self._transport.call(Port, "PUT", self._path(port))

    async def list(self) -> Sequence[Port]:
        return (await self._transport.call(PortList, "GET", f"{self._cell.path}/ports")).ports

    async def close(self, port: int) -> None:
        await self._transport.send(Exchange("DELETE", self._path(port)))

    async def link(
        self,
        port: int,
        *,
        path: str | None = None,
        ttl_seconds: int | None = None,
        embed_origins: Sequence[str] | None = None,
    ) -> PortLink:
        embed = None if embed_origins is None else {"origins": embed_origins}
        body = checked(LinkRequest, path=path, ttl_seconds=ttl_seconds, embed=embed)
        return await self._transport.call(PortLink, "POST", self._path(port, "/links"), body=body)

    async def token(self, port: int, *, ttl_seconds: int | None = None) -> PortToken:
        body = checked(PortTokenRequest, ttl_seconds=ttl_seconds)
        return await self._transport.call(PortToken, "POST", self._path(port, "/tokens"), body=body)

    async def create_callback(self, port: int) -> Callback:
        """Create a URL for webhooks, with its secret in the path. It replaces the port's earlier callback."""
        return await self._transport.call(Callback, "POST", self._path(port, "/callback"))

    async def revoke_callback(self, port: int) -> None:
        await self._transport.send(Exchange("DELETE", self._path(port, "/callback")))

    async def listening(self) -> Sequence[int]:
        """Return the TCP ports on which programs in the workspace listen, exposed or not."""
        return (await self._cell.call(ListeningPorts, "GET", "/listening-ports")).ports

    async def forward_ssh_agent(self, path: str) -> None:
        """Answer at /run/keyvm/ssh-agent in the workspace with the agent at `path`, until cancelled.

        The workspace can list the agent's keys and sign with them. This returns when the daemon stops.
        """
        await ssh_agent.forward(self._cell, path)

    async def carry(self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Join a local connection to any port, exposed or not, until both directions have ended."""
        from websockets.exceptions import ConnectionClosed

        async def pass_in() -> None:
            with contextlib.suppress(ConnectionClosed):
                try:
                    while data := await reader.read(_READ_BYTES):
                        await socket.send(data)
                    await socket.send(b"")
                except OSError:
                    await socket.close()

        with contextlib.closing(writer):
            exchange = Exchange("GET", f"/ports/{int(port)}/tunnel", is_socket=True)
            async with (await self._cell.send(exchange)).extensions["socket"] as socket:
                sending = asyncio.create_task(pass_in())
                try:
                    async for data in socket:
                        if data:
                            writer.write(data)
                        else:
                            writer.write_eof()
                        await writer.drain()
                except (ConnectionClosed, OSError):
                    writer.transport.abort()
                finally:
                    sending.cancel()
