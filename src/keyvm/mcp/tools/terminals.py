"""Tools for terminals and processes."""

from typing import Any

from keyvm.client import AsyncWorkspace
from keyvm.mcp import text
from keyvm.mcp.call import in_workspace
from keyvm.mcp.results import present
from keyvm.mcp.schema import integer, string
from keyvm.mcp.tool import Fields, tool

_SESSION = {"session_id": string("From terminal_open.", longest=64, pattern="^[A-Za-z0-9][A-Za-z0-9._:-]*$")}


@tool(
    "terminal_open",
    "destroys",
    open_world=True,
    permission="pty",
    optional={
        "command": string("A command for bash. Default: a login shell.", 0, 10_000),
        "rows": integer("Default: 24.", 1, 1000),
        "cols": integer("Default: 80.", 1, 1000),
    },
)
@in_workspace
async def terminal_open(workspace: AsyncWorkspace, **options: Any) -> Fields:
    """Start an interactive terminal, for programs that need one, such as a REPL or a prompt. It keeps its
    state between calls and across a suspend. For anything else, exec is simpler.
    """
    opened = await workspace.terminals.open(**options)
    return present(session_id=opened.session_id, state=opened.state, next_offset=0, error=opened.error)


@tool(
    "terminal_send",
    "destroys",
    open_world=True,
    permission="pty",
    required=_SESSION | {"input": string("Keys. End a line with \\n; \\u0003 is Ctrl-C.", 0, 1_000_000)},
)
@in_workspace
async def terminal_send(workspace: AsyncWorkspace, *, session_id: str, input: str) -> Fields:
    """Type into a terminal. Its answer begins at next_offset: get it with terminal_read."""
    terminal = await workspace.terminals.send(session_id, input)
    return {"state": terminal.state, "next_offset": terminal.output_size}


@tool(
    "terminal_read",
    "reads",
    permission="pty",
    required=_SESSION,
    optional={
        "offset": integer("The byte to read from, such as the last next_offset.", 0, default=0),
        "wait_ms": integer("Wait up to this long for output to come and to pause.", 0, 60_000, default=3000),
    },
)
@in_workspace
async def terminal_read(workspace: AsyncWorkspace, *, session_id: str, offset: int, wait_ms: int) -> Fields:
    """Read what a terminal has shown, escape sequences included."""
    read = await workspace.terminals.read(
        session_id, offset=offset, max_bytes=text.BUDGET, wait=wait_ms / 1000
    )
    terminal = read.session
    is_last = terminal.state != "running" and read.offset + len(read.data) >= terminal.output_size
    # A few bytes that stay cut before a gap are passed on, so that reading moves on.
    is_before_gap = len(read.data) < min(text.BUDGET, terminal.output_size - read.offset)
    data = text.fit_start(
        read.data if is_last or is_before_gap else text.without_cut_end(read.data), text.BUDGET
    )
    end = read.offset + len(data)
    return {
        "output": text.decode(data),
        "next_offset": end,
        "exited": terminal.state != "running",
        "exit_code": terminal.exit_code,
        "truncated": read.offset > offset or end + text.LONGEST_CHARACTER <= terminal.output_size,
    } | present(error=terminal.error)


@tool("terminal_close", "destroys", idempotent=True, permission="pty", required=_SESSION)
@in_workspace
async def terminal_close(workspace: AsyncWorkspace, *, session_id: str) -> Fields:
    """End a terminal and all that was started in it."""
    return {"state": (await workspace.terminals.close(session_id)).state}


@tool(
    "list_processes",
    "reads",
    permission="process",
    optional={"offset": integer("How many to skip, such as the last next_offset.", 0, default=0)},
)
@in_workspace
async def list_processes(workspace: AsyncWorkspace, *, offset: int) -> Fields:
    """List the processes in a workspace, by pid."""
    found = [process.model_dump() for process in (await workspace.processes.list())[offset:]]
    shown = text.fit_items(found)
    return present(processes=shown, next_offset=offset + len(shown) if len(shown) < len(found) else None)


@tool(
    "signal_process",
    "destroys",
    permission="process",
    required={
        "pid": integer("From list_processes.", 2, 2**31 - 1),
        "signal": string("Such as SIGTERM.", 2, 12),
    },
)
@in_workspace
async def signal_process(workspace: AsyncWorkspace, *, pid: int, signal: str) -> Fields:
    """Send a signal to a process and, if it leads a process group, to the whole group."""
    await workspace.processes.signal(pid, signal)
    return {"signalled": True}
