"""Routes for the desktop."""

import itertools
from collections.abc import Callable, Coroutine
from typing import Annotated

from fastapi import APIRouter, Query, Request, WebSocket
from starlette.requests import HTTPConnection

from keyvm.common.errors import KeyvmError
from keyvm.models.commands import HeartbeatEvent
from keyvm.models.computer import (
    ActionsReply,
    ActionsRequest,
    ComputerUse,
    ComputerUseRequest,
    DesktopStatus,
    Format,
    StartRequest,
    StreamRequest,
    Viewer,
)
from keyvm.protocol import helper_methods
from keyvm.protocol.concurrency import until_first_ends
from keyvm.protocol.desktop import VIEWER_PORTS
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import AnyRequest
from keyvm.server.api.context import InProject, services_of, workspace_for_tool
from keyvm.server.api.disconnects import unless_abandoned
from keyvm.server.api.errors import close_with
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.desktop.service import Desktop, next_frame

router = APIRouter(prefix="/v1/workspaces/{workspace_id}", tags=["computer"])
_HEARTBEAT_SECONDS = 20
Pump = Callable[[WebSocket, Stream], Coroutine[None, None, None]]


async def _target(request: HTTPConnection, workspace_id: str) -> tuple[Desktop, WorkspaceController]:
    return services_of(request).workspaces.desktop, await workspace_for_tool(
        request, workspace_id, "computer"
    )


@router.put("/computer-use")
async def set_computer_use(workspace_id: str, body: ComputerUseRequest, control: InProject) -> ComputerUse:
    return await control.workspaces.desktop.switch(await control.workspace(workspace_id), body.enabled)


@router.get("/computer", response_model_exclude_none=True)
async def get_desktop(workspace_id: str, request: Request) -> DesktopStatus:
    """Return the desktop's status, without starting it."""
    desktop, workspace = await _target(request, workspace_id)
    return await desktop.status(workspace)


@router.post("/computer", response_model_exclude_none=True)
async def start_desktop(
    workspace_id: str, request: Request, body: StartRequest | None = None
) -> DesktopStatus:
    """Start the desktop. If it is already running, it keeps its size."""
    desktop, workspace = await _target(request, workspace_id)
    return await desktop.start(workspace, body or StartRequest())


async def _close_ports(request: Request, workspace: WorkspaceController) -> None:
    """Close the viewers' ports, since an open page would otherwise start its viewer again."""
    for port in VIEWER_PORTS.values():
        await services_of(request).exposures.close(workspace, port)


@router.delete("/computer", status_code=204)
async def stop_desktop(workspace_id: str, request: Request) -> None:
    desktop, workspace = await _target(request, workspace_id)
    await _close_ports(request, workspace)
    await desktop.stop(workspace)


@router.post("/computer/actions", response_model_exclude_none=True)
async def run_actions(workspace_id: str, body: ActionsRequest, request: Request) -> ActionsReply:
    """Run the actions in order, stopping at a failure. Closing the connection cancels them."""
    desktop, workspace = await _target(request, workspace_id)
    return await unless_abandoned(request, desktop.act(workspace, body))


@router.post("/computer/stream")
async def open_viewer(workspace_id: str, request: Request, body: StreamRequest | None = None) -> Viewer:
    """Start a viewer. To reach it, expose the returned port and make a link to the returned path."""
    desktop, workspace = await _target(request, workspace_id)
    return await desktop.open_viewer(workspace, bool(body and body.interactive))


@router.delete("/computer/stream", status_code=204)
async def close_viewers(workspace_id: str, request: Request) -> None:
    desktop, workspace = await _target(request, workspace_id)
    await _close_ports(request, workspace)
    await desktop.close_viewers(workspace)


async def _serve_view(socket: WebSocket, workspace_id: str, request: AnyRequest, *ways: Pump) -> None:
    desktop, workspace = await _target(socket, workspace_id)
    is_accepted = False
    try:
        async with desktop.view(workspace, request) as stream:
            await socket.accept("binary" if "binary" in socket.scope["subprotocols"] else None)
            is_accepted = True
            await until_first_ends(*(way(socket, stream) for way in ways))
    except KeyvmError as error:
        if not is_accepted:
            raise
        await close_with(socket, error)


async def _send_frames(socket: WebSocket, stream: Stream) -> None:
    for number in itertools.count(1):
        while not await stream.wait_readable(_HEARTBEAT_SECONDS):
            await socket.send_text(HeartbeatEvent().model_dump_json())
        header, image = await next_frame(stream, number)
        await socket.send_text(header.model_dump_json())
        await socket.send_bytes(image)


async def _await_end(socket: WebSocket, _: Stream) -> None:
    while (await socket.receive())["type"] == "websocket.receive":
        pass


@router.websocket("/computer/frames")
async def frames(
    workspace_id: str,
    socket: WebSocket,
    format: Format = "jpeg",
    quality: Annotated[int, Query(ge=1, le=100)] = 70,
    max_fps: Annotated[int, Query(ge=1, le=10)] = 5,
) -> None:
    request = helper_methods.FRAMES({"format": format, "quality": quality, "max_fps": max_fps})
    await _serve_view(socket, workspace_id, request, _send_frames, _await_end)


async def _pass_in(socket: WebSocket, stream: Stream) -> None:
    while (message := await socket.receive())["type"] == "websocket.receive":
        await stream.write(message.get("bytes") or b"")


async def _pass_out(socket: WebSocket, stream: Stream) -> None:
    while True:
        await socket.send_bytes(await stream.read())


@router.websocket("/computer/vnc")
async def vnc(workspace_id: str, socket: WebSocket, control: bool = False) -> None:
    await _serve_view(socket, workspace_id, helper_methods.VNC({"control": control}), _pass_in, _pass_out)
