"""Commands and terminals. E2B names them by their process id, and the guest knows whose that is."""

import base64
import contextlib
import json
import re
import uuid
from collections.abc import AsyncIterator
from typing import Any, Literal

import httpx
from pydantic import Field
from websockets import ConnectionClosed

from keyvm.client.connection.wire import Exchange, RefusedError, checked
from keyvm.client.output_stream import Follower
from keyvm.common.errors import KeyvmError
from keyvm.models.base import Binary
from keyvm.models.commands import PID_HEADER, ErrorEvent, ExecRequest, OutputEvent, RunningSession, Session
from keyvm.models.terminals import Terminal, TerminalRequest
from keyvm.server.e2b.context import Inside
from keyvm.server.e2b.errors import unsupported
from keyvm.server.e2b.rpc import Emit, Reply, Service
from keyvm.server.e2b.wire import Wire

service = Service("process.Process", {"event": {"keepalive": {}}})
_LONGEST_MS = 86_400_000
_TERMINAL_INPUT_BYTES = 256 << 10


class _Config(Wire):
    cmd: str
    args: list[str] = Field([])
    envs: dict[str, str] = Field({})
    cwd: str | None = None


class _Extent(Wire):
    cols: int = 0
    rows: int = 0


class _Pty(Wire):
    size: _Extent = _Extent()


class Start(Wire):
    process: _Config
    pty: _Pty | None = None
    stdin: bool = True


class _Selector(Wire):
    pid: int = 0


class Of(Wire):
    process: _Selector


class _Update(Of):
    pty: _Pty


class _Signal(Of):
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL", 9, 15]


class _Input(Wire):
    stdin: Binary | None = None
    pty: Binary | None = None


class _Data(Wire):
    input: _Input


class SendInput(Of, _Data):
    pass


class StreamedInput(Wire):
    start: Of | None = None
    data: _Data | None = None
    keepalive: Wire | None = None


def _event(kind: str, **fields: object) -> Reply:
    return {"event": {kind: fields}}


def _output(stream: str, data: bytes) -> Reply:
    return _event("data", **{stream: base64.b64encode(data).decode()})


def _ending(session: Session | Terminal, cwd: str | None = None) -> Reply:
    problem = session.error or ""
    if session.state == "failed_to_start":
        if problem.startswith("No such user"):
            raise KeyvmError("not_found", f"{problem}.", reason="user_not_found", hint="See /etc/passwd.")
        if cwd and cwd.rstrip("/") in problem:
            problem = f"The cwd {cwd} does not exist, or cannot be entered ({problem})"
        raise KeyvmError("bad_request", f"{problem}.", hint="Correct it and try again.")
    if session.state == "lost":
        raise KeyvmError("service_unavailable", problem, hint="Run it again.")
    if isinstance(session, Session) and session.timed_out:
        raise KeyvmError("timeout", "The command was killed at its time limit.")
    status = f"signal {session.term_signal}" if session.term_signal else f"exit status {session.exit_code}"
    error = {"error": status} if session.exit_code else {}
    return _event("end", exitCode=session.exit_code, exited=not session.term_signal, status=status, **error)


class _Relay(Follower):
    def __init__(self, inside: Inside, session_id: str, emit: Emit, *offsets: int) -> None:
        async def deliver(event: OutputEvent) -> None:
            await emit(_output(event.stream, event.data))

        super().__init__(inside.cell, f"/exec/{session_id}", deliver, *offsets)
        self._inside = inside
        self._emit = emit

    async def before_attaching(self) -> None:
        await self._inside.require_running()

    async def on_attached(self, response: httpx.Response) -> None:
        if not self.attached.is_set() and (pid := response.headers.get(PID_HEADER)):
            await self._emit(_event("start", pid=int(pid)))
        await super().on_attached(response)


async def _relay_terminal(inside: Inside, session_id: str, offset: int, emit: Emit) -> Terminal:
    while True:
        query = {"offset": offset, "output_format": "binary", "read_only": True}
        response = await inside.cell.send(Exchange("GET", f"/pty/{session_id}/attach", query, is_socket=True))
        with contextlib.suppress(ConnectionClosed):
            async with response.extensions["socket"] as socket:
                async for message in socket:
                    if isinstance(message, bytes):
                        offset = int.from_bytes(message[:8]) + len(message) - 8
                        await emit(_output("pty", message[8:]))
                    elif (event := json.loads(message))["type"] == "exit":
                        return Terminal.model_validate(event["session"])
                    elif event["type"] == "error":
                        raise RefusedError.from_detail(ErrorEvent.model_validate(event).error.error)
        await inside.require_running()


def _argv(config: _Config) -> list[str]:
    argv = [config.cmd, *config.args]
    if config.cmd.endswith("bash") and argv[-2:-1] == ["-c"] and re.search(r"\bsetsid\b", argv[-1]):
        # A command leads its process group here and not on E2B, and setsid would leave a leader at once
        # with the status 0. With a trap, bash runs it as a child instead of becoming it.
        argv[-1] = f"trap : EXIT; {argv[-1]}"
    return argv


@service.procedure("Start")
async def start(inside: Inside, request: Start, emit: Emit) -> None:
    """Start a process. As on E2B, the request's time limit kills it, and a client that leaves does not."""
    config = request.process
    limit = inside.headers.get("connect-timeout-ms", "")
    # Unless the template names a folder, each user starts at home.
    starts_at_home = inside.user not in (None, "user") and inside.workspace.view.default_cwd == "/home/user"
    cwd = await inside.path(config.cwd or "~") if config.cwd or starts_at_home else None
    launch: dict[str, Any] = {
        "session_id": (session_id := uuid.uuid4().hex),
        "argv": _argv(config),
        "env": inside.env | config.envs,
        "cwd": cwd,
        "user": inside.user,
        "timeout_ms": int(limit) if limit.isdecimal() and 0 < int(limit) <= _LONGEST_MS else None,
    }
    if not request.pty:
        body = checked(ExecRequest, stdin_open=request.stdin, kill_grace_ms=0, **launch)
        return await emit(_ending(await _Relay(inside, session_id, emit).follow(body), cwd))
    size = request.pty.size
    body = checked(TerminalRequest, rows=size.rows or None, cols=size.cols or None, **launch)
    terminal = await inside.cell.call(Terminal, "POST", "/pty", body=body)
    if terminal.pid:
        await emit(_event("start", pid=terminal.pid))
        terminal = await _relay_terminal(inside, session_id, 0, emit)
    return await emit(_ending(terminal, cwd))


async def _find(inside: Inside, request: Of) -> RunningSession:
    for session in await inside.workspace.commands.running():
        if session.pid == request.process.pid:
            return session
    message = f"No command with the process id {request.process.pid} is running."
    raise KeyvmError("not_found", message, hint="List the commands.")


@service.procedure("Connect")
async def connect(inside: Inside, request: Of, emit: Emit) -> None:
    """Pass on the output from now on."""
    found = await _find(inside, request)
    if found.is_terminal:
        await emit(_event("start", pid=found.pid))
        await emit(_ending(await _relay_terminal(inside, found.session_id, found.stdout_size, emit)))
    else:
        relay = _Relay(inside, found.session_id, emit, found.stdout_size, found.stderr_size)
        await emit(_ending(await relay.follow()))


@service.procedure("List")
async def list_processes(inside: Inside, request: Wire) -> Reply:
    listed = [
        {"pid": one.pid, "config": {"cmd": one.argv[0], "args": one.argv[1:], "cwd": one.cwd}}
        for one in await inside.workspace.commands.running()
        if one.argv
    ]
    return {"processes": listed}


@service.procedure("SendSignal")
async def send_signal(inside: Inside, request: _Signal) -> None:
    found = await _find(inside, request)
    name = "KILL" if request.signal in (9, "SIGNAL_SIGKILL") else "TERM"
    if found.is_terminal:
        await inside.workspace.processes.signal(request.process.pid, name)
    else:
        await inside.workspace.commands.signal(found.session_id, name)


@service.procedure("Update")
async def resize(inside: Inside, request: _Update) -> None:
    size = request.pty.size
    await inside.workspace.terminals.resize((await _find(inside, request)).session_id, size.rows, size.cols)


async def _give(inside: Inside, request: Of, given: _Input, *, closes: bool = False) -> None:
    # Input has an offset, so two requests must not both take the same one.
    async with inside.turn_at_input(request.process.pid):
        found = await _find(inside, request)
        if found.is_terminal != (given.pty is not None):
            raise unsupported(f"This kind of input for {'a terminal' if found.is_terminal else 'a command'}")
        if given.pty is None:
            await inside.workspace.commands.write_stdin(
                found.session_id, given.stdin or b"", offset=found.stdin_offset, close=closes
            )
        for at in range(0, len(keys := given.pty or b""), _TERMINAL_INPUT_BYTES):
            await inside.workspace.terminals.send(found.session_id, keys[at : at + _TERMINAL_INPUT_BYTES])


@service.procedure("SendInput")
async def send_input(inside: Inside, request: SendInput) -> None:
    await _give(inside, request, request.input)


@service.procedure("CloseStdin")
async def close_stdin(inside: Inside, request: Of) -> None:
    await _give(inside, request, _Input(), closes=True)


@service.procedure("StreamInput")
async def stream_input(inside: Inside, request: AsyncIterator[StreamedInput]) -> None:
    target = None
    async for message in request:
        target = message.start or target
        if not target:
            raise KeyvmError("bad_request", "The stream names no process.", hint="Send `start` first.")
        if message.data:
            await _give(inside, target, message.data.input)
