"""Control-plane routes for operations."""

from fastapi import APIRouter

from keyvm.common.errors import KeyvmError
from keyvm.models.base import Page
from keyvm.models.workspaces import CancelReply, Operation, OperationReply, OperationState, ProgressReply
from keyvm.server.api.context import Control, Cursor, Hold, InProject, Limit
from keyvm.server.api.replies import page_of
from keyvm.workspaces.operations.suspend import progress_of
from keyvm.workspaces.requests.receipts import Outcome

router = APIRouter(prefix="/v1", tags=["operations"])


async def _find(control: Control, operation_id: str) -> Outcome:
    operation = await control.workspaces.operations.get(operation_id)
    workspace = operation and await control.workspaces.registry.find(operation.record.workspace_id)
    is_own = workspace and workspace.record.project_id == control.project_id
    if not (workspace and is_own and control.clearance.sees(workspace.record)):
        raise KeyvmError("not_found", "There is no such operation.", hint="List the workspace's operations.")
    control.require_clearance(workspace)
    # A node that has just taken the workspace on has taken up its operations too.
    return Outcome(workspace, await control.workspaces.operations.get(operation_id))


@router.get("/workspaces/{workspace_id}/operations", response_model=Page[Operation])
async def list_operations(
    workspace_id: str,
    control: InProject,
    state: OperationState | None = None,
    kind: str | None = None,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> object:
    workspace = await control.workspace(workspace_id, None)
    of_kind = {"kind": kind} if kind else {}
    found = await control.workspaces.operations.page(workspace.id, cursor, limit + 1, state, **of_kind)
    return page_of(found, limit)


@router.get("/operations/{operation_id}")
async def get_operation(operation_id: str, control: InProject, hold: Hold) -> OperationReply:
    found = await _find(control, operation_id)
    operation = found.operation
    assert operation
    if hold:
        await operation.wait_for_change(hold)
    control.note_told(found)
    return OperationReply(operation=Operation.model_validate(operation.record, from_attributes=True))


@router.get("/operations/{operation_id}/progress", response_model_exclude_none=True)
async def get_suspend_progress(operation_id: str, control: InProject) -> ProgressReply:
    found = await _find(control, operation_id)
    assert found.operation
    return ProgressReply(progress=progress_of(found.workspace, found.operation.record))


@router.post("/operations/{operation_id}/cancel", response_model_exclude_none=True)
async def cancel_suspend(operation_id: str, control: InProject) -> CancelReply:
    """Cancel a suspend. Once that has been accepted, repeating the request is harmless."""
    found = await _find(control, operation_id)
    assert found.operation
    control.trail.target(found.workspace.id, found.workspace.record.key)
    await control.workspaces.lifecycle.cancel_suspend(found.workspace, found.operation)
    operation = Operation.model_validate(found.operation.record, from_attributes=True)
    return CancelReply(operation=operation, progress=progress_of(found.workspace, found.operation.record))
