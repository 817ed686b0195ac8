"""One command: its process tree, pipes, deadline and result. It outlives any link."""

import asyncio
import contextlib
import fcntl
import marshal
import os
import signal
import time
from collections.abc import Callable

from keyvm.guest.output_file import OutputFile
from keyvm.guest.process_groups import CommandGroup, Supervisor
from keyvm.guest.processes import Processes
from keyvm.guest.timeouts import Timeout
from keyvm.guest.users import User
from keyvm.protocol.messages import Fields
from keyvm.protocol.output import Output

STREAMS = ("stdout", "stderr")
_READ_BYTES = 256 * 1024
# A follower this far behind holds the command back, as a pipe's reader would.
_FOLLOWER_LAG_BYTES = 1 << 20
# Output may trail the exit by this long when a child still holds a pipe, as in `> >(tee log)`.
_TRAILING_SECONDS = 0.4
_STDIN_BACKLOG_BYTES = 1 << 20
_PACKED_OUTPUT_BYTES = 2048
_UNVERIFIED_SECONDS = 30
_PENDING = "Its end is pending: it was killed, but the kernel still holds a process of it."
_UNVERIFIED = f"Its end is unverified: the kernel has held a killed process for over {_UNVERIFIED_SECONDS} s."


class Session:
    _STOP_SIGNAL = signal.SIGTERM

    def __init__(
        self, session_id: str, supervisor: Supervisor, on_output: Callable[["Session", int], object]
    ) -> None:
        self.outputs = {name: Output() for name in STREAMS}
        self.stdout_file: OutputFile | None = None
        self.followers: list[dict[str, int]] = []
        self.ended = asyncio.Event()
        self.changed = asyncio.Event()
        self.on_end: Callable[[], object] | None = None
        self._fields: Fields = {"session_id": session_id, "state": "running", "created_at": time.time()}
        self._supervisor = supervisor
        self._on_output = on_output
        self._loop = asyncio.get_running_loop()
        self._pipes: dict[str, int] = {}
        self._paused: set[str] = set()
        self._timers: list[asyncio.TimerHandle] = []
        self._timeout: Timeout | None = None
        self._exit_code: int | None = None
        self._stopping = False
        self._killed_at = 0.0
        self._stdin: int | None = None
        self._stdin_backlog = bytearray()
        self._stdin_closing = False
        self.stdin_offset = 0

    def packed(self) -> bytes | None:
        """Return an ended command in a tenth of the memory, unless it is still in use or has much output."""
        is_in_use = self._pipes or self.followers or type(self) is not Session
        if is_in_use or sum(output.stored for output in self.outputs.values()) > _PACKED_OUTPUT_BYTES:
            return None
        return marshal.dumps((self.describe(), [(*one.parts, one.size) for one in self.outputs.values()]))

    @classmethod
    def unpacked(cls, packed: bytes, supervisor: Supervisor) -> "Session":
        fields, outputs = marshal.loads(packed)
        session = cls(fields["session_id"], supervisor, lambda *_: None)
        session.outputs = {name: Output.of(*parts) for name, parts in zip(STREAMS, outputs, strict=True)}
        session._finish({})
        session._fields = fields
        return session

    def describe(self) -> Fields:
        fields = self._fields | {f"{name}_size": output.size for name, output in self.outputs.items()}
        if self._killed_at and not self.ended.is_set() and (held := time.monotonic() - self._killed_at) > 1:
            fields["error"] = _UNVERIFIED if held > _UNVERIFIED_SECONDS else _PENDING
        if self.stdout_file and self.stdout_file.size:
            fields["stdout_file"] = {"path": self.stdout_file.path, "size": self.stdout_file.size}
        return fields

    def start(
        self,
        processes: Processes,
        group: CommandGroup,
        argv: list[str],
        *,
        env: dict[str, str],
        cwd: str,
        user: User,
        with_stdin: bool,
    ) -> None:
        """Start the command in the group, or raise OSError."""
        self._group = group
        self._memory_kills = self._supervisor.count_memory_kills()
        with contextlib.ExitStack() as child_ends:
            stdio = self._open_stdio(user, with_stdin, child_ends)
            with group.entered():
                self._pid = processes.spawn(
                    argv, env=env, cwd=cwd, user=user, stdio=stdio, on_exit=self._on_exit
                )
        self._fields |= {"pid": self._pid, "started_at": time.time()}

    def pids(self) -> list[int]:
        return self._group.pids()

    def remark(self, **fields: object) -> None:
        self._fields |= fields

    def _open_stdio(
        self, user: User, with_stdin: bool, child_ends: contextlib.ExitStack
    ) -> tuple[int, int, int] | str:
        if with_stdin:
            stdin, self._stdin = os.pipe()
            os.set_blocking(self._stdin, False)
            os.fchown(stdin, user.uid, user.gid)
        else:
            stdin = os.open(os.devnull, os.O_RDONLY)
        child_ends.callback(os.close, stdin)
        stdout, stderr = (self._open_output(name, user, child_ends) for name in STREAMS)
        return stdin, stdout, stderr

    def _open_output(self, name: str, user: User, child_ends: contextlib.ExitStack) -> int:
        ours, theirs = os.pipe()
        child_ends.callback(os.close, theirs)
        # Opening /dev/stderr opens the pipe again, which needs permission.
        os.fchown(theirs, user.uid, user.gid)
        os.set_blocking(ours, False)
        self._pipes[name] = ours
        self._loop.add_reader(ours, self._read, name)
        return theirs

    def fail_to_start(self, error: str) -> None:
        self._finish({"state": "failed_to_start", "error": error})

    def _read(self, name: str) -> bool:
        pipe = self._pipes[name]
        try:
            data = os.read(pipe, _READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            # This is how a terminal says that nobody has it open.
            data = b""
        if not data:
            self._loop.remove_reader(pipe)
            os.close(self._pipes.pop(name))
            self._finish_if_over()
        # Children that outlive the command are still read, so that they neither block nor get SIGPIPE.
        elif not self.ended.is_set():
            self._store(name, data)
        return bool(data)

    def _store(self, name: str, data: bytes) -> None:
        output = self.outputs[name]
        if output.size < _READ_BYTES <= output.size + len(data):
            self._widen(name)
        output.append(data)
        if self.stdout_file and name == "stdout":
            self.stdout_file.append(data)
        self._on_output(self, len(data))
        self.changed.set()
        if self._is_follower_behind(name):
            self._paused.add(name)
            self._loop.remove_reader(self._pipes[name])

    def _widen(self, name: str) -> None:
        fcntl.fcntl(self._pipes[name], fcntl.F_SETPIPE_SZ, max(_READ_BYTES, self._pipe_size(name)))

    def _pipe_size(self, name: str) -> int:
        return fcntl.fcntl(self._pipes[name], fcntl.F_GETPIPE_SZ)

    def slowest_follower(self, name: str) -> int | None:
        return min((offsets[name] for offsets in self.followers), default=None)

    def _is_follower_behind(self, name: str) -> bool:
        slowest = self.slowest_follower(name)
        return slowest is not None and self.outputs[name].size - slowest > _FOLLOWER_LAG_BYTES

    def resume_reading(self) -> None:
        for name in list(self._paused):
            if name in self._pipes and (self.ended.is_set() or not self._is_follower_behind(name)):
                self._paused.remove(name)
                self._loop.add_reader(self._pipes[name], self._read, name)

    def _on_exit(self, exit_code: int) -> None:
        self._exit_code = exit_code
        self._drain_pipes()
        self._finish_if_over()
        if not self.ended.is_set() and not self._stopping:
            self._cancel_timers()
            self._after(_TRAILING_SECONDS, self._finish_exited)

    def _drain_pipes(self) -> None:
        """Take what the pipes hold now, even past a slow follower, and notice those that have closed."""
        for name in list(self._pipes):
            for _ in range(self._pipe_size(name) // _READ_BYTES + 2):
                if not self._read(name):
                    break

    def _finish_if_over(self) -> None:
        if self._exit_code is None or self.ended.is_set():
            return
        if not self._stopping:
            if not self._pipes:
                self._finish_exited()
        elif self._group.is_empty():
            self._finish_exited()
        else:
            self._after(0.5 if "error" in self.describe() else 0.02, self._finish_if_over)

    def _finish_exited(self) -> None:
        self._drain_pipes()
        if self.ended.is_set():
            return
        assert self._exit_code is not None
        result: Fields = {"state": "exited", "exit_code": max(self._exit_code, -1)}
        if self._exit_code < 0:
            result["term_signal"] = -self._exit_code
        if self._exit_code and self._supervisor.count_memory_kills() > self._memory_kills:
            result["out_of_memory"] = True
        self._finish(result)

    def _finish(self, result: Fields) -> None:
        self._fields |= result | {"ended_at": time.time()}
        self._cancel_timers()
        self._close_stdin()
        self.ended.set()
        self.changed.set()
        self.resume_reading()
        if self.on_end:
            self.on_end()

    def _after(self, seconds: float, action: Callable[[], object]) -> None:
        self._timers = [timer for timer in self._timers if timer.when() > self._loop.time() - 60]
        self._timers.append(self._loop.call_later(seconds, action))

    def _cancel_timers(self) -> None:
        if self._timeout:
            self._timeout.cancel()
            self._timeout = None
        while self._timers:
            self._timers.pop().cancel()

    def set_deadline(self, seconds: float, grace_seconds: float) -> None:
        self._timeout = Timeout(seconds, lambda: self.stop("timed_out", grace_seconds))

    def stop(self, flag: str, grace_seconds: float) -> None:
        """End the whole process tree: SIGTERM now, SIGKILL after the grace."""
        if self.ended.is_set() or (self._exit_code is not None and not self._stopping):
            return
        if not self._stopping:
            self._stopping = self._fields[flag] = True
            self._group.signal_all(self._STOP_SIGNAL)
            self._group.signal_all(signal.SIGCONT)
        self._after(grace_seconds, self._kill)

    def _kill(self) -> None:
        self._killed_at = self._killed_at or time.monotonic()
        self._group.kill_all()

    def send_signal(self, number: int) -> None:
        if self._exit_code is None and not self.ended.is_set():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, number)

    @property
    def takes_input(self) -> bool:
        return self._stdin is not None and not self._stdin_closing

    @property
    def room_for_input(self) -> int:
        return max(0, _STDIN_BACKLOG_BYTES - len(self._stdin_backlog))

    def offer_input(self, data: bytes, close: bool) -> None:
        """Accept as much as the backlog has room for; `stdin_offset` says how much that was."""
        room = self.room_for_input
        self.give_input(data[:room], close and len(data) <= room)

    def give_input(self, data: bytes, close: bool) -> None:
        self._stdin_backlog += data
        self.stdin_offset += len(data)
        self._stdin_closing = close
        self._write_stdin()

    def _write_stdin(self) -> None:
        if self._stdin is None:
            return
        try:
            while self._stdin_backlog:
                del self._stdin_backlog[: os.write(self._stdin, self._stdin_backlog)]
        except BlockingIOError:
            self._loop.add_writer(self._stdin, self._write_stdin)
            return
        except OSError:
            self._stdin_closing = True
        self._loop.remove_writer(self._stdin)
        if self._stdin_closing:
            self._close_stdin()

    def _close_stdin(self) -> None:
        self._stdin_backlog.clear()
        if self._stdin is not None:
            self._loop.remove_writer(self._stdin)
            os.close(self._stdin)
            self._stdin = None
