"""Routes for a workspace's egress. They take an API key: a tool token must not widen its own network."""

from fastapi import APIRouter

from keyvm.models.egress import EgressPolicy, EgressView
from keyvm.server.api.context import InProject

router = APIRouter(prefix="/v1/workspaces/{workspace_id}/egress", tags=["egress"])


@router.get("")
async def get_egress(workspace_id: str, control: InProject) -> EgressView:
    return await control.workspaces.egress.view(await control.workspace(workspace_id, None))


@router.put("")
async def set_egress(workspace_id: str, body: EgressPolicy, control: InProject) -> EgressView:
    workspace = await control.workspace(workspace_id, None)
    control.clearance.require_network(body)
    await control.workspaces.egress.set_policy(workspace, body)
    return await control.workspaces.egress.view(workspace)
