"""Starting a workspace's machine, which opens, resumes, forks, rollbacks, resets and upgrades all do."""

from dataclasses import replace
from functools import partial

from keyvm.common import metrics
from keyvm.common.errors import KeyvmError
from keyvm.models.workspaces import OperationResult
from keyvm.runtimes.contract import CannotRestoreError, MemoryLoss
from keyvm.store.records import now
from keyvm.workspaces import refusals
from keyvm.workspaces.config import attachments, mounts
from keyvm.workspaces.config.shapes import shape_of
from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.machine import losses, sizing
from keyvm.workspaces.operations.base import Toolbox
from keyvm.workspaces.operations.handle import OperationHandle

START_KINDS = ("open", "resume", "fork")


async def start(turn: Turn, handle: OperationHandle, tools: Toolbox) -> OperationResult:
    """Bring the workspace to `running` from any state, making its machine first if it has none."""
    workspace = turn.workspace
    if workspace.state == "running" and mounts.need_boot(workspace.record):
        await turn.machine.save(force=True)
        turn.enter("suspended")
    if workspace.state == "running":
        await _catch_up_on_size(turn)
        return OperationResult()
    if workspace.is_file_first:
        turn.enter("starting")
        turn.enter("running")
        return OperationResult()
    is_new = workspace.state == "creating" or not workspace.has_disk
    turn.enter("starting" if is_new else "resuming")
    try:
        if not workspace.has_disk:
            await tools.templates.create(workspace, handle.report)
        result = await restore_or_boot(turn, handle, tools, is_new=is_new)
    except Exception:
        if workspace.state != "suspended":
            turn.enter("failed")
        raise
    if is_new:
        return OperationResult(start_path="template_snapshot" if result.memory_restored else "cold_boot")
    workspace.observe(epoch=workspace.record.epoch + 1)
    return result


async def restore_or_boot(
    turn: Turn, handle: OperationHandle, tools: Toolbox, *, is_new: bool = False
) -> OperationResult:
    workspace = turn.workspace
    with_immutable_paths = partial(tools.templates.with_immutable_paths, workspace)
    if with_immutable_paths(workspace.record) != workspace.record:
        await workspace.update(with_immutable_paths)
    await tools.host.backend.download_images(attachments.images_of(workspace.record))
    # A daemon that died after the boot has left the machine, and this note of why it was booted.
    reason = handle.record.input.get("cold_boot_reason")
    notice = reason and (workspace.record.notice or losses.cold_boot_notice(MemoryLoss(reason)))
    try:
        if workspace.machine:
            await turn.machine.wake()
        else:
            await _admit(turn, handle, tools, sizing.memory_to_start(workspace))
            await turn.machine.restore()
    except CannotRestoreError as error:
        reason = reason or error.reason
        notice = notice or losses.cold_boot_notice(MemoryLoss(reason, error.held))
        # The notice is stored before the boot, so that no crash can leave the loss untold.
        untold = None if is_new or workspace.record.purpose == "scratch" else notice
        await workspace.commit(
            lambda record: handle.with_input(replace(record, notice=untold), cold_boot_reason=reason)
        )
        await _admit(turn, handle, tools, shape_of(workspace.record).memory_mib)
        handle.report("Booting from the disk")
        metrics.COLD_BOOTS.labels(reason).inc()
        await turn.machine.boot()
    await _catch_up_on_size(turn)
    workspace.observe(failure=None)
    turn.enter("running")
    workspace.note_use()
    if reason:
        return OperationResult(
            resume_path="cold_boot", memory_restored=False, cold_boot_reason=reason, notice=notice
        )
    return OperationResult(resume_path="local_cache", memory_restored=True)


async def _catch_up_on_size(turn: Turn) -> None:
    """Resize the machine if need be. A size that cannot be had must not keep it from running."""
    if sizing.needs_resizing(turn.workspace):
        await turn.machine.wake()
        try:
            await turn.machine.resize()
        except KeyvmError as error:
            turn.workspace.notices.add(f"The workspace does not have its new size yet. {error.message}")


async def _admit(turn: Turn, handle: OperationHandle, tools: Toolbox, mib: int) -> None:
    """Wait for memory, and show the place in the queue in the operation meanwhile."""
    workspace = turn.workspace
    admission = tools.host.admission
    deadline = (handle.record.started_at or now()) + admission.queue_time

    def keeps_waiting(position: int) -> bool:
        details = {"deadline_at": deadline.isoformat(), "queue_position": position}
        waiting = {"code": "capacity_pending", "message": "It waits for memory.", "details": details}
        if handle.record.error != waiting:
            handle.show(
                replace(handle.record, state="capacity_pending", state_reason="host_capacity", error=waiting)
            )
        return workspace.record.desired_state == "running" and now() < deadline

    # A cluster may hand the workspace to another node here, so nothing of it may be running.
    await turn.machine.close_reader()
    try:
        if not await admission.admit(workspace, mib, keeps_waiting):
            raise _unadmitted(workspace)
    except KeyvmError:
        turn.enter("suspended")
        raise
    if handle.record.error:
        handle.show(replace(handle.record, state="running", state_reason=None, error=None))


def _unadmitted(workspace: WorkspaceController) -> KeyvmError:
    if workspace.record.desired_state != "running":
        return refusals.CanceledError(
            "start_canceled", "It was suspended or deleted while it waited for memory."
        )
    return KeyvmError(
        "capacity_unavailable",
        "The host had no memory for it in time. Nothing was started.",
        hint="Suspend another workspace, or try again later.",
        retryable=True,
    )
