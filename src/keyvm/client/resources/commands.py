"""Commands in a workspace."""

import math
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, TypedDict, Unpack
from urllib.parse import quote

import anyio

from keyvm.client.connection.cell import Cell
from keyvm.client.connection.wire import Exchange, RefusedError, checked, milliseconds, parse
from keyvm.client.operations import read_wait_ms, seconds_left
from keyvm.client.output_stream import Follower
from keyvm.common.errors import KeyvmError
from keyvm.models.base import Page
from keyvm.models.commands import (
    CancelRequest,
    Excerpt,
    ExecRequest,
    ListedCommand,
    OutputEvent,
    ReadReply,
    RunningSession,
    RunReply,
    RunRequest,
    Session,
    SignalRequest,
    StdinReply,
    StdinRequest,
)

_STDIN_FRAME_BYTES = 65_536
_FULL_STDIN_SECONDS = 0.05
# A command is killed this long before the caller's deadline, so that its output can still come back.
_OUTPUT_MARGIN_SECONDS = 2
_ABANDON_SECONDS = 3
_ABANDON_GRACE_MS = 500

Command = str | Sequence[str]
"""Text for `bash -lc`, or a program and its arguments."""


class CommandOptions(TypedDict, total=False):
    cwd: str | None
    env: Mapping[str, str] | None
    user: str | None
    timeout: float | None
    resource_hint: str | None
    save_stdout_over: int | None
    secret_refs: Sequence[str] | None
    burst: str | None
    burst_vcpus: int | None
    burst_memory_mib: int | None


@dataclass(frozen=True)
class Completed:
    """A command that has ended. Of output over the limit, the start and the end are kept."""

    session: Session
    stdout_excerpt: Excerpt
    stderr_excerpt: Excerpt
    notices: list[str] = field(default_factory=list)
    """The daemon's notices, such as that a host was denied. Each is given once."""

    @property
    def exit_code(self) -> int | None:
        """The exit code: -1 after a signal, or None if it never started or was lost (`session.error`)."""
        return self.session.exit_code

    @property
    def stdout(self) -> str:
        return _as_text(self.stdout_excerpt)

    @property
    def stderr(self) -> str:
        return _as_text(self.stderr_excerpt)


def _as_text(excerpt: Excerpt) -> str:
    gap = f"\n[{excerpt.omitted_bytes} bytes omitted]\n" if excerpt.omitted_bytes else ""
    return (excerpt.head + gap.encode() + excerpt.tail).decode(errors="replace")


def argv_of(command: Command) -> list[str]:
    return ["bash", "-lc", command] if isinstance(command, str) else list(command)


def _request(
    model: type[ExecRequest],
    command: Command,
    options: CommandOptions,
    session_id: str | None = None,
    **more: object,
) -> dict[str, Any]:
    fields = {name: value for name, value in options.items() if name != "timeout"}
    return checked(
        model,
        session_id=session_id or uuid.uuid4().hex,
        argv=argv_of(command),
        timeout_ms=milliseconds(options.get("timeout")),
        **fields,
        **more,
    )


def _fit_into_deadline(body: dict[str, Any]) -> None:
    left = seconds_left()
    if 0 < left < 86_400 and body.get("burst") != "always":
        margin = min(_OUTPUT_MARGIN_SECONDS, left / 2)
        body["timeout_ms"] = min(body.get("timeout_ms", math.inf), math.ceil((left - margin) * 1000))
        body["kill_grace_ms"] = milliseconds(margin / 2)


def _unless_burst_failed(session: Session) -> Session:
    if session.burst and session.burst.error:
        raise RefusedError.from_detail(session.burst.error, 409)
    return session


def _path(session_id: str) -> str:
    return f"/exec/{quote(session_id, safe='')}"


def _in_thread(on_output: Callable[[OutputEvent], object]) -> Callable[[OutputEvent], Awaitable[object]]:
    return lambda event: anyio.to_thread.run_sync(on_output, event, abandon_on_cancel=True)


class AsyncCommands:
    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    async def run(
        self,
        command: Command,
        *,
        stdin: bytes | None = None,
        max_output_bytes: int = 1 << 20,
        session_id: str | None = None,
        **options: Unpack[CommandOptions],
    ) -> Completed:
        """Run a command to its end. If the call is cancelled, so is the command.

        Within an anyio deadline, the command's time limit is lowered so that its output still comes back.
        With `burst="always"` it runs on a larger copy and is never cancelled.
        """
        body = _request(
            RunRequest, command, options, session_id, stdin=stdin, max_output_bytes=max_output_bytes
        )
        exchange = Exchange("POST", "/exec/run", body=body, before_attempt=lambda: _fit_into_deadline(body))
        notices = list[str]()
        is_burst = options.get("burst") == "always"
        async with nullcontext() if is_burst else self._cancelled_if_abandoned(body["session_id"]):
            while (reply := parse(RunReply, await self._cell.send(exchange))).session.active:
                exchange.may_have_arrived = True
                notices += reply.notices
        return Completed(
            _unless_burst_failed(reply.session),
            reply.stdout,
            reply.stderr,
            list(dict.fromkeys(notices + reply.notices)),
        )

    async def stream(
        self,
        command: Command,
        on_output: Callable[[OutputEvent], object],
        *,
        stdin: Iterable[bytes] | None = None,
        session_id: str | None = None,
        **options: Unpack[CommandOptions],
    ) -> Session:
        """Run a command to its end and pass on its output as it comes. Cancelling the call ends the command.

        `on_output` and `stdin` may block: they are used from worker threads.
        """
        body = _request(ExecRequest, command, options, session_id, stdin_open=stdin is not None)
        session_id = body["session_id"]
        follower = Follower(self._cell, _path(session_id), _in_thread(on_output))

        async def feed(chunks: Iterable[bytes]) -> None:
            await follower.attached.wait()
            await self._feed(session_id, chunks)

        async with self._cancelled_if_abandoned(session_id):
            try:
                async with anyio.create_task_group() as tasks:
                    if stdin is not None:
                        tasks.start_soon(feed, stdin)
                    session = await follower.follow(start=body)
                    tasks.cancel_scope.cancel()
            except ExceptionGroup as group:
                raise group.exceptions[0] from None
        return _unless_burst_failed(session)

    async def start(
        self,
        command: Command,
        *,
        stdin: bytes | None = None,
        stdin_open: bool = False,
        session_id: str | None = None,
        **options: Unpack[CommandOptions],
    ) -> Session:
        """Start a command in the background. It keeps the workspace awake until it ends.

        With the `session_id` of an earlier command, this finds that one instead.
        """
        body = _request(ExecRequest, command, options, session_id, stdin=stdin, stdin_open=stdin_open)
        return await self._cell.call(Session, "POST", "/exec", body=body)

    async def list(self) -> Sequence[ListedCommand]:
        """Return the services, and the running and the latest commands, newest first. That is no use."""
        return (await self._cell.call(Page[ListedCommand], "GET", "/exec")).data

    async def running(self) -> Sequence[RunningSession]:
        """List the commands and terminals that run, oldest first."""
        return (await self._cell.call(Page[RunningSession], "GET", "/sessions")).data

    async def get(self, session_id: str) -> Session:
        return await self._cell.call(Session, "GET", _path(session_id))

    async def read(
        self,
        session_id: str,
        *,
        stdout_offset: int | None = None,
        stderr_offset: int | None = None,
        max_bytes: int = 65_536,
        wait: float = 0,
        if_awake: bool = False,
    ) -> ReadReply:
        """Read output from each offset, or else its end. Wait up to `wait` s (at most 60) for the exit.

        With `if_awake`, the workspace is left to park, and then this raises `workspace_asleep`.
        """
        offsets = {
            "stdout_offset": stdout_offset,
            "stderr_offset": stderr_offset,
            "if_awake": if_awake or None,
        }
        query = {"max_bytes": max_bytes} | {
            name: value for name, value in offsets.items() if value is not None
        }

        def fit_wait_into_deadline() -> None:
            query["wait_ms"] = read_wait_ms(wait)

        exchange = Exchange("GET", f"{_path(session_id)}/read", query, before_attempt=fit_wait_into_deadline)
        return parse(ReadReply, await self._cell.send(exchange))

    async def follow(
        self,
        session_id: str,
        on_output: Callable[[OutputEvent], object],
        *,
        stdout_offset: int = 0,
        stderr_offset: int = 0,
    ) -> Session:
        """Pass on the output of a command that was started earlier, until it ends."""
        deliver = _in_thread(on_output)
        return await Follower(self._cell, _path(session_id), deliver, stdout_offset, stderr_offset).follow()

    async def write_stdin(self, session_id: str, data: bytes, *, offset: int, close: bool = False) -> int:
        """Write input to a command started with `stdin_open`, and return the offset for the next write."""
        start = offset
        end = offset + len(data)
        while True:
            frame = data[offset - start : offset - start + _STDIN_FRAME_BYTES]
            frame_end = offset + len(frame)
            body = checked(StdinRequest, data=frame, offset=offset, close=close and frame_end >= end)
            exchange = Exchange("POST", f"{_path(session_id)}/stdin", body=body)
            offset = parse(StdinReply, await self._cell.send(exchange)).offset
            if offset >= end:
                return offset
            if offset < frame_end:
                await anyio.sleep(_FULL_STDIN_SECONDS)

    async def cancel(self, session_id: str, *, grace: float = 5) -> Session:
        """End the command's process tree: SIGTERM, then SIGKILL after `grace` seconds."""
        # On the wire, 0 asks for the default.
        body = checked(CancelRequest, grace_ms=milliseconds(grace) or 1)
        return await self._cell.call(Session, "POST", f"{_path(session_id)}/cancel", body=body)

    async def signal(self, session_id: str, name: str) -> Session:
        body = checked(SignalRequest, signal=name)
        exchange = Exchange("POST", f"{_path(session_id)}/signal", body=body, repeatable=False)
        return parse(Session, await self._cell.send(exchange))

    async def _feed(self, session_id: str, chunks: Iterable[bytes]) -> None:
        offset = 0
        source = iter(chunks)

        def take() -> bytes | None:
            return next(source, None)

        try:
            while (chunk := await anyio.to_thread.run_sync(take, abandon_on_cancel=True)) is not None:
                offset = await self.write_stdin(session_id, chunk, offset=offset)
            await self.write_stdin(session_id, b"", offset=offset, close=True)
        except KeyvmError as error:
            # As in a pipeline, a command may stop reading.
            if error.reason != "stdin_closed":
                raise

    @asynccontextmanager
    async def _cancelled_if_abandoned(self, session_id: str) -> AsyncIterator[None]:
        try:
            yield
        except KeyvmError:
            raise
        except BaseException:
            with anyio.move_on_after(_ABANDON_SECONDS, shield=True), suppress(KeyvmError):
                await self._abandon(session_id)
            raise

    async def _abandon(self, session_id: str) -> None:
        exchange = Exchange("POST", f"{_path(session_id)}/cancel", body={"grace_ms": _ABANDON_GRACE_MS})
        # The cancel can overtake the request that starts the command.
        for delay in (0, 0.1, 0.5):
            await anyio.sleep(delay)
            try:
                await self._cell.send(exchange, wake=False)
                return
            except KeyvmError as error:
                if error.reason != "session_not_found":
                    raise
