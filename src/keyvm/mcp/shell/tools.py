"""The shell server's four tools."""

from dataclasses import dataclass, field

import anyio

from keyvm.client import KeyvmError
from keyvm.mcp import text
from keyvm.mcp.schema import boolean, choice, integer, invalid_arguments, string
from keyvm.mcp.shell import results, script
from keyvm.mcp.shell.jobs import Job, Jobs, new_job_id
from keyvm.mcp.shell.sandbox import Attachment, Sandbox
from keyvm.mcp.tool import tool
from keyvm.models.commands import Session

DEFAULT_TIMEOUT_MS = 120_000
MAX_TIMEOUT_MS = 600_000
DEFAULT_WAIT_MS = 60_000
_STEP_SECONDS = 0.25
_LISTED_ENDED_JOBS = 30
_LABEL_CHARACTERS = 160
_JOB_ID = {"job_id": string("The id that shell returned for a background job.", longest=64)}


@dataclass
class Shell:
    """The state that calls share."""

    sandbox: Sandbox
    jobs: Jobs = field(default_factory=Jobs)


@tool(
    "shell",
    "destroys",
    open_world=True,
    required={
        "command": string("Any text that bash accepts.", longest=script.MAX_COMMAND_CHARACTERS),
    },
    optional={
        "timeout_ms": integer(
            f"Kill the command and all it started after this many milliseconds: {DEFAULT_TIMEOUT_MS} by "
            f"default, at most {MAX_TIMEOUT_MS}. A background job has no limit unless you give one.",
            1,
            MAX_TIMEOUT_MS,
            default=DEFAULT_TIMEOUT_MS,
        ),
        "description": string("A few words on what the command does, for the user and shell_list.", 0),
        "run_in_background": boolean("Return a job id at once, and let the command run on."),
    },
)
async def shell(
    state: Shell,
    *,
    command: str,
    timeout_ms: int | None = None,
    description: str = "",
    run_in_background: bool = False,
) -> str:
    """Run a bash command in an isolated Linux sandbox, not on the host. You get stdout and stderr together,
    then the exit code; long output is cut, and kept whole in a file. The working directory persists between
    calls, but variables, aliases and functions do not. Parallel calls each start where the directory was, and
    the last to finish sets it. The timeout is 120 seconds by default and at most 600. For servers and long
    work, use run_in_background, then shell_output, shell_kill and shell_list. When something listens on a
    port, the result has a URL for the user. There is no terminal and no input, so editors, pagers and prompts
    do not work.
    """
    if "\0" in command:
        raise invalid_arguments(("/command", "has a NUL character, which bash cannot take"))
    async with state.sandbox.in_use() as attached:
        env = state.sandbox.variables(attached)
        if run_in_background:
            label = _one_line(command) + (f"  # {_one_line(description)}" if description else "")
            return await _start_job(state.jobs, attached, command, env, timeout_ms, label)
        return await _run(attached, command, env, timeout_ms or DEFAULT_TIMEOUT_MS)


async def _run(attached: Attachment, command: str, env: dict[str, str], timeout_ms: int) -> str:
    paths = attached.paths
    start = attached.directory
    run = script.script_for(paths.to_guest(command), login=attached.uses_login_shell, background=False)
    done = await attached.workspace.commands.run(
        run.argv,
        env=run.env | env,
        cwd=start,
        save_stdout_over=results.SAVED_OVER_BYTES,
        timeout=timeout_ms / 1000,
        max_output_bytes=text.BUDGET,
    )
    _require_started(attached, done.session, start, done.notices)
    startup = script.startup_messages(done.stderr_excerpt)
    output, remarks = results.show_output(startup, done.stdout_excerpt, done.session, paths)
    remarks = [
        results.describe_state(done.session),
        *remarks,
        *results.explain_shortage(done.session, output),
    ]
    if done.session.timed_out:
        remarks.append(f"The limit was {timeout_ms} ms. Raise timeout_ms, or use run_in_background.")
    end = script.final_directory(done.stderr_excerpt) or start.encode()
    attached.directory = end.decode() if text.is_utf8(end) else start
    if not text.is_utf8(end):
        remarks.append("The working directory stays as it was, because the new one's name is not UTF-8.")
    elif attached.directory != start:
        remarks.append(f"working directory: {paths.to_host(attached.directory)}")
    return results.compose(output, remarks + await attached.forwards.update() + done.notices)


async def _start_job(
    jobs: Jobs, attached: Attachment, command: str, env: dict[str, str], timeout_ms: int | None, label: str
) -> str:
    start = attached.directory
    run = script.script_for(
        attached.paths.to_guest(command), login=attached.uses_login_shell, background=True
    )
    session = await attached.workspace.commands.start(
        run.argv,
        session_id=new_job_id(),
        env=run.env | env,
        cwd=start,
        save_stdout_over=results.SAVED_OVER_BYTES,
        timeout=timeout_ms and timeout_ms / 1000,
    )
    _require_started(attached, session, start, [])
    job = jobs.add(Job(attached.workspace, session, label))
    limit = f" It is killed if it runs for {timeout_ms} ms." if timeout_ms else ""
    return (
        f"Started {job.id} in the background. Read it with shell_output, and stop it with shell_kill.{limit}"
    )


def _require_started(attached: Attachment, session: Session, directory: str, notices: list[str]) -> None:
    if session.state != "failed_to_start":
        return
    cause, in_directory, rest = (session.error or "").rpartition(f": {directory}")
    if not in_directory or rest:
        raise KeyvmError(
            "conflict",
            " ".join([f"bash could not start: {session.error}.", *notices]),
            reason="exec_failed_to_start",
            hint="The sandbox needs bash on its PATH. If it is damaged, the user can run `keyvm ws rm`.",
        )
    # A command that was meant for one directory may do harm in another, so it is not run there.
    attached.fall_back_from(directory)
    gone, following = (attached.paths.to_host(one) for one in (directory, attached.directory))
    raise KeyvmError(
        "conflict",
        " ".join(
            [f"The working directory {gone} is gone or closed ({cause}), so nothing was run.", *notices]
        ),
        reason="working_directory_gone",
        hint=f"The next command starts in {following}.",
    )


def _one_line(words: str) -> str:
    line = " ".join(words.split())
    return line if len(line) <= _LABEL_CHARACTERS else line[: _LABEL_CHARACTERS - 1] + "…"


@tool(
    "shell_output",
    "reads",
    required=_JOB_ID,
    optional={
        "wait_for": choice(
            "Wait for new `output`, which a newly listening port also counts as, or for the job's `end`.",
            "output",
            "end",
        ),
        "timeout_ms": integer(
            f"Stop waiting after this many milliseconds, {DEFAULT_WAIT_MS} by default. The job runs on.",
            1,
            MAX_TIMEOUT_MS,
        ),
    },
)
async def shell_output(
    state: Shell, *, job_id: str, wait_for: str | None = None, timeout_ms: int | None = None
) -> str:
    """Get what a background job has written since you last asked, and whether it is running or how it ended.
    It returns at once, unless you give wait_for: use that instead of polling or sleeping. Long output is cut,
    and kept whole in a file. A job that has ended can still be read. An unknown id is an error.
    """
    async with state.sandbox.in_use() as attached:
        state.sandbox.variables(attached)
        job = await state.jobs.find(job_id, attached.workspace)
    seconds = (timeout_ms or DEFAULT_WAIT_MS) / 1000
    if wait_for == "end":
        await job.wait_for_end(seconds)
    elif wait_for or timeout_ms:
        await _wait_for_news(state.sandbox, attached, job, seconds)
    news = await job.read()
    output, remarks = results.show_output(news.startup, news.output, job.session, attached.paths)
    status = f"{job.id}: {results.describe_state(job.session)}" + ("" if output else "; no new output")
    remarks += [*results.explain_shortage(job.session, output), *await attached.forwards.update()]
    return results.compose(output, [status, *remarks, *news.notices])


async def _wait_for_news(sandbox: Sandbox, attached: Attachment, job: Job, seconds: float) -> None:
    give_up_at = anyio.current_time() + seconds
    while job.session.active and (left := give_up_at - anyio.current_time()) > 0:
        # Output tends to come in bursts, so the wait goes on for one more step after it has begun.
        had_news = job.has_unread_output
        await job.wait_for_end(min(left, _STEP_SECONDS))
        for remark in (remarks := await attached.forwards.update()):
            sandbox.notify(remark)
        if had_news or remarks:
            return


@tool("shell_kill", "destroys", idempotent=True, required=_JOB_ID)
async def shell_kill(state: Shell, *, job_id: str) -> str:
    """Stop a background job and every process that it started, with SIGTERM and after 3 seconds SIGKILL, and
    report whether it has stopped. shell_output can still read its output. For a job that has already ended,
    this does nothing and says how it ended. An unknown id is an error.
    """
    async with state.sandbox.in_use() as attached:
        job = await state.jobs.find(job_id, attached.workspace)
    was_active = job.session.active
    if was_active:
        await job.stop()
        for remark in await attached.forwards.update():
            state.sandbox.notify(remark)
    if job.session.active:
        return f"{job.id} was sent SIGKILL, but is still running. Check it with shell_list."
    if was_active and job.session.canceled:
        return f"{job.id} has stopped."
    return f"{job.id} had already ended ({results.describe_state(job.session)})."


@tool("shell_list", "reads")
async def shell_list(state: Shell) -> str:
    """List this session's background jobs, oldest first, one a line: the id for shell_output and shell_kill,
    the state or exit code, and the command. It shows all that are running and the last 30 that have ended.
    """
    jobs = state.jobs.oldest_first()
    for job in jobs:
        await job.refresh()
    left_out = set([job.id for job in jobs if not job.session.active][:-_LISTED_ENDED_JOBS])
    lines = [
        f"{job.id} [{results.describe_state(job.session)}] {job.label}"
        for job in jobs
        if job.id not in left_out
    ]
    if left_out:
        lines.append(f"[{len(left_out)} older jobs have ended and are not shown]")
    return "\n".join(lines) or "No background jobs have been started in this session."


TOOLS = [shell, shell_output, shell_kill, shell_list]
