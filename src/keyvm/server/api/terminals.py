"""Data-plane routes for terminals and processes."""

import contextlib
import json
from collections.abc import AsyncGenerator
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Request, WebSocket, WebSocketDisconnect
from starlette.requests import HTTPConnection

from keyvm.common.errors import KeyvmError
from keyvm.models.base import Page
from keyvm.models.commands import MAX_READ_BYTES, MAX_WAIT_MS, HeartbeatEvent, OutputEvent, RunningSession
from keyvm.models.terminals import (
    ProcessList,
    ProcessSignal,
    Terminal,
    TerminalInput,
    TerminalOutput,
    TerminalRequest,
    TerminalSize,
)
from keyvm.protocol.concurrency import until_first_ends
from keyvm.server.api.commands import Offset
from keyvm.server.api.context import IdempotencyKey, clearance_of, services_of, workspace_for_tool
from keyvm.server.api.errors import close_with
from keyvm.server.api.limits import require_modest_json
from keyvm.workspaces.calls.terminals import Terminals
from keyvm.workspaces.controller import WorkspaceController

router = APIRouter(prefix="/v1/workspaces/{workspace_id}", tags=["terminals"])
_MESSAGE_BYTES = 64 * 1024
_ATTACH_AGAIN = 1012
Events = AsyncGenerator[OutputEvent | HeartbeatEvent | Terminal]


async def _target(
    request: HTTPConnection, workspace_id: str, tool: str = "pty"
) -> tuple[Terminals, WorkspaceController]:
    return services_of(request).workspaces.terminals, await workspace_for_tool(request, workspace_id, tool)


@router.get("/processes")
async def list_processes(workspace_id: str, request: Request) -> ProcessList:
    terminals, workspace = await _target(request, workspace_id, "process")
    return await terminals.list_processes(workspace)


@router.post("/processes/{pid}/signal", status_code=204)
async def signal_process(
    workspace_id: str, pid: Annotated[int, Path(ge=2, lt=1 << 31)], body: ProcessSignal, request: Request
) -> None:
    terminals, workspace = await _target(request, workspace_id, "process")
    await terminals.signal_process(workspace, pid, body)


@router.get("/sessions")
async def list_running_sessions(workspace_id: str, request: Request) -> Page[RunningSession]:
    """List the commands and terminals that run, oldest first."""
    terminals, workspace = await _target(request, workspace_id, "exec")
    return await terminals.running(workspace)


@router.post("/pty", status_code=201)
async def open_terminal(workspace_id: str, body: TerminalRequest, request: Request) -> Terminal:
    """Open a terminal, or return the one that already has this session_id."""
    terminals, workspace = await _target(request, workspace_id)
    clearance_of(request).require_secrets(body.secret_refs)
    return await terminals.open(workspace, body)


@router.get("/pty/{session_id}")
async def get_terminal(workspace_id: str, session_id: str, request: Request) -> Terminal:
    terminals, workspace = await _target(request, workspace_id)
    return await terminals.get(workspace, session_id)


@router.delete("/pty/{session_id}")
async def close_terminal(workspace_id: str, session_id: str, request: Request) -> Terminal:
    terminals, workspace = await _target(request, workspace_id)
    return await terminals.close(workspace, session_id)


@router.post("/pty/{session_id}/input")
async def type_in_terminal(
    workspace_id: str,
    session_id: str,
    body: TerminalInput,
    request: Request,
    idempotency_key: IdempotencyKey = None,
) -> Terminal:
    terminals, workspace = await _target(request, workspace_id)
    return await terminals.type(workspace, session_id, body.data, idempotency_key)


@router.post("/pty/{session_id}/resize")
async def resize_terminal(
    workspace_id: str, session_id: str, body: TerminalSize, request: Request
) -> Terminal:
    terminals, workspace = await _target(request, workspace_id)
    return await terminals.resize(workspace, session_id, body)


@router.get("/pty/{session_id}/read")
async def read_terminal(
    workspace_id: str,
    session_id: str,
    request: Request,
    offset: Offset = 0,
    max_bytes: Annotated[int, Query(ge=1, le=MAX_READ_BYTES)] = 65_536,
    wait_ms: Annotated[int, Query(ge=0, le=MAX_WAIT_MS, description="For output to come and pause")] = 0,
) -> TerminalOutput:
    terminals, workspace = await _target(request, workspace_id)
    return await terminals.read(workspace, session_id, offset, max_bytes, wait_ms)


async def _show(socket: WebSocket, events: Events, as_binary: bool) -> None:
    async for event in events:
        if isinstance(event, Terminal):
            await socket.send_json({"type": "exit", "session": event.model_dump(mode="json")})
            return await socket.close()
        if isinstance(event, HeartbeatEvent):
            await socket.send_text(event.model_dump_json())
            continue
        for start in range(0, len(event.data), _MESSAGE_BYTES):
            offset = event.offset + start
            data = event.data[start : start + _MESSAGE_BYTES]
            if as_binary:
                await socket.send_bytes(offset.to_bytes(8) + data)
            else:
                part = event.model_copy(update={"offset": offset, "data": data})
                await socket.send_text(part.model_dump_json(exclude={"stream"}))
    return await socket.close(_ATTACH_AGAIN)


def _parse(text: str) -> TerminalInput | TerminalSize:
    require_modest_json(text.encode())
    try:
        fields = dict(json.loads(text))
        return TerminalSize(**fields) if fields.pop("type") == "resize" else TerminalInput(**fields)
    except (ValueError, TypeError, KeyError, RecursionError):
        hint = 'Send bytes, {"type": "input", "data": BASE64} or {"type": "resize", "rows": N, "cols": N}.'
        raise KeyvmError(
            "validation_failed", "That message is neither input nor a size.", hint=hint
        ) from None


async def _listen(
    socket: WebSocket, terminals: Terminals, workspace: WorkspaceController, session_id: str, read_only: bool
) -> None:
    while (message := await socket.receive())["type"] == "websocket.receive":
        if read_only:
            raise KeyvmError("forbidden", "This attachment only reads.", hint="Attach without read_only.")
        given = message["bytes"] if message.get("text") is None else _parse(message["text"])
        try:
            if isinstance(given, TerminalSize):
                await terminals.resize(workspace, session_id, given)
            else:
                await terminals.type(
                    workspace, session_id, given.data if isinstance(given, TerminalInput) else given
                )
        except KeyvmError as error:
            # Its last output and its end are on their way.
            if error.reason != "terminal_closed":
                raise
    raise WebSocketDisconnect


@router.websocket("/pty/{session_id}/attach")
async def attach(
    workspace_id: str,
    session_id: str,
    socket: WebSocket,
    offset: Offset = 0,
    output_format: Literal["json", "binary"] = "json",
    read_only: bool = False,
    passive: bool = False,
    close_on_disconnect: bool = False,
) -> None:
    terminals, workspace = await _target(socket, workspace_id)
    async with contextlib.aclosing(
        terminals.follow(workspace, session_id, offset, keeps_awake=not passive)
    ) as events:
        # The first item comes before the handshake, so that a refusal still gets its own status.
        await anext(events)
        await socket.accept()
        try:
            await until_first_ends(
                _show(socket, events, output_format == "binary"),
                _listen(socket, terminals, workspace, session_id, read_only),
            )
        except KeyvmError as error:
            await close_with(socket, error)
        except WebSocketDisconnect:
            if close_on_disconnect:
                await events.aclose()
                with contextlib.suppress(KeyvmError):
                    await terminals.close(workspace, session_id)
