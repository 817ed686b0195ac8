"""Commands that show what happens in a project or a workspace, and keep none awake."""

import os
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from keyvm.cli.options import Key
from keyvm.cli.output import Json, connect, in_units, print_list, printable, tell, when
from keyvm.common.errors import KeyvmError

if TYPE_CHECKING:
    from keyvm.client import Workspace
    from keyvm.models.commands import ListedCommand
    from keyvm.models.events import Event
    from keyvm.models.files import FileChange

Follow = Annotated[bool, typer.Option("--follow", "-f", help="Go on until Ctrl-C.")]
JsonLines = Annotated[bool, typer.Option("--json", help="Print one line of JSON for each.")]
_LOOK_SECONDS = 0.3
_READ_BYTES = 1 << 20


def events(
    key: Annotated[str | None, typer.Argument(help="Only this workspace's.")] = None,
    after: Annotated[
        int | None,
        typer.Option(min=0, help="The cursor to go on from. Default: the oldest, or now with --follow."),
    ] = None,
    follow: Follow = False,
    as_json: JsonLines = False,
) -> None:
    """Show what the project's workspaces and builds have done."""

    def show(event: "Event") -> None:
        facts = " ".join(f"{name}={value}" for name, value in event.data.items())
        moment = f"{event.at.astimezone():%Y-%m-%d %H:%M:%S}"
        text = f"{event.cursor} {moment} {event.type} {event.workspace_key or '-'} {facts}"
        print(event.model_dump_json() if as_json else printable(text).strip(), flush=True)

    with connect(as_json) as client:
        if follow:
            client.events.follow(show, after=after, key=key)
        cursor = after or 0
        while (page := client.events.read(after=cursor, key=key)).cursor != cursor:
            for event in page.data:
                show(event)
            cursor = page.cursor


def _outcome(command: "ListedCommand") -> str:
    if command.state != "exited":
        return command.state.replace("_", " ")
    return f"signal {command.term_signal}" if command.term_signal else f"exit {command.exit_code}"


def commands(key: Key, as_json: Json = False) -> None:
    """List a workspace's services, and its running and latest commands."""
    with connect(as_json) as client:
        found = client.get(key).commands.list()
    rows = (
        (
            one.session_id,
            _outcome(one),
            when(one.created_at) if one.created_at else "-",
            " ".join(one.command.split())[:80],
        )
        for one in found
    )
    print_list(found, as_json, ("SESSION", "STATE", "STARTED", "COMMAND"), rows)


class _Log:
    def __init__(self, workspace: "Workspace", command: "ListedCommand") -> None:
        self._commands = workspace.commands
        self.command = command
        self._offsets = {"stdout": 0, "stderr": 0}
        self.has_ended = False

    def fetch(self, *, if_awake: bool) -> list[tuple[str, bytes]]:
        """Return each stream's new bytes."""
        offsets = self._offsets
        reply = self._commands.read(
            self.command.session_id,
            stdout_offset=offsets["stdout"],
            stderr_offset=offsets["stderr"],
            max_bytes=_READ_BYTES,
            if_awake=if_awake,
        )
        if reply.session.created_at != self.command.created_at and reply.session.state != "lost":
            # A service that is started again has its output anew.
            self.command.created_at = reply.session.created_at
            self._offsets = dict.fromkeys(offsets, 0)
            return self.fetch(if_awake=if_awake)
        parts = {"stdout": reply.stdout, "stderr": reply.stderr}
        for name, part in parts.items():
            if missed := part.offset - offsets[name]:
                tell(f"{missed} bytes of {name} are no longer kept.")
            offsets[name] = part.offset + len(part.data)
        self.has_ended = not reply.session.active and self.command.kind == "command"
        return [(name, part.data) for name, part in parts.items() if part.data]


def logs(
    key: Key,
    name: Annotated[
        str | None,
        typer.Argument(
            help="A service's name or a session. Default: all that run, or else the latest command."
        ),
    ] = None,
    follow: Follow = False,
) -> None:
    """Show the output of a workspace's services and commands."""
    with connect(as_json=False) as client:
        listed = (workspace := client.get(key)).commands.list()
        chosen = [one for one in listed if one.active or one.kind == "service"] or listed[:1]
        if name:
            chosen = [one for one in listed if one.session_id in (name, f"service-{name}")]
        if not chosen:
            hint = "See `keyvm ws commands`."
            raise KeyvmError("not_found", "There is no such command.", reason="session_not_found", hint=hint)
        _show([_Log(workspace, one) for one in reversed(chosen)], follow)


def _show(logs: list[_Log], follow: bool) -> None:
    shown = logs[0] if len(logs) == 1 else None
    is_first_look = True
    while logs:
        for log in list(logs):
            try:
                while parts := log.fetch(if_awake=not is_first_look):
                    if log is not shown:
                        print(printable(f"==> {(shown := log).command.session_id} <=="), flush=True)
                    for stream, data in parts:
                        (output := getattr(sys, stream).buffer).write(data)
                        output.flush()
            except BrokenPipeError:
                os._exit(0)
            except KeyvmError as error:
                if error.reason != "workspace_asleep":
                    raise
            if log.has_ended or not follow:
                logs.remove(log)
        is_first_look = False
        time.sleep(_LOOK_SECONDS * bool(logs))


def watch(
    key: Key,
    path: Annotated[str, typer.Argument(help="A folder of the workspace.")] = ".",
    recursive: Annotated[bool, typer.Option(help="Also watch the folders below it.")] = True,
    as_json: JsonLines = False,
) -> None:
    """Show the changes to a folder's files as they happen, until Ctrl-C."""

    def show(change: "FileChange") -> None:
        text = f"{change.type} {printable(change.path)}{'/' * change.is_folder}"
        print(change.model_dump_json() if as_json else text, flush=True)

    with connect(as_json) as client:
        client.get(key).files.watch(
            path, show, recursive=recursive, on_ready=lambda: tell(f"Watching {path}")
        )


def stats(
    keys: Annotated[list[str], typer.Argument(help="Workspaces' keys.")], as_json: Json = False
) -> None:
    """Show the CPU, memory and disk that workspaces use just now."""
    with connect(as_json) as client:
        found = [client.get(key).metrics() for key in keys]

    def share(used: int | None, limit: int) -> str:
        return f"{'-' if used is None else in_units(used)} of {in_units(limit)}"

    rows = (
        (
            key,
            one.residency if one.state == "running" else one.state,
            f"{one.cpu_millis / 1000:.2f} of {one.cpu_limit_millis / 1000:g}",
            share(one.memory_used_bytes, one.memory_limit_bytes),
            share(one.disk_used_bytes, one.disk_limit_bytes),
        )
        for key, one in zip(keys, found, strict=True)
    )
    print_list(found, as_json, ("KEY", "STATE", "CPUS", "MEMORY", "DISK"), rows)
