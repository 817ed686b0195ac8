"""Terminals, and the processes of a workspace."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AliasChoices, Field

from keyvm.models.base import Binary, Reply, Request
from keyvm.models.commands import Argv, Launch, SignalRequest

Extent = Annotated[int, Field(ge=1, le=1000)]


class TerminalRequest(Launch):
    argv: Argv = Field(default_factory=lambda: ["bash", "-l"])
    rows: Extent = 24
    cols: Extent = 80
    timeout_ms: Annotated[int, Field(ge=1, le=86_400_000)] | None = None


class TerminalInput(Request):
    data: Annotated[Binary, Field(max_length=1 << 20)]


class TerminalSize(Request):
    rows: Extent
    cols: Extent


class Terminal(Reply):
    session_id: str
    state: Literal["running", "exited", "failed_to_start", "lost"]
    pid: int | None = None
    rows: int | None = None
    cols: int | None = None
    output_size: int = Field(0, validation_alias=AliasChoices("output_size", "stdout_size"))
    exit_code: int | None = Field(None, description="-1 after a signal")
    term_signal: int | None = None
    error: str | None = None
    created_at: datetime | None = None
    ended_at: datetime | None = None


class TerminalOutput(Reply):
    """An `offset` past the one asked for means that the bytes between are no longer kept."""

    session: Terminal
    offset: int
    data: Binary = b""


class Process(Reply):
    pid: int
    ppid: int
    comm: str
    cmdline: str = Field(description="The arguments, joined by spaces and cut at 1 KiB")
    state: str
    rss_bytes: int


class ProcessList(Reply):
    data: list[Process]


class ProcessSignal(SignalRequest):
    only_leader: bool = Field(False, description="Spare the process group that it leads")
