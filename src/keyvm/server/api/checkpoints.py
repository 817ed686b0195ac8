"""Routes that save a workspace's state, or replace it."""

from functools import partial

from fastapi import APIRouter

from keyvm.models.base import Page
from keyvm.models.checkpoints import (
    Checkpoint,
    ResetRequest,
    RollbackRequest,
    SnapshotRequest,
    UpgradeRequest,
)
from keyvm.models.workspaces import LifecycleReply
from keyvm.server.api.context import InProject
from keyvm.server.api.replies import ACCEPTED, Submit

router = APIRouter(prefix="/v1/workspaces/{workspace_id}", tags=["checkpoints"])


@router.post("/snapshot", responses=ACCEPTED)
async def take_checkpoint(
    workspace_id: str, control: InProject, submit: Submit, body: SnapshotRequest | None = None
) -> LifecycleReply:
    workspace = await control.workspace(workspace_id)
    label = body.label if body else None
    take = partial(control.workspaces.lifecycle.checkpoint, workspace, label)
    return await submit(take)


@router.get("/checkpoints")
async def list_checkpoints(workspace_id: str, control: InProject) -> Page[Checkpoint]:
    """List the workspace's checkpoints, oldest first."""
    found = await control.workspaces.checkpoints.of(await control.workspace(workspace_id))
    return Page(data=[Checkpoint.model_validate(one, from_attributes=True) for one in found])


@router.delete("/checkpoints", status_code=204)
async def delete_checkpoint(workspace_id: str, checkpoint: str, control: InProject) -> None:
    await control.workspaces.checkpoints.delete(await control.workspace(workspace_id), checkpoint)


@router.post("/rollback", responses=ACCEPTED)
async def roll_back(
    workspace_id: str, body: RollbackRequest, control: InProject, submit: Submit
) -> LifecycleReply:
    roll = partial(
        control.workspaces.lifecycle.roll_back, await control.workspace(workspace_id), body.checkpoint
    )
    return await submit(roll)


@router.post("/reset", responses=ACCEPTED)
async def reset(workspace_id: str, body: ResetRequest, control: InProject, submit: Submit) -> LifecycleReply:
    start_over = partial(control.workspaces.lifecycle.reset, await control.workspace(workspace_id))
    return await submit(start_over)


@router.post("/upgrade", responses=ACCEPTED)
async def upgrade(
    workspace_id: str, body: UpgradeRequest, control: InProject, submit: Submit
) -> LifecycleReply:
    renew = partial(control.workspaces.lifecycle.upgrade, await control.workspace(workspace_id), body.at)
    return await submit(renew)
