"""Terminals and processes, from the host's side. To the agent, a terminal is a kind of session."""

import contextlib
import uuid
from collections.abc import AsyncGenerator

from keyvm.models.base import Page
from keyvm.models.commands import ExitEvent, HeartbeatEvent, OutputEvent, RunningSession
from keyvm.models.terminals import (
    ProcessList,
    ProcessSignal,
    Terminal,
    TerminalOutput,
    TerminalRequest,
    TerminalSize,
)
from keyvm.protocol import methods
from keyvm.protocol.messages import Request
from keyvm.workspaces.calls.access import Access
from keyvm.workspaces.calls.commands import Commands
from keyvm.workspaces.controller import WorkspaceController

# No command's id has a slash, so neither permission reaches the other's sessions.
PREFIX = "pty/"
_CLOSE_GRACE_MS = 1000


def _shown(terminal: Terminal) -> Terminal:
    return terminal.model_copy(update={"session_id": terminal.session_id.removeprefix(PREFIX)})


class Terminals:
    def __init__(self, access: Access, commands: Commands) -> None:
        self._access = access
        self._commands = commands

    async def _ask(
        self, workspace: WorkspaceController, request: Request[methods.Session], *, starts: bool = False
    ) -> Terminal:
        terminal = await self._commands.ask(
            workspace,
            request,
            lambda answer: Terminal.model_validate(answer.fields),
            lambda lost: Terminal.model_validate(lost.model_dump()),
            starts=starts,
        )
        return _shown(terminal)

    async def running(self, workspace: WorkspaceController) -> Page[RunningSession]:
        listed = await self._access.call(workspace, methods.EXEC_RUNNING({}), Page[RunningSession])
        for one in listed.data:
            one.is_terminal = one.session_id.startswith(PREFIX)
            one.session_id = one.session_id.removeprefix(PREFIX)
        return listed

    async def open(self, workspace: WorkspaceController, request: TerminalRequest) -> Terminal:
        fields = await self._commands.launch_fields(workspace, request, "pty")
        fields |= {"session_id": PREFIX + request.session_id, "stdin_open": True, "resource_hint": "light"}
        return await self._ask(workspace, methods.EXEC_START(fields), starts=True)

    async def get(self, workspace: WorkspaceController, session_id: str) -> Terminal:
        return await self._ask(workspace, methods.EXEC_GET({"session_id": PREFIX + session_id}))

    async def close(self, workspace: WorkspaceController, session_id: str) -> Terminal:
        request = methods.EXEC_CANCEL({"grace_ms": _CLOSE_GRACE_MS, "session_id": PREFIX + session_id})
        return await self._ask(workspace, request)

    async def type(
        self, workspace: WorkspaceController, session_id: str, data: bytes, key: str | None = None
    ) -> Terminal:
        fields = methods.TerminalInput(input_id=key or uuid.uuid4().hex, session_id=PREFIX + session_id)
        return await self._ask(workspace, methods.TERMINAL_TYPE(fields, data))

    async def resize(self, workspace: WorkspaceController, session_id: str, size: TerminalSize) -> Terminal:
        fields = methods.TerminalSize(rows=size.rows, cols=size.cols, session_id=PREFIX + session_id)
        return await self._ask(workspace, methods.TERMINAL_RESIZE(fields))

    async def read(
        self, workspace: WorkspaceController, session_id: str, offset: int, max_bytes: int, wait_ms: int
    ) -> TerminalOutput:
        output = await self._commands.ask(
            workspace,
            methods.TERMINAL_READ(
                {
                    "session_id": PREFIX + session_id,
                    "offset": offset,
                    "max_bytes": max_bytes,
                    "wait_ms": wait_ms,
                }
            ),
            lambda answer: TerminalOutput.model_validate(answer.fields | {"data": answer.data}),
            lambda lost: TerminalOutput(session=Terminal.model_validate(lost.model_dump()), offset=offset),
        )
        return output.model_copy(update={"session": _shown(output.session)})

    async def follow(
        self, workspace: WorkspaceController, session_id: str, offset: int, *, keeps_awake: bool
    ) -> AsyncGenerator[OutputEvent | HeartbeatEvent | Terminal]:
        """Yield a heartbeat once attached, then output, and at last the terminal, unless the link drops."""
        events = self._commands.output(workspace, PREFIX + session_id, (offset, 0), True, False)
        async with contextlib.aclosing(events):
            await anext(events)
            with contextlib.nullcontext() if keeps_awake else workspace.activity.calls.omit_one():
                yield HeartbeatEvent()
                async for event in events:
                    if isinstance(event, ExitEvent):
                        yield _shown(Terminal.model_validate(event.session.model_dump()))
                    elif isinstance(event, OutputEvent | HeartbeatEvent):
                        yield event

    async def list_processes(self, workspace: WorkspaceController) -> ProcessList:
        return await self._access.call(workspace, methods.PROCESSES_LIST({}), ProcessList)

    async def signal_process(self, workspace: WorkspaceController, pid: int, request: ProcessSignal) -> None:
        fields = methods.ProcessSignal(signal=request.signal, only_leader=request.only_leader, pid=pid)
        await self._access.send(workspace, methods.PROCESSES_SIGNAL(fields))
