"""Exec sessions, from the host's side. Their state is in the guest."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, Callable
from typing import Annotated, Literal, TypeVar, cast

from pydantic import BaseModel, Field

from keyvm.common.errors import KeyvmError
from keyvm.models.commands import (
    Excerpt,
    ExecRequest,
    ExitEvent,
    HeartbeatEvent,
    Launch,
    OutputEvent,
    ReadReply,
    RunReply,
    RunRequest,
    Session,
    Slice,
    StdinReply,
    StdinRequest,
    StreamName,
)
from keyvm.models.files import FileInfo
from keyvm.models.secrets import Tool
from keyvm.protocol import methods
from keyvm.protocol.frames import ProtocolError
from keyvm.protocol.link import LinkDownError, Stream
from keyvm.protocol.messages import Message, Request
from keyvm.protocol.paths import resolve
from keyvm.runtimes.connection import AgentConnection, receive_answer
from keyvm.workspaces.backend import Backend
from keyvm.workspaces.calls.access import ANSWER_SECONDS, Access, peek, seconds_waited
from keyvm.workspaces.calls.explanations import explain_failure
from keyvm.workspaces.config import mounts
from keyvm.workspaces.config.environment import Environment
from keyvm.workspaces.controller import WorkspaceController

T = TypeVar("T")
Event = Session | OutputEvent | HeartbeatEvent | ExitEvent
_HEARTBEAT_SECONDS = 15
_DEFAULT_GRACE_MS = 5000
_ATTACH_ATTEMPTS = 10
_OFFSETS: dict[StreamName, Literal["stdout_offset", "stderr_offset"]] = {
    "stdout": "stdout_offset",
    "stderr": "stderr_offset",
}
_NOT_FOR_THE_GUEST = {"stdin", "secret_refs", "burst", "burst_vcpus", "burst_memory_mib"}


class _Output(BaseModel):
    session: Session
    sizes: list[Annotated[int, Field(ge=0)]] = []
    offsets: list[int] = []

    def split(self, data: bytes, count: int) -> list[bytes]:
        if len(self.sizes) != count or sum(self.sizes) != len(data):
            raise ProtocolError("output that does not match its sizes")
        return [data[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(self.sizes)])]


class Commands:
    def __init__(self, access: Access, environment: Environment, backend: Backend) -> None:
        self._backend = backend
        self._access = access
        self._environment = environment

    def start_fields(
        self, workspace: WorkspaceController, request: Launch, tool: Tool | None = "exec"
    ) -> methods.Command:
        """Return the request that starts a command. Without a tool, the command gets no secret."""
        fields = cast(methods.Command, request.model_dump(exclude=_NOT_FOR_THE_GUEST, exclude_none=True))
        if tool:
            fields["env"] = self._environment.variables(workspace, tool, request)
        return fields

    async def launch_fields(
        self, workspace: WorkspaceController, request: Launch, tool: Tool | None = "exec"
    ) -> methods.Command:
        """Return `start_fields`, with the active agent accounts' variables beneath all others."""
        fields = self.start_fields(workspace, request, tool)
        if "cwd" in fields and not fields["cwd"].startswith("/"):
            # It starts from the user's home, as a file's path does, and only the guest knows where that is.
            home = await self._access.call(
                workspace, methods.FILES_STAT({"path": ".", "revision": False}), FileInfo
            )
            fields["cwd"] = resolve(fields["cwd"], home.path)
        if tool:
            fields["env"] = await self._environment.of_accounts(workspace) | fields["env"]
        return fields

    async def _note_start(self, workspace: WorkspaceController, session_id: str) -> None:
        workspace.sessions.note(session_id)
        await self._backend.note_command(workspace, session_id)

    async def ask(
        self,
        workspace: WorkspaceController,
        request: Request[methods.Session],
        parse: Callable[[Message], T],
        if_lost: Callable[[Session], T],
        *,
        starts: bool = False,
    ) -> T:
        """Ask about a session, unless it is lost. `starts` says that the call may start its command."""
        session_id = request.fields["session_id"]

        async def question(agent: AgentConnection) -> T:
            if lost := workspace.sessions.if_lost(session_id):
                return if_lost(lost)
            if starts:
                await self._note_start(workspace, session_id)
            return parse(await agent.call(request))

        try:
            return await self._access.ask(workspace, question, waits=seconds_waited(request))
        except KeyvmError as error:
            if error.code == "workspace_not_running" and (lost := workspace.sessions.if_lost(session_id)):
                return if_lost(lost)
            raise

    async def _ask_for_session(
        self, workspace: WorkspaceController, request: Request[methods.Session], *, starts: bool = False
    ) -> Session:
        def parse(answer: Message) -> Session:
            return Session.model_validate(answer.fields)

        return await self.ask(workspace, request, parse, lambda lost: lost, starts=starts)

    async def start(self, workspace: WorkspaceController, request: ExecRequest) -> Session:
        start = methods.EXEC_START(await self.launch_fields(workspace, request), request.stdin or b"")
        return await self._ask_for_session(workspace, start, starts=True)

    async def get(self, workspace: WorkspaceController, session_id: str) -> Session:
        return await self._ask_for_session(workspace, methods.EXEC_GET({"session_id": session_id}))

    async def cancel(self, workspace: WorkspaceController, session_id: str, grace_ms: int) -> Session:
        cancel = methods.EXEC_CANCEL({"session_id": session_id, "grace_ms": grace_ms or _DEFAULT_GRACE_MS})
        return await self._ask_for_session(workspace, cancel)

    async def signal(self, workspace: WorkspaceController, session_id: str, signal: str) -> Session:
        return await self._ask_for_session(
            workspace, methods.EXEC_SIGNAL({"session_id": session_id, "signal": signal})
        )

    async def write_stdin(
        self, workspace: WorkspaceController, session_id: str, request: StdinRequest
    ) -> StdinReply:
        def parse(answer: Message) -> StdinReply:
            return StdinReply.model_validate(answer.fields)

        def refuse(lost: Session) -> StdinReply:
            raise KeyvmError("conflict", str(lost.error), reason="stdin_closed", hint="Start it again.")

        fields: methods.WriteStdin = {
            "session_id": session_id,
            "offset": request.offset,
            "close": request.close,
        }
        return await self.ask(workspace, methods.EXEC_STDIN(fields, request.data), parse, refuse)

    async def run(
        self, workspace: WorkspaceController, request: RunRequest, tool: Tool | None = "exec"
    ) -> RunReply:
        def parse(answer: Message) -> RunReply:
            output = _Output.model_validate(answer.fields)
            parts = output.split(answer.data, 4)
            session = output.session
            stdout, stderr = (
                Excerpt(head=head, tail=tail, omitted_bytes=size - len(head) - len(tail))
                for head, tail, size in zip(
                    parts[::2], parts[1::2], (session.stdout_size, session.stderr_size), strict=True
                )
            )
            notices = mounts.take_notices(workspace) + explain_failure(workspace, session, answer.data)
            return RunReply(session=session, stdout=stdout, stderr=stderr, notices=notices)

        def if_lost(lost: Session) -> RunReply:
            return RunReply(session=lost, stdout=Excerpt(), stderr=Excerpt())

        fields = cast(methods.Run, await self.launch_fields(workspace, request, tool))
        run = methods.EXEC_RUN(fields, request.stdin or b"")
        return await self.ask(workspace, run, parse, if_lost, starts=True)

    async def read(
        self,
        workspace: WorkspaceController,
        session_id: str,
        offsets: tuple[int | None, int | None],
        max_bytes: int,
        wait_ms: int,
        if_awake: bool = False,
    ) -> ReadReply:
        def parse(answer: Message) -> ReadReply:
            output = _Output.model_validate(answer.fields)
            if len(output.offsets) != 2:
                raise ProtocolError("output without offsets")
            stdout, stderr = (
                Slice(offset=offset, data=data)
                for offset, data in zip(output.offsets, output.split(answer.data, 2), strict=True)
            )
            reply = ReadReply(session=output.session, stdout=stdout, stderr=stderr)
            # Notices are for whoever works in the workspace, and are given only once.
            if not if_awake:
                reply.notices = mounts.take_notices(workspace) + explain_failure(
                    workspace, output.session, answer.data
                )
            return reply

        def if_lost(lost: Session) -> ReadReply:
            stdout, stderr = (Slice(offset=offset or 0, data=b"") for offset in offsets)
            return ReadReply(session=lost, stdout=stdout, stderr=stderr)

        fields: methods.ReadOutput = {
            "session_id": session_id,
            "stdout_offset": offsets[0],
            "stderr_offset": offsets[1],
            "max_bytes": max_bytes,
            "wait_ms": wait_ms,
        }
        if not if_awake or workspace.sessions.if_lost(session_id):
            return await self.ask(workspace, methods.EXEC_READ(fields), parse, if_lost)
        if reply := await peek(workspace, methods.EXEC_READ(fields), parse):
            return reply
        message = "The workspace is not awake, so its commands write nothing."
        raise KeyvmError(
            "conflict", message, reason="workspace_asleep", hint="Ask again later.", retryable=True
        )

    async def start_and_follow(
        self, workspace: WorkspaceController, request: ExecRequest
    ) -> AsyncGenerator[Event]:
        fields = cast(methods.StartAndFollow, await self.launch_fields(workspace, request))
        fields["follow"] = True
        return self._events(workspace, fields, request.stdin or b"", starts=True)

    async def run_to_end(
        self,
        workspace: WorkspaceController,
        request: ExecRequest,
        on_output: Callable[[StreamName, bytes], object],
    ) -> Session:
        """Run a command for the daemon. Its time limit also holds against an agent that ignores it."""
        fields = cast(methods.StartAndFollow, await self.launch_fields(workspace, request))
        fields["follow"] = True
        seconds = ((request.timeout_ms or 0) + (request.kill_grace_ms or 0)) / 1000 + ANSWER_SECONDS
        async with asyncio.timeout(seconds):
            for _ in range(_ATTACH_ATTEMPTS):
                with contextlib.suppress(LinkDownError):
                    async with contextlib.aclosing(
                        self._events(workspace, fields, request.stdin or b"", starts=True)
                    ) as events:
                        async for event in events:
                            if isinstance(event, ExitEvent):
                                return event.session
                            if isinstance(event, OutputEvent):
                                fields[_OFFSETS[event.stream]] = event.offset + len(event.data)
                                on_output(event.stream, event.data)
        raise LinkDownError

    def output(
        self,
        workspace: WorkspaceController,
        session_id: str,
        offsets: tuple[int, int],
        follow: bool,
        cancel_if_cut: bool,
    ) -> AsyncGenerator[Event]:
        fields: methods.Follow = {
            "session_id": session_id,
            "stdout_offset": offsets[0],
            "stderr_offset": offsets[1],
            "follow": follow,
            "cancel_if_cut": cancel_if_cut,
        }
        return self._events(workspace, fields)

    async def _events(
        self,
        workspace: WorkspaceController,
        fields: methods.Follow,
        data: bytes = b"",
        *,
        starts: bool = False,
    ) -> AsyncGenerator[Event]:
        """Yield the session and its events. If the link drops they end, and the client asks again."""
        session_id = fields["session_id"]
        begun = False
        try:
            async with self._access.agent(workspace) as agent:
                if lost := workspace.sessions.if_lost(session_id):
                    yield lost
                    yield ExitEvent(session=lost)
                    return
                if starts:
                    await self._note_start(workspace, session_id)
                async with agent.open_call(methods.EXEC_OUTPUT(fields, data)) as stream:
                    async with asyncio.timeout(ANSWER_SECONDS):
                        first = _Output.model_validate((await receive_answer(stream)).fields)
                    begun = True
                    yield first.session
                    async with contextlib.aclosing(_read_events(stream)) as events:
                        async for event in events:
                            yield event
        except LinkDownError:
            if not begun:
                raise


async def _read_events(stream: Stream) -> AsyncGenerator[Event]:
    while True:
        while not await stream.wait_readable(_HEARTBEAT_SECONDS):
            yield HeartbeatEvent()
        async with asyncio.timeout(ANSWER_SECONDS):
            message = await receive_answer(stream)
        if "session" in message.fields:
            session = _Output.model_validate(message.fields).session
            if not session.active:
                yield ExitEvent(session=session)
            return
        yield OutputEvent.model_validate(message.fields | {"data": message.data})
