"""What each operation does. All converge on their goal, so after a crash they are simply run again."""

from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from keyvm import metrics
from keyvm.errors import KeyvmError
from keyvm.images.shelf import Report
from keyvm.models.workspaces import OperationResult
from keyvm.runtimes.abilities import runtime_with
from keyvm.runtimes.choice import Runtimes
from keyvm.runtimes.contract import Blueprint, CannotRestoreError
from keyvm.store.records import WorkspaceRecord, now
from keyvm.templates.catalog import Catalog
from keyvm.templates.sources import Sources
from keyvm.workspaces import refusals
from keyvm.workspaces.config import attachments
from keyvm.workspaces.config.shapes import require_abilities, shape_of
from keyvm.workspaces.controller import Workspace
from keyvm.workspaces.machine.drafts import Fill, fill_folder
from keyvm.workspaces.machine.driver import Power
from keyvm.workspaces.machine.sizing import memory_to_start, todays_agent
from keyvm.workspaces.operations import suspend
from keyvm.workspaces.operations.runner import OperationHandle

_CAUSES = {
    "host_lost": "its machine stopped without being saved",
    "runtime_changed": "the host's processor or its runtime has changed",
    "memory_image_damaged": "its saved memory is damaged",
    "guest_unresponsive": "it did not answer after its memory was restored",
    "deleted_files_open": "a process held a deleted file open, which its runtime cannot save",
    "upgraded": "it was upgraded",
    "volume_attached": "it got its first volume, which needs another device",
    "copied": "it is a copy of another's disk",
    "open_files_gone": "a file that a process held open was deleted on the host",
}


def _cold_boot_notice(reason: str) -> str:
    files = "Its files are kept"
    if reason == "host_lost":
        files += ", apart from what commands wrote in the last seconds without syncing"
    return (
        f"The workspace was booted from its disk, because {_CAUSES[reason]}. {files}. "
        "No process survived: start servers and background commands again."
    )


def _suspend_notice(reason: str) -> str:
    return (
        f"Every file is saved, but no process, because {_CAUSES[reason]}. The next call boots the workspace. "
        f"The {runtime_with('saving_open_files')} runtime can save such processes."
    )


def _unadmitted(workspace: Workspace) -> KeyvmError:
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


class Transitions:
    """Callers hold the workspace's lock."""

    def __init__(
        self,
        power: Power,
        runtimes: Runtimes,
        catalog: Catalog,
        sources: Sources,
        queue_seconds: float,
    ) -> None:
        self._power = power
        self._runtimes = runtimes
        self._catalog = catalog
        self._sources = sources
        self._queue_time = timedelta(seconds=queue_seconds)

    async def start(self, workspace: Workspace, step: OperationHandle) -> OperationResult:
        """Open or resume."""
        if workspace.state == "running":
            await self._power.catch_up_on_size(workspace)
            return OperationResult()
        if workspace.is_file_first:
            workspace.enter("starting")
            workspace.enter("running")
            return OperationResult()
        is_new = workspace.state == "creating" or not workspace.folder.exists()
        workspace.enter("starting" if is_new else "resuming")
        try:
            if not workspace.folder.exists():
                await self._create(workspace, step.report)
            result = await self._run(workspace, step, is_new=is_new)
        except Exception:
            if workspace.state != "suspended":
                workspace.enter("failed")
            raise
        if is_new:
            return OperationResult(start_path="template_snapshot" if result.memory_restored else "cold_boot")
        workspace.observe(epoch=workspace.record.epoch + 1)
        return result

    async def _admit(self, workspace: Workspace, step: OperationHandle, mib: int) -> None:
        deadline = (step.record.started_at or now()) + self._queue_time

        def keeps_waiting(position: int) -> bool:
            details = {"deadline_at": deadline.isoformat(), "queue_position": position}
            waiting = {"code": "capacity_pending", "message": "It waits for memory.", "details": details}
            if step.record.error != waiting:
                step.show(
                    replace(
                        step.record, state="capacity_pending", state_reason="host_capacity", error=waiting
                    )
                )
            return workspace.record.desired_state == "running" and now() < deadline

        try:
            if not await self._power.admission.admit(workspace, mib, keeps_waiting):
                raise _unadmitted(workspace)
        except KeyvmError:
            workspace.enter("suspended")
            raise
        if step.record.error:
            step.show(replace(step.record, state="running", state_reason=None, error=None))

    async def _create(self, workspace: Workspace, report: Report) -> None:
        runtime = (await self._runtimes.choose(report)).runtime

        def planned(record: WorkspaceRecord) -> WorkspaceRecord:
            return self._with_immutable_paths(workspace, replace(record, runtime=runtime.name))

        record = planned(workspace.record)
        require_abilities(record, self._power.private_to_host)
        base = await self._sources.base(runtime, self._catalog.version_of(record), record.image, report)
        shape = shape_of(record)
        applied = {
            "cpus": shape.cpus,
            "memory_mib": shape.memory_mib,
            "disk_gib": shape.disk_gib,
            "agent": todays_agent(),
        }
        await workspace.update(
            lambda record: replace(
                planned(record), defaults=base.defaults, base=base.folder.name, applied=applied
            )
        )
        snapshot = await self.snapshot_for(workspace, await runtime.blueprint(base, shape, report), report)
        await fill_folder(runtime, workspace.folder, lambda draft: runtime.instantiate(snapshot, draft))

    async def snapshot_for(self, workspace: Workspace, blueprint: Blueprint, report: Report) -> Path:
        version, with_services = (
            self._catalog.version_of(workspace.record),
            workspace.record.purpose != "scratch",
        )
        return await self._sources.snapshot(
            workspace.runtime, version, blueprint, report, with_services=with_services
        )

    def _with_immutable_paths(self, workspace: Workspace, record: WorkspaceRecord) -> WorkspaceRecord:
        """A build's base is all its own to change, and a copy keeps the paths of its original."""
        version = self._catalog.version_of(record)
        if version.immutable_paths and (record.purpose != "scratch" or workspace.principal.is_file_first):
            images = self._sources.images.relative_to(workspace.home)
            return attachments.follow(record, self._catalog.newest_like(version), images)
        return record

    async def _run(
        self, workspace: Workspace, step: OperationHandle, *, is_new: bool = False
    ) -> OperationResult:
        if self._with_immutable_paths(workspace, workspace.record) != workspace.record:
            await workspace.update(lambda record: self._with_immutable_paths(workspace, record))
        await workspace.keeping.bring_images(attachments.images_of(workspace.record))
        await self._power.close_reader(workspace)
        # A daemon that died after the boot has left the machine, and this note of why.
        reason: str | None = step.record.input.get("cold_boot_reason")
        try:
            if workspace.machine:
                await self._power.wake(workspace)
            else:
                await self._admit(workspace, step, memory_to_start(workspace))
                await self._power.restore(workspace)
        except CannotRestoreError as error:
            reason = reason or error.reason
            await self._boot(
                workspace, step, reason, tells=not is_new and workspace.record.purpose != "scratch"
            )
        result = OperationResult(resume_path="local_cache", memory_restored=True)
        if reason:
            result = OperationResult(
                resume_path="cold_boot",
                memory_restored=False,
                cold_boot_reason=reason,
                notice=_cold_boot_notice(reason),
            )
        await self._power.catch_up_on_size(workspace)
        workspace.observe(failure=None)
        workspace.enter("running")
        workspace.note_use()
        return result

    async def _boot(self, workspace: Workspace, step: OperationHandle, reason: str, *, tells: bool) -> None:
        """The notice is stored before the boot, so that no crash can leave the loss untold."""
        notice = _cold_boot_notice(reason) if tells else None
        await workspace.commit(
            lambda record: step.with_input(replace(record, notice=notice), cold_boot_reason=reason)
        )
        await self._admit(workspace, step, shape_of(workspace.record).memory_mib)
        step.report("Booting from the disk")
        metrics.COLD_BOOTS.labels(reason).inc()
        await self._power.boot(workspace)

    async def suspend(self, workspace: Workspace, step: OperationHandle) -> OperationResult:
        if workspace.state not in ("running", "suspended"):
            raise refusals.not_running()
        result = OperationResult(durable=False)
        if workspace.state == "running":
            workspace.enter("suspending")
            try:
                await suspend.prepare(self._power, workspace, step)
                if loss := await self._power.save(workspace):
                    result.cold_boot_reason, result.notice = loss, _suspend_notice(loss)
            except Exception:
                workspace.enter("running")
                raise
            workspace.enter("suspended")
        workspace.end_suspend_request()
        return result

    async def fork(self, copy: Workspace, step: OperationHandle, capture: Fill) -> OperationResult:
        copy.enter("forking")
        try:
            if not copy.folder.exists():
                await fill_folder(copy.runtime, copy.folder, capture)
            await copy.keeping.secure(copy)
            result = await self._run(copy, step)
        except Exception:
            # Without a disk there is nothing to keep, and an open must not find an empty "copy".
            if not copy.folder.exists():
                self._bury(copy)
            elif copy.state != "suspended":
                copy.enter("failed")
            raise
        return result.model_copy(update={"start_path": "fork", "durable": True})

    async def delete(self, workspace: Workspace) -> OperationResult:
        if workspace.state != "deleted":
            workspace.enter("deleting")
            await self._power.close_reader(workspace)
            await self._power.switch_off(workspace)
            if workspace.folder.exists():
                await workspace.runtime.remove(workspace.folder)
            self._bury(workspace)
        return OperationResult()

    def _bury(self, workspace: Workspace) -> None:
        workspace.enter("deleted")
        workspace.end_suspend_request()
        workspace.observe(desired_state="deleted", deleted_at=now())
