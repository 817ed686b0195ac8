"""Data-plane routes for raw connections: to any port of a workspace, and from it to an SSH agent."""

import contextlib
from typing import Annotated

from fastapi import APIRouter, Path, Request, WebSocket

from keyvm.models.ports import ListeningPorts
from keyvm.protocol.concurrency import until_first_ends
from keyvm.protocol.link import EndOfStreamError, LinkDownError, Stream, StreamClosedError
from keyvm.server.api.context import services_of, workspace_for_tool

router = APIRouter(prefix="/v1/workspaces/{workspace_id}", tags=["ports"])
Number = Annotated[int, Path(ge=1, le=65535)]


async def _pass_in(socket: WebSocket, stream: Stream) -> None:
    while (message := await socket.receive())["type"] == "websocket.receive":
        # What the guest sent before it closed is still to be passed out.
        with contextlib.suppress(StreamClosedError):
            if data := message.get("bytes"):
                await stream.write(data)
            else:
                stream.finish_writing()


async def _pass_out(socket: WebSocket, stream: Stream) -> None:
    try:
        while True:
            await socket.send_bytes(await stream.read())
    except EndOfStreamError:
        await socket.send_bytes(b"")
        await stream.wait_closed()
        await socket.close()
    except StreamClosedError:
        await socket.close(1011)


async def _join(socket: WebSocket, stream: Stream) -> None:
    try:
        await until_first_ends(_pass_in(socket, stream), _pass_out(socket, stream))
    except LinkDownError:
        await socket.close(1012)


@router.get("/listening-ports")
async def list_listening_ports(workspace_id: str, request: Request) -> ListeningPorts:
    """List the TCP ports on which programs in the workspace listen."""
    workspace = await workspace_for_tool(request, workspace_id, "exec")
    return await services_of(request).workspaces.tunnels.listening(workspace)


@router.websocket("/ports/{port}/tunnel")
async def tunnel(workspace_id: str, port: Number, socket: WebSocket) -> None:
    """Carry one TCP connection in binary messages. An empty message ends its direction."""
    workspace = await workspace_for_tool(socket, workspace_id, "exec")
    async with services_of(socket).workspaces.tunnels.connect(workspace, port) as stream:
        await socket.accept()
        await _join(socket, stream)


@router.websocket("/ssh-agent")
async def ssh_agent(workspace_id: str, socket: WebSocket) -> None:
    """Wait for one connection to the workspace's SSH agent socket, and carry it as a tunnel does."""
    workspace = await workspace_for_tool(socket, workspace_id, "exec")
    await socket.accept()
    with contextlib.ExitStack() as cleanup:
        streams: list[Stream] = []

        async def take() -> None:
            streams.append(await services_of(socket).workspaces.egress.next_ssh_agent_connection(workspace))
            cleanup.callback(streams[0].close)

        await until_first_ends(take(), socket.receive())
        if streams:
            await _join(socket, streams[0])
