"""Commands, their sessions and their output."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from keyvm.models.base import Binary, ErrorBody, ErrorDetail, Reply, Request
from keyvm.models.secrets import SecretNames

SessionId = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._:-]{0,63}$")]
Argument = Annotated[str, Field(pattern=r"^[^\x00]*$")]
EnvName = Annotated[str, Field(pattern=r"^[^\x00=]+$")]
StreamName = Literal["stdout", "stderr"]

# An answer that streams a command's output names its process in this header.
PID_HEADER = "X-Keyvm-Pid"
MAX_WAIT_MS = 60_000
MAX_READ_BYTES = 1 << 20


Argv = Annotated[list[Argument], Field(min_length=1, max_length=65_536, fail_fast=True)]


class CommandContext(Request):
    cwd: Annotated[Argument, Field(max_length=4096)] | None = None
    env: Annotated[dict[EnvName, Argument], Field(max_length=4096)] | None = None
    user: Annotated[Argument, Field(min_length=1, max_length=64)] | None = None
    secret_refs: SecretNames | None = Field(None, description="Secrets that it gets besides the workspace's")


class Launch(CommandContext):
    session_id: SessionId


class ExecRequest(Launch):
    argv: Argv
    stdin: Binary | None = None
    stdin_open: bool = False
    timeout_ms: Annotated[int, Field(ge=1, le=86_400_000)] | None = None
    kill_grace_ms: Annotated[int, Field(ge=0, le=600_000)] | None = None
    resource_hint: Literal["auto", "light", "heavy"] | None = Field(
        None, description="With elastic memory, whether it grows to its maximum before the command starts"
    )
    save_stdout_over: Annotated[int, Field(ge=0, le=MAX_READ_BYTES)] | None = Field(
        None, description="If stdout has more bytes than this, it is also written to `stdout_file`"
    )
    burst: Literal["never", "always", "auto"] | None = Field(
        None, description="`always` runs it on a larger copy, and applies its changes back"
    )
    burst_vcpus: Annotated[int, Field(ge=1, le=32)] | None = None
    burst_memory_mib: Annotated[int, Field(ge=512, le=65_536)] | None = None


class RunRequest(ExecRequest):
    """Start a command, or find it by its id, and wait for it. Send it again to wait longer."""

    wait_ms: int = Field(MAX_WAIT_MS, ge=0, le=MAX_WAIT_MS)
    max_output_bytes: int = Field(65_536, ge=2, le=MAX_READ_BYTES, description="The limit for each stream")


class StdinRequest(Request):
    data: Annotated[Binary, Field(max_length=65_536)] = b""
    offset: int = Field(ge=0)
    close: bool = False


class StdinReply(Reply):
    offset: int


class CancelRequest(Request):
    grace_ms: int = Field(0, ge=0, le=60_000, description="0 means 5000")


class SignalRequest(Request):
    signal: str = Field(pattern=r"^[A-Za-z0-9]{1,12}$")


class MemoryGrow(Reply):
    outcome: str = Field(description="`grown`, `partial` or `failed`")
    from_mib: int
    want_mib: int
    got_mib: int
    deliver_ms: int


class Burst(Reply):
    host: str = "local"
    method: str = "layer"
    vcpus: int
    memory_mib: int
    applied: bool = False
    written_files: int = 0
    written_dirs: int = 0
    removed: int = 0
    written_bytes: int = 0
    leftover_killed: int = 0
    overhead_ms: int = 0
    excluded_paths: list[str] = Field(default_factory=list)
    conflicts: int = Field(0, description="How many paths kept what was written there after a failed apply")
    conflict_paths: list[str] = Field(default_factory=list, description="The first 100 of those paths")
    timings: dict[str, int] = Field(default_factory=dict)
    replayed: bool = False
    error: ErrorDetail | None = None


class OutputFile(Reply):
    path: str = Field(max_length=200, description="In the workspace")
    size: int = Field(description="Less than the output if that passed 256 MiB, or the disk was full")


class Session(Reply):
    session_id: str
    state: Literal["starting", "running", "exited", "failed_to_start", "lost"]
    created: bool = False
    pid: int | None = None
    exit_code: int | None = Field(None, description="-1 after a signal")
    term_signal: int | None = None
    timed_out: bool = False
    canceled: bool = False
    out_of_memory: bool = Field(False, description="It failed, and the kernel killed a process for memory")
    stdout_size: int = 0
    stderr_size: int = 0
    stdout_file: OutputFile | None = None
    error: str | None = Field(None, description="What went wrong, or why a killed command has not ended")
    memory_grow: MemoryGrow | None = None
    burst: Burst | None = None
    created_at: datetime | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None

    @property
    def active(self) -> bool:
        return self.state in ("starting", "running")


class ListedCommand(Session):
    command: str = Field(description="Its first 200 characters")
    kind: Literal["command", "service"]


class RunningSession(Session):
    argv: list[str] = Field(description="Cut at 2,000 characters")
    cwd: str | None = None
    is_terminal: bool = False
    stdin_offset: int = Field(0, description="Where the next input goes")


class Excerpt(Reply):
    """A stream's start and end. With nothing omitted, all of it is in `head`."""

    head: Binary = b""
    omitted_bytes: int = 0
    tail: Binary = b""


class RunReply(Reply):
    session: Session
    stdout: Excerpt
    stderr: Excerpt
    notices: list[str] = Field(default_factory=list, description="The daemon's notices, each given once")


class Slice(Reply):
    """Bytes of a stream. An `offset` past the one asked for means that those between are no longer kept."""

    offset: int
    data: Binary


class ReadReply(Reply):
    session: Session
    stdout: Slice
    stderr: Slice
    notices: list[str] = Field(default_factory=list, description="The daemon's notices, each given once")


class OutputEvent(Reply):
    type: Literal["output"] = "output"
    stream: StreamName
    offset: int
    data: Binary


class HeartbeatEvent(Reply):
    type: Literal["heartbeat"] = "heartbeat"


class ExitEvent(Reply):
    type: Literal["exit"] = "exit"
    session: Session


class ErrorEvent(Reply):
    type: Literal["error"] = "error"
    error: ErrorBody


Event = Annotated[OutputEvent | HeartbeatEvent | ExitEvent | ErrorEvent, Field(discriminator="type")]
