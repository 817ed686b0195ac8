"""The operation that changes a workspace's size, and its account of what applies when."""

import contextlib
import os
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from keyvm.common.errors import KeyvmError
from keyvm.models.sizes import CpuResized, DiskResized, MemoryResized, ResizeRequest
from keyvm.models.workspaces import OperationResult
from keyvm.store.records import OperationRecord
from keyvm.workspaces.config import shapes
from keyvm.workspaces.config.shapes import Size
from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.machine.sizing import within_reach
from keyvm.workspaces.operations.base import Operation, Toolbox
from keyvm.workspaces.operations.handle import OperationHandle

_AMOUNTS = ("cpu_millis", "memory_mib", "memory_mib_held", "disk_gib")


def target_of(workspace: WorkspaceController, request: ResizeRequest, host_mib: int) -> Size:
    if not request.model_dump(exclude={"at_least"}, exclude_none=True):
        raise shapes.invalid("caps", "nothing_to_resize", "No size was given.", "Name at least one.")
    if request.at_least:
        has = Size.of(workspace.record).caps
        enough = [name for name in _AMOUNTS if (getattr(request, name) or 0) <= (getattr(has, name) or 0)]
        request = request.model_copy(update=dict.fromkeys(enough))
    return shapes.resized(workspace.record, request, host_mib)


@dataclass(frozen=True)
class Resize(Operation):
    kind = "resize"
    needs_disk = True
    request: ResizeRequest

    def input(self) -> dict[str, Any]:
        return self.request.model_dump(exclude_none=True)

    @classmethod
    def from_record(cls, record: OperationRecord) -> Self:
        return cls(ResizeRequest(**record.input), id=record.id)

    async def run(self, turn: Turn, handle: OperationHandle, tools: Toolbox) -> OperationResult:
        workspace = turn.workspace
        host_mib = tools.host.admission.budget_mib
        before = Size.of(workspace.record)
        target = target_of(workspace, self.request, host_mib)
        if workspace.state != "running":
            await workspace.update(target.applied_to)
        else:
            await turn.machine.wake()
            await workspace.update(target.applied_to)
            try:
                await turn.machine.resize()
            except KeyvmError:
                workspace.observe(**asdict(before))
                with contextlib.suppress(KeyvmError):
                    await turn.machine.resize()
                raise
        return _account(workspace, self.request, before, host_mib)


def _account(
    workspace: WorkspaceController, request: ResizeRequest, before: Size, host_mib: int
) -> OperationResult:
    target = Size.of(workspace.record)
    applied = workspace.record.applied
    reach = within_reach(workspace, target)
    result = OperationResult()

    def timing(is_in_reach: bool, obstacle: str) -> dict[str, Any]:
        if not is_in_reach:
            return {"applies_at": "next_start", "reason": obstacle if workspace.can("hotplug") else "runtime"}
        return (
            {"applies_at": "now"}
            if workspace.state == "running"
            else {"applies_at": "resume", "reason": "suspended"}
        )

    if request.memory_mib or request.memory_mib_held or request.allocation_mode:
        when = timing(
            replace(reach, cpus=target.cpus) == target,
            "region" if reach.memory_mib < target.memory_mib else "below_base",
        )
        converged = target.least_mib <= applied["memory_mib"] <= target.memory_mib
        stalled = when["applies_at"] == "now" and applied["memory_mib"] > target.memory_mib
        at_maximum = target.memory_mib >= host_mib
        result.memory = MemoryResized(
            **when,
            requested_mib=request.memory_mib,
            target_mib=target.memory_mib,
            previous_mib=before.memory_mib,
            applied_mib=reach.memory_mib if converged else applied["memory_mib"],
            allocation_mode=target.caps.allocation_mode,
            held_mib=target.least_mib,
            converged=converged,
            at_maximum=at_maximum,
            limit_reason="shrink_stalled" if stalled else "host_capacity" if at_maximum else None,
        )
    if request.cpu_millis:
        result.cpu = CpuResized(
            **timing(reach.cpus == target.cpus, "boot_vcpus"),
            requested_millis=request.cpu_millis,
            target_millis=target.cpus * 1000,
            previous_millis=before.cpus * 1000,
            applied_millis=applied["cpus"] * 1000,
            at_maximum=target.cpus >= (os.cpu_count() or 1),
        )
    if request.disk_gib:
        result.disk = DiskResized(
            **timing(True, ""),
            requested_gib=request.disk_gib,
            target_gib=target.disk_gib,
            previous_gib=before.disk_gib,
            applied_gib=applied["disk_gib"],
        )
    return result
