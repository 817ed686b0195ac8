"""The operations that open a key or resume a workspace. They differ only in their name."""

from typing import ClassVar

from keyvm.models.workspaces import OperationKind, OperationResult
from keyvm.store.records import OperationRecord
from keyvm.workspaces.controller import Turn
from keyvm.workspaces.operations.base import Operation, Toolbox
from keyvm.workspaces.operations.handle import OperationHandle
from keyvm.workspaces.operations.start import START_KINDS, start
from keyvm.workspaces.operations.upgrade import Upgrade


class Resume(Operation):
    kind: ClassVar[OperationKind] = "resume"
    goal = "running"

    def can_join(self, last: OperationRecord) -> bool:
        return last.kind in START_KINDS

    async def run(self, turn: Turn, handle: OperationHandle, tools: Toolbox) -> OperationResult:
        is_upgrade_due = turn.workspace.record.upgrade_pending and turn.workspace.state == "suspended"
        if is_upgrade_due or handle.record.input.get("has_run"):
            return await Upgrade().run(turn, handle, tools)
        return await start(turn, handle, tools)


class Open(Resume):
    kind = "open"
