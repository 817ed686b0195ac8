"""Tools that run commands."""

import uuid
from typing import Any

import anyio

from keyvm.client import AsyncWorkspace
from keyvm.client.operations import allowed_wait
from keyvm.common.errors import KeyvmError, not_for_mode
from keyvm.mcp import output, text
from keyvm.mcp.call import Call, in_workspace
from keyvm.mcp.schema import boolean, choice, integer, invalid_arguments, string
from keyvm.mcp.tool import ANY_MODE, Fields, tool

_FRAME_BYTES = 65_536
_SESSION_ID = string("The session_id from exec.", longest=64, pattern="^[A-Za-z0-9][A-Za-z0-9._:-]*$")
_COMMAND = {"command": string("Any text that bash accepts, also over several lines.", longest=1_000_000)}
_CWD = string("Absolute, or from /home/user.")
_HINT = choice(
    "With elastic memory, heavy grows it to its maximum before the command starts. Default: auto.",
    "auto",
    "light",
    "heavy",
)


@tool(
    "exec",
    "destroys",
    modes=ANY_MODE,
    open_world=True,
    permission="exec",
    required=_COMMAND,
    optional={
        "cwd": _CWD,
        "resource_hint": _HINT,
        "stdin": string("Text for standard input, which is otherwise empty.", 0, 1_000_000),
        "background": boolean("Return a session_id at once, and let the command run on."),
        "timeout_ms": integer(
            "Kill the command and all it started after this long. In the foreground it is also killed 2 s "
            "before the server's limit for a call; in the background there is no other limit.",
            1000,
            86_400_000,
        ),
        "burst": choice(
            "always runs one heavy command on a larger copy, and applies its file changes back.",
            "never",
            "always",
        ),
        "burst_vcpus": integer("For a burst. Default: up to 8.", 1, 32),
        "burst_memory_mib": integer("For a burst. Default: up to 8192.", 512, 65_536),
        "session_id": _SESSION_ID
        | {"description": "The id in a burst's error: repeat the call to finish it."},
        "execution_id": string("From a file-first timeout: repeat that call for its result.", 8, 128),
    },
)
async def exec_command(
    call: Call,
    *,
    command: str,
    background: bool,
    cwd: str | None = None,
    stdin: str | None = None,
    timeout_ms: int | None = None,
    session_id: str | None = None,
    execution_id: str | None = None,
    **more: Any,
) -> Fields:
    """Run a command with `bash -lc` in the workspace, and get its exit code and output. Each call has a new
    shell: files and processes last, but `cd` and variables do not. Long output is shortened to its start and
    end, and exec_read pages through the rest. Start servers and long jobs with `background`, then follow
    them with exec_read; the workspace stays awake while they run.
    """
    if background and more.get("burst") == "always":
        raise invalid_arguments(("/background", "cannot be combined with a burst, which holds the workspace"))
    options: Fields = {
        "cwd": cwd,
        "timeout": timeout_ms and timeout_ms / 1000,
        "stdin": stdin.encode() if stdin else None,
    }

    async def work(workspace: AsyncWorkspace) -> Fields:
        mode = workspace.view.mode
        of_other_mode: Fields = {"execution_id": execution_id}
        if mode == "file_first":
            of_other_mode = {"background": background, "session_id": session_id, **more}
        if unsupported := [
            name for name, value in of_other_mode.items() if value not in (None, False, "never", "auto")
        ]:
            raise not_for_mode(mode, unsupported[0])
        if mode == "file_first":
            return output.describe_execution(
                await workspace.executions.run(command, execution_id=execution_id, **options)
            )
        if background:
            return output.describe_state(
                await workspace.commands.start(command, session_id=session_id, **options, **more)
            )
        return await _run(workspace, command, session_id or uuid.uuid4().hex, options | more)

    return await call.inside(work)


async def _run(workspace: AsyncWorkspace, command: str, session_id: str, options: Fields) -> Fields:
    """Run a command in the foreground. An ordinary one is killed before the deadline; a burst goes on."""
    with anyio.move_on_after(allowed_wait(None) if options.get("burst") == "always" else None):
        done = await workspace.commands.run(
            command, session_id=session_id, max_output_bytes=text.BUDGET, **options
        )
        return output.describe_completed(done)
    raise KeyvmError(
        "timeout",
        "The burst is taking longer than this call may wait. It goes on in the daemon.",
        hint=f"Follow the session {session_id} with exec_read.",
        retryable=True,
        details={"session_id": session_id},
    )


@tool(
    "exec_read",
    "reads",
    permission="exec",
    required={"session_id": _SESSION_ID},
    optional={
        "stdout_offset": integer("The byte to read from, such as the last next_stdout_offset.", 0),
        "stderr_offset": integer("The same for standard error.", 0),
        "wait_ms": integer("First wait up to this long for the command to end.", 0, 60_000, default=0),
    },
)
@in_workspace
async def exec_read(
    workspace: AsyncWorkspace,
    *,
    session_id: str,
    wait_ms: int,
    stdout_offset: int | None = None,
    stderr_offset: int | None = None,
) -> Fields:
    """Get the state and output of a command, running or ended. Without offsets you get the end of each
    stream. To miss nothing, start at offset 0 and pass next_stdout_offset and next_stderr_offset to the next
    call. exit_code is null while the command runs.
    """
    reply = await workspace.commands.read(
        session_id,
        stdout_offset=stdout_offset,
        stderr_offset=stderr_offset,
        max_bytes=text.BUDGET,
        wait=wait_ms / 1000,
    )
    return output.describe_read(reply, stdout_offset, stderr_offset)


@tool(
    "exec_cancel",
    "destroys",
    idempotent=True,
    permission="exec",
    required={"session_id": _SESSION_ID},
    optional={"grace_ms": integer("The time between SIGTERM and SIGKILL.", 1, 60_000, default=5000)},
)
@in_workspace
async def exec_cancel(workspace: AsyncWorkspace, *, session_id: str, grace_ms: int) -> Fields:
    """Stop a command and every process that it started. Its output can still be read with exec_read."""
    session = await workspace.commands.cancel(session_id, grace=grace_ms / 1000)
    return output.describe_state(session, "exit_code", "term_signal", "canceled")


@tool(
    "workspace_exec_start",
    "destroys",
    open_world=True,
    permission="exec",
    required=_COMMAND,
    optional={
        "cwd": _CWD,
        "stdin_open": boolean("Keep standard input open for workspace_exec_input."),
        "timeout_ms": integer("Kill the command after this long. Default: never.", 1000, 86_400_000),
        "resource_hint": _HINT,
    },
)
@in_workspace
async def workspace_exec_start(
    workspace: AsyncWorkspace, *, command: str, timeout_ms: int | None = None, **options: Any
) -> Fields:
    """Start a command in the background, like exec's `background`, but able to take input later. Read it with
    exec_read and stop it with exec_cancel.
    """
    timeout = timeout_ms and timeout_ms / 1000
    return output.describe_state(await workspace.commands.start(command, timeout=timeout, **options))


@tool(
    "workspace_exec_input",
    "destroys",
    idempotent=True,
    permission="exec",
    required={
        "session_id": _SESSION_ID,
        "offset": integer("0 at first, then the offset that the last call returned.", 0),
    },
    optional={
        "data": string("Up to 64 KiB as UTF-8.", 0, _FRAME_BYTES, default=""),
        "close": boolean("End the input after this."),
    },
)
async def workspace_exec_input(call: Call, *, session_id: str, offset: int, data: str, close: bool) -> Fields:
    """Write to the standard input of a command started with stdin_open. Repeating a call writes nothing
    twice.
    """
    if len(frame := data.encode()) > _FRAME_BYTES:
        raise invalid_arguments(("/data", f"must have at most {_FRAME_BYTES} bytes"))

    async def work(workspace: AsyncWorkspace) -> Fields:
        return {"offset": await workspace.commands.write_stdin(session_id, frame, offset=offset, close=close)}

    return await call.inside(work)
