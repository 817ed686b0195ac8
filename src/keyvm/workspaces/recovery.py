"""Going on from where an earlier daemon stopped, or another node of a cluster."""

from dataclasses import dataclass, replace

from keyvm.common.events import Events
from keyvm.store.database import Store
from keyvm.store.records import OperationRecord, WorkspaceRecord
from keyvm.workspaces.bursts.service import Bursts, RunBurst
from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.events import CountByUse, WorkspaceChanged
from keyvm.workspaces.machine.admission import Admission
from keyvm.workspaces.machine.drafts import DRAFT_SUFFIX
from keyvm.workspaces.operations.base import Operation
from keyvm.workspaces.operations.checkpoint import Checkpoint
from keyvm.workspaces.operations.delete import Delete
from keyvm.workspaces.operations.fork import Fork
from keyvm.workspaces.operations.handle import OperationHandle
from keyvm.workspaces.operations.reset import Reset
from keyvm.workspaces.operations.resize import Resize
from keyvm.workspaces.operations.resume import Open, Resume
from keyvm.workspaces.operations.rollback import Rollback
from keyvm.workspaces.operations.runner import OperationRunner
from keyvm.workspaces.operations.suspend import Suspend
from keyvm.workspaces.operations.upgrade import ScheduleUpgrade, Upgrade
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.scratch.machines import Scratch
from keyvm.workspaces.tasks import Tasks

_OPERATIONS: list[type[Operation]] = [
    Open,
    Resume,
    Suspend,
    Fork,
    Checkpoint,
    Rollback,
    Reset,
    Resize,
    Upgrade,
    Delete,
]
_BY_KIND = {operation.kind: operation for operation in _OPERATIONS}


@dataclass
class Recovery:
    store: Store
    events: Events
    tasks: Tasks
    admission: Admission
    registry: Registry
    runner: OperationRunner
    bursts: Bursts
    scratch: Scratch

    async def reconcile(self) -> None:
        """Make the store and what really runs agree, and go on with whatever the last daemon left undone."""
        await self.bursts.load()
        for folder in list(self.registry.machines.iterdir()):
            if not (workspace := await self.registry.find(folder.stem)):
                continue
            if folder.suffix == DRAFT_SUFFIX:
                await workspace.runtime.remove(folder)
            elif not await workspace.run(lambda turn: turn.machine.adopt()):
                self.registry.unload(workspace)
        # The adopted machines count with their sizes, which together may be more than the host has.
        for workspace in list(self.admission.promised):
            if self.admission.is_overcommitted:
                await self.events.emit_and_wait(CountByUse(workspace))
        for record in await self.store.find(WorkspaceRecord, observed_state="running", mode="processful"):
            await self.go_on_running(self.registry.load(record))
        for operation in await self.store.unfinished_operations():
            owner = await self.registry.find(operation.workspace_id)
            assert owner
            self.run_again(owner, operation)
        await self.scratch.remove_leftovers()

    async def go_on_running(self, workspace: WorkspaceController) -> None:
        """Take up a workspace that is stored as running. Its machine has been adopted, if it has one."""
        is_saved = workspace.is_remote or workspace.runtime.is_saved(workspace.folder)
        if not is_saved:
            # The workspace was awake when the last daemon ended, which may not have stored that.
            workspace.note_work()
        if not workspace.machine and (workspace.is_remote or workspace.runtime.is_durable(workspace.folder)):
            self.events.emit(WorkspaceChanged(workspace))
        elif workspace.machine or is_saved:
            self.tasks.spawn(self._wake(workspace))
        else:
            await workspace.run(_mark_suspended)

    async def _wake(self, workspace: WorkspaceController) -> None:
        """Wake a workspace, which may have been paused or saved for a step that never came."""

        async def wake(turn: Turn) -> None:
            if not turn.machine.is_shrunk:
                await turn.machine.wake_if_running()

        await workspace.run(wake)
        self.events.emit(WorkspaceChanged(workspace))
        await workspace.sessions.revive_known_to(workspace.agent)

    def run_again(self, workspace: WorkspaceController, record: OperationRecord) -> None:
        if record.completed_at:
            self.tasks.spawn(self.runner.settle(workspace, OperationHandle(record)))
        else:
            self.runner.submit(
                workspace, self._operation_of(record), OperationHandle(replace(record, state="queued"))
            )

    def _operation_of(self, record: OperationRecord) -> Operation:
        if record.kind == "burst":
            return RunBurst(record.input["session_id"], self.bursts, id=record.id)
        if record.input.get("at") == "next_resume":
            return ScheduleUpgrade.from_record(record)
        return _BY_KIND[record.kind].from_record(record)


async def _mark_suspended(turn: Turn) -> None:
    turn.enter("suspended")
    await turn.workspace.store_facts()
