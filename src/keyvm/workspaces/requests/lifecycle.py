"""The requests about a workspace that exists, and what each means in the workspace's present state."""

from dataclasses import dataclass, replace

from keyvm.common.errors import KeyvmError
from keyvm.models.sizes import ResizeRequest
from keyvm.store.records import WorkspaceRecord, now
from keyvm.workspaces import refusals
from keyvm.workspaces.checkpoints import Checkpoints
from keyvm.workspaces.config.mounts import need_boot
from keyvm.workspaces.config.shapes import Size
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.machine.sizing import needs_resizing, upgrade_target
from keyvm.workspaces.operations.base import Operation
from keyvm.workspaces.operations.checkpoint import Checkpoint
from keyvm.workspaces.operations.delete import Delete
from keyvm.workspaces.operations.handle import OperationHandle
from keyvm.workspaces.operations.index import OperationIndex
from keyvm.workspaces.operations.reset import Reset
from keyvm.workspaces.operations.resize import Resize, target_of
from keyvm.workspaces.operations.resume import Open, Resume
from keyvm.workspaces.operations.rollback import Rollback
from keyvm.workspaces.operations.startup import is_unfinished
from keyvm.workspaces.operations.suspend import Suspend, progress_of, require_open_window
from keyvm.workspaces.operations.upgrade import ScheduleUpgrade, Upgrade
from keyvm.workspaces.record import Change, Edit, without_suspend_request
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.requests.dispatcher import Decision, Dispatcher, join_or_queue
from keyvm.workspaces.requests.limits import Limits
from keyvm.workspaces.requests.receipts import Attempt, Outcome


@dataclass
class Lifecycle:
    dispatcher: Dispatcher
    registry: Registry
    index: OperationIndex
    checkpoints: Checkpoints
    limits: Limits
    host_mib: int

    async def find_living(self, project_id: str, key: str) -> WorkspaceController | None:
        """Find the key's workspace. One that is being deleted is waited for, so that the key is free."""
        found = await self.registry.look_at_key(project_id, key)
        workspace = found and await self.registry.take(found.record)
        if workspace and workspace.record.desired_state == "deleted":
            if workspace.state != "deleted":
                await (await self.dispatcher.submit(workspace, Delete())).wait_for_end()
            return None
        return workspace

    async def is_taken(self, project_id: str, key: str) -> bool:
        found = await self.registry.look_at_key(project_id, key)
        if found and found.record.desired_state == "deleted":
            return bool(await self.find_living(project_id, key))
        return bool(found)

    async def add(
        self, workspace: WorkspaceController, operation: Operation, attempt: Attempt | None = None
    ) -> Outcome:
        """Queue an operation that counts as a use of the workspace."""

        def decide(record: WorkspaceRecord) -> Decision:
            workspace.require_living()
            if operation.goal == "running" or operation.kind == "burst":
                self.limits.require_slot(workspace)
            return join_or_queue(workspace, replace(record, last_used_at=now()), operation)

        return await self.dispatcher.request(workspace, attempt, decide)

    async def resume(
        self,
        workspace: WorkspaceController,
        attempt: Attempt | None,
        kind: type[Resume] = Resume,
        edit: Edit = lambda record: record,
    ) -> Outcome:
        """Resume the workspace. The outcome has no operation if it is running already."""

        def decide(before: WorkspaceRecord) -> Decision:
            workspace.require_living()
            record = without_suspend_request(edit(before))
            has_new_size = Size.of(record) != Size.of(before) or needs_resizing(workspace)
            has_work = has_new_size or need_boot(record) or (kind is Open and is_unfinished(record))
            if workspace.state == "running" and not workspace.operations and not has_work:
                return Decision(record, on_stored=workspace.note_use)
            if not workspace.is_file_first:
                self.limits.require_slot(workspace)
            return join_or_queue(workspace, record, kind())

        return await self.dispatcher.request(workspace, attempt, decide)

    async def ensure_running(
        self, workspace: WorkspaceController, seconds: float | None = None
    ) -> KeyvmError | None:
        """Resume a workspace that the daemon itself needs, wait for that, and return the resume's failure."""
        self.dispatcher.refuse_while_stopping()
        if resume := (await self.resume(workspace, None)).operation:
            await resume.wait_for_end(seconds)
            if resume.record.error:
                return refusals.failure_of(resume.record.error)
        return None

    async def suspend(
        self,
        workspace: WorkspaceController,
        attempt: Attempt | None = None,
        *,
        force: bool = False,
        automatic: bool = False,
    ) -> Outcome:
        """Suspend the workspace. If it is suspended already, the outcome is the suspend that did that."""

        def is_settled() -> bool:
            return workspace.state == "suspended" and not workspace.operations

        last = await self.index.latest(workspace.id) if is_settled() else None

        def decide(record: WorkspaceRecord) -> Decision:
            workspace.require_living()
            if last and is_settled() and (last.kind, last.record.state) == ("suspend", "succeeded"):
                return Decision(record, existing=last)
            return join_or_queue(workspace, record, Suspend(force, automatic))

        return await self.dispatcher.request(workspace, attempt, decide)

    async def suspend_when_idle(
        self, workspace: WorkspaceController, seconds: int, attempt: Attempt | None
    ) -> Outcome:
        def decide(record: WorkspaceRecord) -> Decision:
            workspace.require_living()
            refusals.require_suspendable(record)
            if workspace.operations and workspace.operations[-1].kind == "suspend":
                return Decision(record, existing=workspace.operations[-1])
            if workspace.state == "running" or workspace.operations:
                record = replace(record, suspend_requested_at=now(), suspend_after_seconds=seconds)
            return Decision(record)

        return await self.dispatcher.request(workspace, attempt, decide)

    async def cancel_suspend(self, workspace: WorkspaceController, suspend: OperationHandle) -> None:
        """Ask a suspend to stop. The suspend itself decides whether this has come in time."""

        def decide(record: WorkspaceRecord) -> Change:
            require_open_window(progress_of(workspace, suspend.record), self.dispatcher.is_stopping)
            return suspend.with_input(record, called_off=True)

        if not suspend.called_off.is_set():
            await workspace.commit(decide)
            suspend.called_off.set()

    async def checkpoint(
        self, workspace: WorkspaceController, label: str | None, attempt: Attempt | None
    ) -> Outcome:
        return await self.add(workspace, Checkpoint(label), attempt)

    async def roll_back(self, workspace: WorkspaceController, name: str, attempt: Attempt | None) -> Outcome:
        workspace.require_living()
        checkpoint = await self.checkpoints.find(workspace, name)
        return await self.add(workspace, Rollback(checkpoint.id, checkpoint.applied), attempt)

    async def reset(self, workspace: WorkspaceController, attempt: Attempt | None) -> Outcome:
        return await self.add(workspace, Reset(), attempt)

    async def upgrade(self, workspace: WorkspaceController, at: str, attempt: Attempt | None) -> Outcome:
        workspace.require_living()
        if workspace.is_remote:
            await workspace.run(lambda turn: turn.machine.download())
        if not upgrade_target(workspace):
            message = "The workspace has today's agent and the size that it should have."
            raise KeyvmError("conflict", message, reason="already_current", hint="Just use it.")
        return await self.add(workspace, Upgrade() if at == "now" else ScheduleUpgrade(), attempt)

    async def resize(
        self, workspace: WorkspaceController, request: ResizeRequest, attempt: Attempt | None
    ) -> Outcome:
        workspace.require_living()
        operation = Resize(request)
        # What can be refused now is refused without an operation.
        operation.require_allowed(workspace)
        target_of(workspace, request, self.host_mib)
        return await self.add(workspace, operation, attempt)

    async def close_session(self, workspace: WorkspaceController, attempt: Attempt | None) -> Outcome:
        if workspace.record.lifetime != "session":
            hint = "Suspend or delete it."
            raise KeyvmError("conflict", "The workspace is persistent.", reason="not_session", hint=hint)
        if workspace.state == "deleted":
            return Outcome(workspace, await self.index.latest(workspace.id, kind="delete"))
        return await self.delete(workspace, attempt, "closed")

    async def delete(
        self, workspace: WorkspaceController, attempt: Attempt | None, why: str | None = None
    ) -> Outcome:
        def decide(record: WorkspaceRecord) -> Decision:
            return join_or_queue(
                workspace, replace(record, ended_reason=record.ended_reason or why), Delete()
            )

        if workspace.state == "deleted":
            raise refusals.deleted()
        return await self.dispatcher.request(workspace, attempt, decide)
