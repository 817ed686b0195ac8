"""Data-plane routes for exec sessions."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Body, Query, Request, Response
from pydantic import Discriminator, Tag

from keyvm.common.errors import KeyvmError
from keyvm.models.base import Page
from keyvm.models.commands import (
    MAX_READ_BYTES,
    MAX_WAIT_MS,
    PID_HEADER,
    CancelRequest,
    ErrorEvent,
    ExecRequest,
    ListedCommand,
    ReadReply,
    RunReply,
    RunRequest,
    Session,
    SignalRequest,
    StdinReply,
    StdinRequest,
)
from keyvm.models.trees import Execution, ExecutionRequest
from keyvm.server.api.context import Hold, clearance_of, services_of, workspace_for_tool
from keyvm.server.api.errors import UNION_TAGS, error_body
from keyvm.server.api.streaming import GuestStream
from keyvm.workspaces.bursts.sessions import BurstSession
from keyvm.workspaces.calls.commands import Commands, Event
from keyvm.workspaces.controller import WorkspaceController

router = APIRouter(prefix="/v1/workspaces/{workspace_id}/exec", tags=["exec"])
_NDJSON = "application/x-ndjson"
Offset = Annotated[int, Query(ge=0, lt=1 << 63)]
OptionalOffset = Annotated[
    int | None, Query(ge=0, lt=1 << 63, description="Without it, the end of the stream")
]


_Start = Annotated[
    Annotated[ExecRequest, Tag(UNION_TAGS[0])] | Annotated[ExecutionRequest, Tag(UNION_TAGS[1])],
    Body(),
    Discriminator(lambda body: UNION_TAGS[isinstance(body, dict) and "execution_id" in body]),
]


async def _target(request: Request, workspace_id: str) -> tuple[Commands, WorkspaceController]:
    return services_of(request).workspaces.commands, await workspace_for_tool(request, workspace_id, "exec")


async def _burst(request: Request, workspace: WorkspaceController, session_id: str) -> BurstSession | None:
    return await services_of(request).workspaces.bursts.find(workspace, session_id)


async def _steerable(
    request: Request, workspace_id: str, session_id: str
) -> tuple[Commands, WorkspaceController]:
    commands, workspace = await _target(request, workspace_id)
    if await _burst(request, workspace, session_id):
        message = "A burst takes no input or signal, and cannot be canceled."
        raise KeyvmError("conflict", message, reason="burst_not_supported", hint="It ends by its time limit.")
    return commands, workspace


async def _stream(request: Request, events: AsyncGenerator[Event], status: int) -> Response:
    # The first item comes before the headers, so that a refusal still gets its own status.
    first = await anext(events)
    headers = {PID_HEADER: str(first.pid)} if isinstance(first, Session) and first.pid else {}

    async def lines() -> AsyncIterator[bytes]:
        try:
            async for event in events:
                yield event.model_dump_json().encode() + b"\n"
        except KeyvmError as error:
            failure = ErrorEvent(error=error_body(error, request.state.request_id))
            yield failure.model_dump_json().encode() + b"\n"

    return GuestStream(lines(), events, _NDJSON, status, headers)


@router.post("/run")
async def run_command(workspace_id: str, body: RunRequest, request: Request) -> RunReply:
    """Start a command and wait for the start and end of its output, in one request."""
    commands, workspace = await _target(request, workspace_id)
    clearance_of(request).require_secrets(body.secret_refs)
    if burst := await services_of(request).workspaces.bursts.start(workspace, body):
        return await burst.run_reply(body.max_output_bytes, body.wait_ms)
    return await commands.run(workspace, body)


@router.post(
    "", status_code=201, response_model=Session | Execution, responses={201: {"content": {_NDJSON: {}}}}
)
async def start_command(
    workspace_id: str, body: _Start, request: Request, response: Response, hold: Hold
) -> object:
    """Start a command, unless its session_id or execution_id is known.

    An execution is answered when it has ended: 201 if this request ran it, and 200 if not. With `Prefer:
    wait`, the answer may be 202 and the execution as it stands.
    """
    services = services_of(request)
    is_execution = isinstance(body, ExecutionRequest)
    workspace = await workspace_for_tool(
        request, workspace_id, "exec", "file_first" if is_execution else "processful"
    )
    clearance_of(request).require_secrets(body.secret_refs)
    if isinstance(body, ExecutionRequest):
        execution, is_new = await services.executions.run(workspace, body, hold or None)
        response.status_code = 202 if not execution.finished_at else 201 if is_new else 200
        return execution
    commands = services.workspaces.commands
    burst = await services.workspaces.bursts.start(workspace, body)
    if _NDJSON in request.headers.get("accept", ""):
        events = (
            burst.events((0, 0), follow=True) if burst else await commands.start_and_follow(workspace, body)
        )
        return await _stream(request, events, 201)
    return burst.describe() if burst else await commands.start(workspace, body)


@router.get("")
async def list_commands(workspace_id: str, request: Request) -> Page[ListedCommand]:
    """List the running commands, the services and the latest 200 others, newest first. That is no use."""
    _, workspace = await _target(request, workspace_id)
    return await services_of(request).workspaces.observation.commands(workspace)


@router.get("/{session_id}")
async def get_session(workspace_id: str, session_id: str, request: Request) -> Session:
    commands, workspace = await _target(request, workspace_id)
    burst = await _burst(request, workspace, session_id)
    return burst.describe() if burst else await commands.get(workspace, session_id)


@router.get("/{session_id}/output", response_class=Response, responses={200: {"content": {_NDJSON: {}}}})
async def stream_output(
    workspace_id: str,
    session_id: str,
    request: Request,
    stdout_offset: Offset = 0,
    stderr_offset: Offset = 0,
    follow: bool = False,
    close_on_disconnect: Annotated[
        bool, Query(description="Cancel the command if this request is cut")
    ] = False,
) -> Response:
    commands, workspace = await _target(request, workspace_id)
    if burst := await _burst(request, workspace, session_id):
        return await _stream(request, burst.events((stdout_offset, stderr_offset), follow), 200)
    events = commands.output(
        workspace, session_id, (stdout_offset, stderr_offset), follow, close_on_disconnect
    )
    return await _stream(request, events, 200)


@router.get("/{session_id}/read")
async def read_output(
    workspace_id: str,
    session_id: str,
    request: Request,
    stdout_offset: OptionalOffset = None,
    stderr_offset: OptionalOffset = None,
    max_bytes: Annotated[int, Query(ge=1, le=MAX_READ_BYTES)] = 65_536,
    wait_ms: Annotated[int, Query(ge=0, le=MAX_WAIT_MS, description="How long to wait for its end")] = 0,
    if_awake: Annotated[
        bool, Query(description="Leave the workspace to park, and refuse with `workspace_asleep` once it has")
    ] = False,
) -> ReadReply:
    commands, workspace = await _target(request, workspace_id)
    if burst := await _burst(request, workspace, session_id):
        return await burst.read_reply((stdout_offset, stderr_offset), max_bytes, wait_ms)
    return await commands.read(
        workspace, session_id, (stdout_offset, stderr_offset), max_bytes, wait_ms, if_awake
    )


@router.post("/{session_id}/stdin")
async def write_stdin(workspace_id: str, session_id: str, body: StdinRequest, request: Request) -> StdinReply:
    commands, workspace = await _steerable(request, workspace_id, session_id)
    return await commands.write_stdin(workspace, session_id, body)


@router.post("/{session_id}/cancel")
async def cancel_command(
    workspace_id: str, session_id: str, request: Request, body: CancelRequest | None = None
) -> Session:
    commands, workspace = await _steerable(request, workspace_id, session_id)
    return await commands.cancel(workspace, session_id, body.grace_ms if body else 0)


@router.post("/{session_id}/signal")
async def signal_command(
    workspace_id: str, session_id: str, body: SignalRequest, request: Request
) -> Session:
    commands, workspace = await _steerable(request, workspace_id, session_id)
    return await commands.signal(workspace, session_id, body.signal)
