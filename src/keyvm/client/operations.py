"""Starts lifecycle operations and waits for them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote

import anyio

from keyvm.client.connection.transport import Transport
from keyvm.client.connection.wire import Exchange, once, parse
from keyvm.client.tracing import Wait, begin_wait, is_out_of_patience
from keyvm.common.errors import KeyvmError
from keyvm.models.workspaces import LifecycleReply, Operation, OperationReply, WorkspaceView

# Most operations finish within this time. For a slower one, the caller should soon learn its id and progress.
_FIRST_HOLD_SECONDS = 2
_POLL_HOLD_SECONDS = 20
# Waits end this long before the caller's own deadline, so that their error can name the operation.
_DEADLINE_MARGIN_SECONDS = 0.25
_READ_MARGIN_SECONDS = 0.75


def seconds_left() -> float:
    """Return the time until the nearest anyio deadline around this task."""
    return anyio.current_effective_deadline() - anyio.current_time()


def allowed_wait(timeout: float | None) -> float:
    return min(math.inf if timeout is None else timeout, seconds_left() - _DEADLINE_MARGIN_SECONDS)


def read_wait_ms(wait: float) -> int:
    """Return how long a read may wait for output and still be answered before the deadline."""
    return round(max(0, min(wait, seconds_left() - _READ_MARGIN_SECONDS)) * 1000)


async def perform(
    transport: Transport, action: str, exchange: Exchange, *, wait: bool, timeout: float | None
) -> tuple[LifecycleReply, Wait]:
    """Send a lifecycle request and, with `wait`, follow its operation to the end."""
    hold = (
        int(min(_FIRST_HOLD_SECONDS, max(0, allowed_wait(timeout) - _DEADLINE_MARGIN_SECONDS))) if wait else 0
    )
    exchange.headers |= once() | ({"Prefer": f"wait={hold}"} if hold else {})
    with _waiting(action, "request(held)" if hold else "request", timeout) as progress:
        try:
            reply = parse(LifecycleReply, await transport.send(exchange))
        finally:
            progress.retries = exchange.resends
        progress.observe(reply.operation)
        if reply.operation and wait and not reply.operation.done:
            reply.operation = await _follow(transport, reply.operation, progress, durable=False)
            progress.enter("view")
            reply.workspace = await read_view(transport, reply.workspace.id)
        if reply.operation:
            raise_if_failed(reply.operation)
        return reply, progress


async def wait_for(
    transport: Transport, operation_id: str, durable: bool, timeout: float | None
) -> Operation:
    with _waiting("wait", "request", timeout) as progress:
        return await _follow(transport, await read_operation(transport, operation_id), progress, durable)


async def wait_until_ended(transport: Transport, operation: Operation, timeout: float | None) -> Operation:
    """Wait until the operation has ended, and return it even if it failed."""
    with _waiting("wait", "request", timeout) as progress:
        progress.observe(operation)
        while not operation.done:
            _require_patience(progress)
            progress.observe(operation := await read_operation(transport, operation.id, held=True))
        return operation


async def wait_until_durable(transport: Transport, progress: Wait, timeout: float | None) -> Operation:
    """Continue the wait for an operation that has succeeded, until its saved state is on disk."""
    assert progress.operation
    with _bounded(progress, None if timeout is None else timeout - progress.seconds):
        progress.phase = "durability"
        return await _follow(transport, progress.operation, progress, durable=True)


async def read_view(transport: Transport, workspace_id: str) -> WorkspaceView:
    return await transport.call(WorkspaceView, "GET", f"/v1/workspaces/{quote(workspace_id, safe='')}")


async def read_operation(transport: Transport, operation_id: str, *, held: bool = False) -> Operation:
    headers = {"Prefer": f"wait={_POLL_HOLD_SECONDS}"} if held else {}
    exchange = Exchange("GET", f"/v1/operations/{quote(operation_id, safe='')}", headers=headers)
    return parse(OperationReply, await transport.send(exchange)).operation


async def _follow(transport: Transport, operation: Operation, progress: Wait, durable: bool) -> Operation:
    while True:
        progress.observe(operation)
        raise_if_failed(operation)
        if operation.done:
            if not durable or _is_durable(operation):
                return operation
            progress.enter("durability")
        _require_patience(progress)
        operation = await read_operation(transport, operation.id, held=True)


def _require_patience(progress: Wait) -> None:
    operation = progress.operation
    if operation and operation.state == "running" and operation.state_reason and is_out_of_patience():
        raise _timed_out(progress)


def _is_durable(operation: Operation) -> bool:
    result = operation.result
    if result and result.durability and result.durability.state == "lost":
        raise KeyvmError(
            "durability_lost",
            f"The {operation.kind} succeeded, but its saved state never became durable.",
            reason=result.durability.reason,
            hint="Suspend the workspace again, and leave it alone until that is durable.",
            operation_id=operation.id,
        )
    return not result or result.durable is not False


def raise_if_failed(operation: Operation) -> None:
    if not operation.done or operation.state == "succeeded":
        return
    cause = operation.error
    raise KeyvmError(
        "operation_failed",
        f"The {operation.kind} failed: {cause.message}" if cause else f"The {operation.kind} was canceled.",
        retryable=bool(cause and cause.retryable),
        details=cause.details | {"error_code": cause.code} if cause else None,
        operation_id=operation.id,
    )


@contextmanager
def _waiting(action: str, phase: str, timeout: float | None) -> Iterator[Wait]:
    progress = begin_wait(action, phase)
    with _bounded(progress, timeout):
        yield progress


@contextmanager
def _bounded(progress: Wait, timeout: float | None) -> Iterator[None]:
    outcome = "failed"
    try:
        with anyio.move_on_after(allowed_wait(timeout)) as scope:
            yield
        if scope.cancelled_caught:
            outcome = "timed_out"
            raise _timed_out(progress)
        outcome = progress.operation.state if progress.operation else "succeeded"
    except KeyvmError as error:
        if error.reason == "already_running":
            outcome = "succeeded"
        elif error.code == "timeout":
            outcome = "timed_out"
        raise
    finally:
        progress.finish(outcome)


def _timed_out(progress: Wait) -> KeyvmError:
    operation = progress.operation
    if not operation:
        message = f"The daemon did not answer the {progress.action} request in time."
        return KeyvmError("timeout", message, hint="Try again with more time.", retryable=True)
    queued = operation.error.details if operation.error else {}
    until = f", where it waits for memory until {queued['deadline_at']}" if "deadline_at" in queued else ""
    step = f" {operation.state_reason}." if operation.state == "running" and operation.state_reason else ""
    return KeyvmError(
        "timeout",
        f"The {operation.kind} is taking longer than this call may wait. "
        f"It goes on in the daemon{until}.{step}",
        reason="in_progress" if step else None,
        hint=f"Wait for operation {operation.id}, or repeat the call.",
        retryable=True,
        details={"last_state": operation.state, "last_reason": operation.state_reason, **queued},
        operation_id=operation.id,
    )
