"""The operation that saves a workspace and stops its machine, and the report of its progress."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from keyvm.common.errors import KeyvmError
from keyvm.models.workspaces import OperationResult, SuspendProgress
from keyvm.protocol.concurrency import until_first_ends
from keyvm.store.records import OperationRecord
from keyvm.workspaces import refusals
from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.machine import losses
from keyvm.workspaces.machine.driver import LONGEST_PAUSE_SECONDS, drain
from keyvm.workspaces.operations.base import Operation, Toolbox
from keyvm.workspaces.operations.handle import OperationHandle

_PREPARING = "preparing_snapshot"
_AFTERWARDS: dict[str, Literal["resume", "retry_tools", "inspect_failure"]] = {
    "succeeded": "resume",
    "canceled": "retry_tools",
    "failed": "inspect_failure",
}


@dataclass(frozen=True)
class Suspend(Operation):
    kind = "suspend"
    goal = "suspended"
    states = ("running", "suspended")
    # With this, processes that cannot be saved are given up. Without it, the suspend fails.
    force: bool = False
    # The daemon wants the machine to stop working, so it stays frozen if it cannot be saved.
    automatic: bool = False

    def can_join(self, last: OperationRecord) -> bool:
        has_force = last.input.get("force") or not self.force
        return last.kind == "suspend" and has_force and not last.input.get("called_off")

    async def run(self, turn: Turn, handle: OperationHandle, tools: Toolbox) -> OperationResult:
        workspace = turn.workspace
        result = OperationResult(durable=False)
        if workspace.state == "running":
            turn.enter("suspending")
            try:
                await self._save(turn, handle)
            except Exception:
                turn.enter("running")
                raise
            turn.enter("suspended")
            if loss := workspace.runtime.memory_loss(workspace.folder):
                result.cold_boot_reason = loss.reason
                result.notice = losses.suspend_notice(loss)
        workspace.observe(suspend_requested_at=None, suspend_after_seconds=None)
        return result

    async def _save(self, turn: Turn, handle: OperationHandle) -> None:
        workspace = turn.workspace
        was_awake = workspace.residency == "resident"
        if workspace.activity.transfers:
            await until_first_ends(drain(workspace), handle.called_off.wait())
        if not handle.called_off.is_set():
            await turn.machine.pause(drains=False)
        if handle.called_off.is_set():
            if was_awake:
                await turn.machine.wake()
            workspace.observe(suspend_requested_at=None, suspend_after_seconds=None)
            raise refusals.CanceledError(
                "suspend_canceled", "The suspend was canceled.", hint="The workspace runs on."
            )
        handle.report("capturing")
        try:
            await turn.machine.save(force=self.force)
        except losses.NotSavableError as error:
            if self.automatic:
                workspace.notices.add(f"{error.message} It was frozen instead.")
            elif was_awake:
                await turn.machine.wake()
            raise


def progress_of(workspace: WorkspaceController, operation: OperationRecord) -> SuspendProgress:
    if operation.kind != "suspend":
        message = f"That operation is of the kind {operation.kind}."
        raise KeyvmError("conflict", message, reason="not_a_suspend", hint="Give the id of a suspend.")
    called_off = bool(operation.input.get("called_off"))
    phase = operation.state_reason or _PREPARING
    if operation.completed_at:
        phase = "done"
    elif called_off:
        phase = "recovering"
    deadline = operation.started_at and operation.started_at + timedelta(seconds=LONGEST_PAUSE_SECONDS)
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
