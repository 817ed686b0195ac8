"""How commands print: results on stdout, and progress and errors on stderr."""

import json
import os
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from keyvm.common.errors import KeyvmError

if TYPE_CHECKING:
    from pydantic import BaseModel

    from keyvm.client import AsyncClient, Client, Wait, Workspace

Json = Annotated[bool, typer.Option("--json", help="Print the result, or the error, as JSON.")]


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def tell(message: str) -> None:
    print(f"keyvm: {message}", file=sys.stderr)


def confirm_deletion(question: str, *, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        hint = "Run it in a terminal, or pass --yes."
        raise KeyvmError("conflict", "Nothing was deleted.", reason="confirmation_needed", hint=hint)
    typer.confirm(question, abort=True, err=True)


@contextmanager
def errors_reported(as_json: bool = False, exit_code: int = 1) -> Iterator[None]:
    try:
        yield
    except KeyvmError as error:
        if as_json:
            names = ("code", "message", "retryable", "request_id", "operation_id", "details")
            print_json({"error": {name: getattr(error, name) for name in names}})
        else:
            tell(f"{error} [{error.reason or error.code}]")
        sys.exit(exit_code)


@contextmanager
def progress_shown() -> Iterator[None]:
    """Show the slow steps and cold boots of the calls in this block."""
    from keyvm.client import trace

    def show_progress(wait: "Wait") -> None:
        if wait.phase.startswith("capacity_pending"):
            tell(f"Waiting for the host's memory {wait.phase.removeprefix('capacity_pending')}")
        elif (
            wait.operation
            and not wait.operation.done
            and wait.operation.kind != "suspend"
            and wait.operation.state_reason
        ):
            tell(wait.operation.state_reason)

    with trace(show_progress) as waited:
        try:
            yield
        finally:
            if waited.notice:
                tell(waited.notice)


@contextmanager
def connect(as_json: bool, exit_code: int = 1) -> Iterator["Client"]:
    """Yield a client whose progress and errors are shown to the user."""
    from keyvm.client import Client, ClientConfig

    with (
        errors_reported(as_json, exit_code),
        progress_shown(),
        Client(ClientConfig.from_env(os.environ, default_label="cli")) as client,
    ):
        yield client


def show(workspace: "Workspace", done: str, as_json: bool) -> None:
    if not as_json:
        print(f"{done} {workspace.key}")
        return
    operation = workspace.operation
    print_json(
        {
            "workspace": workspace.view.model_dump(mode="json"),
            "operation": operation.model_dump(mode="json") if operation else None,
            "created": workspace.created,
        }
    )


def run_async(work: Callable[["AsyncClient"], Awaitable[int]], exit_code: int = 1) -> NoReturn:
    """Run a command that needs the asynchronous client, and exit with the code that `work` returns."""
    import asyncio

    from keyvm.client import AsyncClient, ClientConfig

    async def connected() -> int:
        async with AsyncClient(ClientConfig.from_env(os.environ, default_label="cli")) as client:
            return await work(client)

    with errors_reported(exit_code=exit_code), progress_shown():
        raise typer.Exit(asyncio.run(connected()))


def printable(text: str) -> str:
    """Replace control characters, so that a guest's text cannot steer the user's terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        # Keep each row on one line, for grep.
        console.width = 2000
    console.print(table)


def print_models(models: Iterable["BaseModel"]) -> None:
    print_json([one.model_dump(mode="json") for one in models])


def print_result(result: "BaseModel", as_json: bool, text: str) -> None:
    print(json.dumps(result.model_dump(mode="json"), indent=2) if as_json else text)


def print_list(
    items: Iterable["BaseModel"], as_json: bool, headings: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    return print_models(items) if as_json else print_table(headings, rows)


def when(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def in_units(size: int) -> str:
    from rich.filesize import decimal

    return decimal(size)
