"""`keyvm ws exec`, `follow` and `cancel`: a command in a workspace, behaving like a local one."""

import os
import shlex
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keyvm.cli.options import Key, parse_pairs
from keyvm.cli.output import Json, connect, print_json, printable, tell
from keyvm.common.errors import not_for_mode

if TYPE_CHECKING:
    from keyvm.client import Workspace
    from keyvm.models.commands import OutputEvent, Session
    from keyvm.models.trees import Execution

# These exit codes are those of timeout(1) and env(1).
_TIMED_OUT = 124
_OWN_FAILURE = 125
_NOT_STARTED = 127
_SIGNALLED = 128
_BROKEN_PIPE = 141
_DESCRIPTORS = {"stdout": 1, "stderr": 2}


class _Output:
    def __init__(self, collect: bool) -> None:
        self.collected = {name: bytearray() for name in _DESCRIPTORS}
        self._collect = collect
        self._offsets = dict.fromkeys(_DESCRIPTORS, 0)

    def take(self, event: "OutputEvent") -> None:
        if missed := event.offset - self._offsets[event.stream]:
            tell(f"{missed} bytes of {event.stream} were no longer kept when they were asked for.")
        self._offsets[event.stream] = event.offset + len(event.data)
        if self._collect:
            self.collected[event.stream] += event.data
            return
        # Write unbuffered, so that a write which Ctrl-C abandons holds no lock when the interpreter exits.
        unwritten = memoryview(event.data)
        while unwritten:
            unwritten = unwritten[os.write(_DESCRIPTORS[event.stream], unwritten) :]


def _piped_input() -> Iterator[bytes] | None:
    if sys.stdin is None or sys.stdin.isatty():
        return None
    return iter(lambda: os.read(0, 1 << 16), b"")


def execute(
    key: Key,
    command: Annotated[
        list[str], typer.Argument(help="One text for bash, or after `--` a program and its arguments.")
    ],
    cwd: Annotated[str | None, typer.Option(help="Absolute, or from /home/user.")] = None,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="May be repeated.")] = None,
    user: Annotated[str | None, typer.Option(help="Run as this user.")] = None,
    timeout: Annotated[
        float | None, typer.Option(min=0.001, max=86_400, help="Kill it after this many seconds.")
    ] = None,
    secret: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A secret besides the workspace's. May be repeated."),
    ] = None,
    burst: Annotated[
        bool,
        typer.Option("--burst", help="Run it on a larger copy, with no input, and apply its changes back."),
    ] = False,
    burst_vcpus: Annotated[int | None, typer.Option(help="Default: up to 8.")] = None,
    burst_memory_mib: Annotated[int | None, typer.Option(help="Default: up to 8192.")] = None,
    session_id: Annotated[
        str | None, typer.Option(help="The session of an interrupted burst, to finish applying its changes.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a command, passing on its input, output and exit code."""
    text = command[0] if len(command) == 1 else shlex.join(command)
    options: dict[str, Any] = {"cwd": cwd, "env": parse_pairs("--env", env), "user": user, "timeout": timeout}
    options["secret_refs"] = secret or None
    output = _Output(collect=as_json)
    burst_options: dict[str, Any] = {"burst": "always" if burst else None, "burst_vcpus": burst_vcpus}
    burst_options["burst_memory_mib"] = burst_memory_mib
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_SIGNALLED + number))
    with connect(as_json, _OWN_FAILURE) as client:
        try:
            commands = (workspace := client.get(key)).commands
            if workspace.view.mode == "file_first":
                if any(burst_options.values()) or session_id:
                    raise not_for_mode("file_first", "bursts and sessions")
                raise typer.Exit(_execute_in_tree(workspace, text, options, as_json))
            stdin = None if burst else _piped_input()
            session = commands.stream(
                text, output.take, stdin=stdin, session_id=session_id, **options, **burst_options
            )
        except BrokenPipeError:
            raise typer.Exit(_BROKEN_PIPE) from None
        # Streams carry no notices, and a denied host nearly always makes its command fail.
        if session.exit_code:
            for notice in commands.read(session.session_id, max_bytes=1).notices:
                tell(notice)
    if as_json:
        streams = {name: data.decode(errors="replace") for name, data in output.collected.items()}
        print_json(session.model_dump(mode="json") | streams)
    exit_code, complaint = _ending(session)
    if complaint and not as_json:
        tell(complaint)
    raise typer.Exit(exit_code)


def follow(key: Key, session_id: str) -> None:
    """Pass on the output and exit code of a command that began elsewhere. Ctrl-C leaves it running."""
    with connect(False, _OWN_FAILURE) as client:
        try:
            session = client.get(key).commands.follow(session_id, _Output(collect=False).take)
        except BrokenPipeError:
            raise typer.Exit(_BROKEN_PIPE) from None
    exit_code, complaint = _ending(session)
    if complaint:
        tell(complaint)
    raise typer.Exit(exit_code)


def cancel(
    key: Key,
    session_id: str,
    grace: Annotated[float, typer.Option(min=0, max=60, help="Seconds between SIGTERM and SIGKILL.")] = 5,
    as_json: Json = False,
) -> None:
    """Stop a command and every process that it started."""
    with connect(as_json) as client:
        session = client.get(key).commands.cancel(session_id, grace=grace)
    if as_json:
        print_json(session.model_dump(mode="json"))
    elif session.active:
        command = shlex.join(["keyvm", "ws", "follow", "--", key, session_id])
        print(printable(f"{session.error or 'It has not ended yet.'} Wait for it with: {command}"))
    else:
        print("The command has ended")


def _execute_in_tree(workspace: "Workspace", text: str, options: dict[str, Any], as_json: bool) -> int:
    """Run a command in a file-first workspace. Its input is read first, and its output comes at the end."""
    stdin = b"".join(_piped_input() or ()) or None
    execution = workspace.executions.run(text, stdin=stdin, output_limit_bytes=16 << 20, **options)
    if as_json:
        streams = {name: getattr(execution, name).decode(errors="replace") for name in _DESCRIPTORS}
        print_json(execution.model_dump(mode="json") | streams)
    else:
        sys.stdout.buffer.write(execution.stdout)
        sys.stderr.buffer.write(execution.stderr)
    cut = ["Only the first 16 MiB of its output are kept."] * (
        execution.stdout_truncated or execution.stderr_truncated
    )
    if execution.error:
        exit_code = (
            _NOT_STARTED if execution.error.details.get("reason") == "exec_failed_to_start" else _OWN_FAILURE
        )
        complaint: str | None = f"{printable(execution.error.message)} Nothing was published."
    else:
        exit_code, complaint = _exit(execution)
    for remark in () if as_json else filter(None, (*execution.notices, *cut, complaint)):
        tell(remark)
    return exit_code


def _ending(session: "Session") -> tuple[int, str | None]:
    if session.state == "failed_to_start":
        return _NOT_STARTED, f"The command could not start: {session.error}"
    return _exit(session)


def _exit(session: "Session | Execution") -> tuple[int, str | None]:
    if session.exit_code is None:
        return _OWN_FAILURE, "The workspace's machine stopped while the command ran."
    if session.timed_out:
        return _TIMED_OUT, "The command reached its time limit and was killed."
    exit_code = _SIGNALLED + session.term_signal if session.term_signal else session.exit_code
    return exit_code, "The workspace ran out of memory." if session.out_of_memory else None
