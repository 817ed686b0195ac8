"""The table of sessions, and the calls that start, read and stop them."""

import asyncio
import contextlib
import itertools
import os
import time
from collections import deque
from collections.abc import Callable

from keyvm.guest.defaults import Defaults
from keyvm.guest.journal import Journal
from keyvm.guest.memory import Memory, is_heavy
from keyvm.guest.output_file import OutputFile
from keyvm.guest.process_groups import CommandGroup, total_memory
from keyvm.guest.process_table import signal_named
from keyvm.guest.session import STREAMS, Session
from keyvm.guest.system import System
from keyvm.guest.terminal import Terminal
from keyvm.guest.users import find_user
from keyvm.protocol import methods, output
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Fields, Message, RefusalError, Request, send

MAX_RUNNING = 256
MAX_REMEMBERED = 2000
_KEPT_UNPACKED = 16
_SUMMARY_CHARACTERS = 200
_LISTED_CHARACTERS = 2000
# These begin the ids of keyvm's helpers and of the commands that warm a machine up.
_OWN_PREFIXES = ("helper-", "-")
_ENDING = (
    "session_id",
    "kind",
    "state",
    "exit_code",
    "term_signal",
    "timed_out",
    "canceled",
    "out_of_memory",
)
_TIMEOUT_GRACE_MS = 1000
_CHUNK_BYTES = 256 * 1024


class Service(Session):
    def pids(self) -> list[int]:
        """Return no pids once the service has ended, since its group may then be another command's."""
        return [] if self.ended.is_set() else super().pids()


class Commands:
    def __init__(self, system: System, defaults: Defaults, memory: Memory, journal: Journal) -> None:
        self._journal = journal
        self._memory = memory
        self._processes = system.processes
        self._defaults = defaults
        self._supervisor = system.supervisor
        self._terminal = system.terminal
        self._sessions: dict[str, Session | bytes] = {}
        self._ended_ids: deque[str] = deque()
        self._ended_with_output: dict[Session, None] = {}
        self._running: dict[Session, methods.Command] = {}
        self.last_end = 0.0
        self.on_end: Callable[[], object] = lambda: None
        # Spawning enters the command's group, which would freeze the agent too while users are frozen.
        self.may_start = asyncio.Event()
        self._stored_bytes = 0
        self._output_budget = total_memory() // 16

    def _known(self, session_id: str) -> Session | None:
        found = self._sessions.get(session_id)
        return Session.unpacked(found, self._supervisor) if isinstance(found, bytes) else found

    def find(self, request: Request[methods.Session]) -> Session:
        session_id = request.fields["session_id"]
        if session := self._known(session_id):
            return session
        raise RefusalError(
            "not_found",
            "session_not_found",
            f"There is no session {session_id}.",
            f"Check the id. A workspace remembers its last {MAX_REMEMBERED} commands, until a cold boot.",
        )

    def running_commands(self) -> list[Session]:
        """Return the running sessions, except terminals and services, which mostly wait."""
        return [session for session in self._running if not isinstance(session, Terminal | Service)]

    async def start_service(self, fields: methods.Command) -> Session:
        """Start a service. Its new session replaces the last one, which has ended."""
        while not self.may_start.is_set():
            await self.may_start.wait()
        return self._launch(Service, fields, b"", heavy=False)

    async def _find_or_start(self, request: Request[methods.Command]) -> tuple[Session, bool]:
        fields = request.fields
        session_id = request.fields["session_id"]
        heavy = self._memory.is_elastic and session_id not in self._sessions and is_heavy(fields)
        growth = await self._memory.grow_fully() if heavy else None
        while not self.may_start.is_set():
            await self.may_start.wait()
        if known := self._known(session_id):
            return known, False
        if len(self._running) >= MAX_RUNNING:
            raise RefusalError(
                "conflict",
                "too_many_sessions",
                f"{MAX_RUNNING} commands and terminals are running already.",
                "Wait for one to end, or cancel one.",
            )
        session = self._launch(self._terminal if "rows" in fields else Session, fields, request.data, heavy)
        session.remark(memory_grow=growth)
        return session, True

    def _launch(self, kind: type[Session], fields: methods.Command, stdin: bytes, heavy: bool) -> Session:
        session_id = fields["session_id"]
        group = self._supervisor.take_group()
        session = self._sessions[session_id] = kind(session_id, self._supervisor, self._limit_output)
        session.remark(rows=fields.get("rows"), cols=fields.get("cols"))
        if is_listed := "rows" not in fields and not session_id.startswith(_OWN_PREFIXES):
            session.remark(command=_summary(fields["argv"]), kind="service" if kind is Service else "command")
        if "save_stdout_over" in fields:
            session.stdout_file = OutputFile(session_id, fields["save_stdout_over"])
        self._running[session] = fields
        self._memory.heavy_commands += heavy

        def on_end() -> None:
            self._memory.heavy_commands -= heavy
            if kind is Service:
                # What it left behind would hold on to its port.
                group.kill_all()
            self._supervisor.release_group(group)
            self._retire(session_id, session)
            if is_listed:
                ended = session.describe()
                self._journal.add("command.ended", **{name: ended[name] for name in _ENDING if name in ended})

        session.on_end = on_end
        self._start(session, group, fields, stdin)
        self._memory.watch()
        return session

    def _start(self, session: Session, group: CommandGroup, fields: methods.Command, stdin: bytes) -> None:
        user = find_user(fields["user"]) if "user" in fields else self._defaults.user
        if user is None:
            session.fail_to_start(f"No such user: {fields['user']}")
            return
        cwd = fields.get("cwd") or (self._defaults.folder if os.path.isdir(self._defaults.folder) else "/")
        env = {"HOME": user.home, "USER": user.name, "LOGNAME": user.name, "PWD": cwd}
        env |= self._defaults.environment(isinstance(session, Terminal)) | fields.get("env", {})
        stays_open = fields.get("stdin_open", False)
        try:
            with_stdin = stays_open or bool(stdin)
            session.start(
                self._processes, group, fields["argv"], env=env, cwd=cwd, user=user, with_stdin=with_stdin
            )
        except (OSError, ValueError, OverflowError) as error:
            session.fail_to_start(_explain(error))
            return
        session.give_input(stdin, close=not stays_open)
        # Offsets of later input count from after the bytes given at the start.
        session.stdin_offset = 0
        if "timeout_ms" in fields:
            grace_ms = fields.get("kill_grace_ms", _TIMEOUT_GRACE_MS)
            session.set_deadline(fields["timeout_ms"] / 1000, grace_ms / 1000)

    def _retire(self, session_id: str, session: Session) -> None:
        del self._running[session]
        self._ended_with_output[session] = None
        # A service that keeps failing must not keep the workspace awake.
        if not isinstance(session, Service):
            self.last_end = time.monotonic()
            self._ended_ids.append(session_id)
            if len(self._ended_ids) > _KEPT_UNPACKED:
                self._pack(self._ended_ids[-_KEPT_UNPACKED - 1])
        self.on_end()
        if len(self._ended_ids) > MAX_REMEMBERED:
            del self._sessions[self._ended_ids.popleft()]
        if len(self._ended_with_output) > MAX_REMEMBERED:
            self._drop_oldest_output()

    def _pack(self, session_id: str) -> None:
        """Shrink an ended session, since all that are remembered go into every memory image."""
        if isinstance(session := self._sessions[session_id], Session) and (packed := session.packed()):
            self._sessions[session_id] = packed
            if session in self._ended_with_output:
                del self._ended_with_output[session]
                self._stored_bytes -= sum(stream.stored for stream in session.outputs.values())
            # The callback refers to the session, which would then wait for the garbage collector.
            session.on_end = None

    def _drop_oldest_output(self) -> None:
        del self._ended_with_output[oldest := next(iter(self._ended_with_output))]
        self._trim(oldest, 0, 0)

    def _limit_output(self, session: Session, added: int) -> None:
        self._stored_bytes += added
        self._trim(session, output.HEAD_BYTES, output.TAIL_BYTES)
        while self._stored_bytes > self._output_budget and self._ended_with_output:
            self._drop_oldest_output()
        if self._stored_bytes > self._output_budget:
            self._trim(session, output.LEAST_BYTES, output.LEAST_BYTES)

    def _trim(self, session: Session, head: int, tail: int) -> None:
        for name, stream in session.outputs.items():
            self._stored_bytes -= stream.stored
            stream.trim(head, tail, session.slowest_follower(name))
            # A forgotten session's follower may still hold bytes, which leave with the session.
            self._stored_bytes += stream.stored if head or tail else 0

    async def start(self, request: Request[methods.Command], _: Stream) -> Message:
        session, created = await self._find_or_start(request)
        return Message(session.describe() | {"created": created})

    async def get(self, request: Request[methods.Session], _: Stream) -> Message:
        return Message(self.find(request).describe())

    async def run(self, request: Request[methods.Run], _: Stream) -> Message:
        session, created = await self._find_or_start(request)
        await _wait_for_end(session, request.fields["wait_ms"])
        limit = request.fields["max_output_bytes"]
        parts = [part for name in STREAMS for part in session.outputs[name].excerpt(limit)]
        fields = {"session": session.describe() | {"created": created}, "sizes": list(map(len, parts))}
        return Message(fields, b"".join(parts))

    async def read(self, request: Request[methods.ReadOutput], _: Stream) -> Message:
        session = self.find(request)
        limit = request.fields["max_bytes"]
        await _wait_for_end(session, request.fields["wait_ms"])
        offsets = []
        parts = []
        asked = request.fields["stdout_offset"], request.fields["stderr_offset"]
        for wanted, stream in zip(asked, session.outputs.values(), strict=True):
            offset, data = stream.read_end(limit) if wanted is None else stream.read(wanted, limit)
            offsets.append(offset)
            parts.append(data)
        fields = {"session": session.describe(), "offsets": offsets, "sizes": list(map(len, parts))}
        return Message(fields, b"".join(parts))

    async def start_and_follow(self, request: Request[methods.StartAndFollow], stream: Stream) -> Message:
        session, created = await self._find_or_start(request)
        return await self._follow(session, created, request.fields, stream)

    async def follow(self, request: Request[methods.Follow], stream: Stream) -> Message:
        return await self._follow(self.find(request), False, request.fields, stream)

    async def _follow(
        self, session: Session, created: bool, fields: methods.Follow, stream: Stream
    ) -> Message:
        """Send the session, then its output in chunks, and then the session again."""
        offsets = {"stdout": fields.get("stdout_offset", 0), "stderr": fields.get("stderr_offset", 0)}
        session.followers.append(offsets)
        try:
            await send(stream, {"session": session.describe() | {"created": created}})
            while True:
                session.changed.clear()
                snapshot = session.describe()
                await _send_output(session, offsets, snapshot, stream)
                if snapshot["state"] != "running" or not fields["follow"]:
                    return Message({"session": snapshot})
                if session.describe() == snapshot:
                    await session.changed.wait()
        except asyncio.CancelledError:
            if fields.get("cancel_if_cut") and stream.closed_by_peer:
                session.stop("canceled", _TIMEOUT_GRACE_MS / 1000)
            raise
        finally:
            session.followers[:] = [other for other in session.followers if other is not offsets]
            session.resume_reading()

    async def write_stdin(self, request: Request[methods.WriteStdin], _: Stream) -> Message:
        session = self.find(request)
        offset = request.fields["offset"]
        if offset > session.stdin_offset:
            raise RefusalError(
                "conflict",
                "stdin_offset_mismatch",
                f"The command has received {session.stdin_offset} bytes, not {offset}.",
                "Send again from details.offset.",
                offset=session.stdin_offset,
            )
        unseen = request.data[session.stdin_offset - offset :]
        if session.takes_input:
            session.offer_input(unseen, request.fields["close"])
        elif unseen:
            raise RefusalError(
                "conflict",
                "stdin_closed",
                "The command's standard input is closed.",
                "Start it with stdin_open, and write before it ends.",
            )
        return Message({"offset": session.stdin_offset})

    async def cancel(self, request: Request[methods.Cancel], _: Stream) -> Message:
        session = self.find(request)
        grace_ms = request.fields["grace_ms"]
        session.stop("canceled", grace_ms / 1000)
        await _wait_for_end(session, grace_ms + 5000)
        return Message(session.describe())

    async def send_signal(self, request: Request[methods.Signal], _: Stream) -> Message:
        session = self.find(request)
        session.send_signal(signal_named(request.fields["signal"]))
        return Message(session.describe())

    async def list_ids(self, _: object, __: Stream) -> Message:
        return Message({"ids": list(self._sessions)})

    async def list_sessions(self, request: Request[methods.Limit], _: Stream) -> Message:
        """List all that run, and the latest others up to the limit, newest first."""
        latest = itertools.islice(reversed(self._sessions), request.fields["limit"])
        services = (name for name in self._sessions if name.startswith("service-"))
        sessions = [*filter(None, map(self._known, [*latest, *services])), *self._running]
        listed = {fields["session_id"]: fields for one in sessions if "kind" in (fields := one.describe())}
        return Message({"data": sorted(listed.values(), key=lambda fields: -fields["created_at"])})

    async def list_running(self, _: object, __: Stream) -> Message:
        listed = [
            session.describe()
            | {
                "argv": _shortened(fields["argv"]),
                "cwd": fields.get("cwd"),
                "stdin_offset": session.stdin_offset,
            }
            for session, fields in self._running.items()
            if not isinstance(session, Service) and not fields["session_id"].startswith(_OWN_PREFIXES)
        ]
        return Message({"data": listed})


def _shortened(argv: list[str]) -> list[str]:
    return "\0".join(argv)[:_LISTED_CHARACTERS].split("\0")


def _summary(argv: list[str]) -> str:
    is_script = len(argv) == 3 and argv[:2] in (["bash", "-c"], ["bash", "-lc"])
    text = argv[2].removeprefix("set -e; ") if is_script else " ".join(argv)
    return text if len(text) <= _SUMMARY_CHARACTERS else f"{text[:_SUMMARY_CHARACTERS]}…"


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.strerror}: {error.filename}"
    return str(error)


async def _wait_for_end(session: Session, wait_ms: int) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(wait_ms / 1000):
            await session.ended.wait()


async def _send_output(session: Session, offsets: dict[str, int], until: Fields, stream: Stream) -> None:
    for name, kept in session.outputs.items():
        while offsets[name] < until[f"{name}_size"]:
            offset, data = kept.read(offsets[name], _CHUNK_BYTES)
            await send(stream, {"stream": name, "offset": offset}, data)
            offsets[name] = offset + len(data)
            session.resume_reading()
