"""Runs a tool call with a deadline, progress reports and a log line, and turns errors into results."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import anyio
from mcp import types
from mcp.server import ServerRequestContext

from keyvm.client import KeyvmError, Trace, Wait, trace
from keyvm.mcp.results import describe_error, describe_waits, tool_result
from keyvm.mcp.tool import Fields

log = logging.getLogger(__name__)

R = TypeVar("R")

_PROGRESS_SECONDS = 4
# Every other error is about what the caller asked for, or about the state that it was in.
_BUGS = ("internal_error", "protocol_error")
_SUGGESTION = (
    "If the user wants this reported, preview send_feedback with the category bug and this error's code and "
    "request_id, and get their approval before sending."
)
_PROGRESS_TEXTS = {
    "open": "Opening the workspace",
    "suspend": "Suspending the workspace",
    "resume": "Resuming the workspace",
    "wake": "Waking the workspace",
    "fork": "Forking the workspace",
    "admission": "Waiting for a free working slot",
    "checkpoint": "Saving a checkpoint",
    "rollback": "Rolling the workspace back",
    "install": "Installing what this needs",
    "build": "Building the template",
    "upgrade": "Upgrading the workspace",
}


def _in_words(wait: Wait) -> str:
    # Only a phase's reason, which is in brackets, means anything to a person.
    state, _, reason = wait.phase.removesuffix(")").partition("(")
    if state == "capacity_pending" and wait.operation:
        return f"Queued for capacity ({reason})"
    return _PROGRESS_TEXTS.get(wait.action, "Waiting") + (f": {reason}" if reason else "")


async def answer(
    context: ServerRequestContext[Any], name: str, work: Callable[[Trace], Awaitable[Fields]], patience: float
) -> types.CallToolResult:
    outcome, waited = await attempt(context, name, work, patience)
    fields: Fields = {"error": describe_error(outcome)} if isinstance(outcome, KeyvmError) else outcome
    if isinstance(outcome, KeyvmError) and outcome.reason == "in_progress":
        if outcome.operation_id:
            fields["next"] = "Call operation_wait with this operation_id until it succeeds, then go on."
    elif (
        isinstance(outcome, KeyvmError)
        and {outcome.code, outcome.details.get("error_code")} & set(_BUGS)
        and name != "send_feedback"
    ):
        fields["feedback"] = _SUGGESTION
    return tool_result(fields | describe_waits(waited), is_error=isinstance(outcome, KeyvmError))


async def attempt(
    context: ServerRequestContext[Any],
    name: str,
    work: Callable[[Trace], Awaitable[R]],
    patience: float,
) -> tuple[R | KeyvmError, Trace]:
    """Run the work. Return its result or its error, and what it waited for."""
    started = time.monotonic()
    outcome: R | KeyvmError
    with _reporting_progress(context, name) as on_progress, trace(on_progress, patience) as waited:
        try:
            outcome = await work(waited)
        except KeyvmError as error:
            outcome = error
        except Exception as error:
            log.exception("tool failed", extra={"fields": {"tool": name}})
            hint = "This is a bug in keyvm. The MCP server's log has the details."
            outcome = KeyvmError("internal_error", f"{type(error).__name__} in {name}.", hint=hint)
    code = outcome.code if isinstance(outcome, KeyvmError) else None
    # Arguments and results may hold secrets, so they are never logged.
    summary = {"tool": name, "ms": round((time.monotonic() - started) * 1000), "error": code}
    log.log(logging.INFO if code else logging.DEBUG, "tool call", extra={"fields": summary})
    return outcome, waited


@contextlib.contextmanager
def deadline(seconds: float) -> Iterator[None]:
    with anyio.move_on_after(seconds) as scope:
        yield
    if scope.cancelled_caught:
        raise KeyvmError(
            "timeout",
            f"The call did not finish within {round(seconds * 1000)} ms.",
            hint="It may have had its effect. Check, then call again with a larger timeout_ms.",
            retryable=True,
        )


@contextlib.contextmanager
def _reporting_progress(context: ServerRequestContext[Any], name: str) -> Iterator[Callable[[Wait], None]]:
    """Tell the client of each new phase, and every few seconds that the call is alive."""
    if not context.meta or context.meta.get("progress_token") is None:
        yield lambda _: None
        return
    changed = asyncio.Event()
    started = time.monotonic()
    latest: Wait | None = None

    def on_progress(wait: Wait) -> None:
        nonlocal latest
        latest = wait
        changed.set()

    async def report() -> None:
        for count in itertools.count(1):
            with anyio.move_on_after(_PROGRESS_SECONDS):
                await changed.wait()
            changed.clear()
            if latest and latest.outcome == "pending":
                message = _in_words(latest)
            else:
                message = f"Running {name} for {time.monotonic() - started:.0f} s"
            await context.session.report_progress(count, message=message)

    reporter = asyncio.create_task(report())
    try:
        yield on_progress
    finally:
        reporter.cancel()
