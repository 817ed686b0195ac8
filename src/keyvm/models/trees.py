"""File-first workspaces: executions and revisions."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from keyvm.models.base import Binary, ErrorDetail, Reply, Request
from keyvm.models.commands import Argv, CommandContext

ROOT = "/home/user"
MAX_CHANGES = 10_000
ExecutionId = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._:-]{7,127}$")]


class ExecutionRequest(CommandContext):
    execution_id: ExecutionId
    argv: Argv
    stdin: Binary | None = None
    timeout_ms: int = Field(600_000, ge=1, le=86_400_000)
    kill_grace_ms: Annotated[int, Field(ge=0, le=600_000)] | None = None
    output_limit_bytes: int = Field(1 << 20, ge=0, le=16 << 20, description="The limit for each stream")


class TreeChange(Reply):
    path: str
    change: Literal["added", "modified", "deleted"]
    type: Literal["file", "directory", "symlink"]


class Execution(Reply):
    execution_id: str
    state: Literal["queued", "running", "succeeded", "failed", "lost"]
    base_revision: int
    tree_revision: int | None = None
    exit_code: int | None = None
    term_signal: int | None = None
    timed_out: bool = False
    out_of_memory: bool = False
    stdout: Binary = b""
    stderr: Binary = b""
    stdout_truncated: bool = False
    stderr_truncated: bool = False
    changed: list[TreeChange] = Field(default_factory=list)
    changed_truncated: bool = False
    timings: dict[str, int] = Field(default_factory=dict)
    notices: list[str] = Field(default_factory=list)
    error: ErrorDetail | None = None
    created_at: datetime
    finished_at: datetime | None = None


class Revision(Reply):
    number: int
    cause: str = Field(description="What made it, such as `write /home/user/a.txt` or `execution ID`")
    created_at: datetime


class RestoreRequest(Request):
    revision: int = Field(ge=0, lt=1 << 31)
