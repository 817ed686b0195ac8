"""The part of a suspend that can be called off, and how far one has come."""

import asyncio
from datetime import timedelta
from typing import Literal

from keyvm.errors import KeyvmError
from keyvm.models.workspaces import SuspendProgress
from keyvm.store.records import OperationRecord
from keyvm.workspaces.controller import Workspace
from keyvm.workspaces.machine.driver import LONGEST_FREEZE_SECONDS, Power, drain
from keyvm.workspaces.operations.runner import OperationHandle
from keyvm.workspaces.refusals import CanceledError

_PREPARING = "preparing_snapshot"
_AFTERWARDS: dict[str, Literal["resume", "retry_tools", "inspect_failure"]] = {
    "succeeded": "resume",
    "canceled": "retry_tools",
    "failed": "inspect_failure",
}


async def prepare(power: Power, workspace: Workspace, step: OperationHandle) -> None:
    """Freeze it, or raise CanceledError with the workspace as it was."""
    was_resident = workspace.residency == "resident"
    if workspace.transfers:
        waits = [asyncio.create_task(drain(workspace)), asyncio.create_task(step.called_off.wait())]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
    if not step.called_off.is_set():
        await power.freeze(workspace, drains=False)
    if step.called_off.is_set():
        if was_resident:
            await power.wake(workspace)
        workspace.end_suspend_request()
        raise CanceledError("suspend_canceled", "The suspend was canceled.", hint="The workspace runs on.")
    step.report("capturing")


def progress_of(workspace: Workspace, operation: OperationRecord) -> SuspendProgress:
    if operation.kind != "suspend":
        message = f"That operation is of the kind {operation.kind}."
        raise KeyvmError("conflict", message, reason="not_a_suspend", hint="Give the id of a suspend.")
    called_off = bool(operation.input.get("called_off"))
    phase = (
        "done"
        if operation.completed_at
        else "recovering"
        if called_off
        else operation.state_reason or _PREPARING
    )
    deadline = operation.started_at and operation.started_at + timedelta(seconds=LONGEST_FREEZE_SECONDS)
    return SuspendProgress(
        operation_id=operation.id,
        state=operation.state,
        workspace_state=workspace.state,
        phase=phase,
        cancelable=phase == _PREPARING and workspace.state != "suspended",
        safe_action=_AFTERWARDS.get(operation.state, "wait_for_terminal"),
        phase_started_at=operation.updated_at,
        deadline_at=deadline if phase == _PREPARING else None,
        accepted=called_off or None,
    )


def require_open_window(progress: SuspendProgress, daemon_is_stopping: bool) -> None:
    if daemon_is_stopping or not progress.cancelable:
        raise KeyvmError(
            "conflict",
            "The workspace is being saved, or has been, so the suspend cannot be canceled.",
            reason="cancellation_window_closed",
            hint="Resume it, which loses nothing.",
        )
