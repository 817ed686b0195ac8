"""Routes for labels, idling and retention."""

from typing import Annotated

from fastapi import APIRouter, Body, Request

from keyvm.models.policies import (
    IdlePolicyRequest,
    IdleView,
    Keepalive,
    KeepaliveRequest,
    LabelsRequest,
    ProjectRetention,
)
from keyvm.models.workspaces import RetentionPolicy, WakeHint, WorkspaceView
from keyvm.server.api.context import InProject, services_of, workspace_for_tool
from keyvm.workspaces.monitors.expiry import stored_policy
from keyvm.workspaces.views import idle_view

router = APIRouter(prefix="/v1", tags=["policies"])


@router.put("/workspaces/{workspace_id}/labels")
async def set_labels(workspace_id: str, body: LabelsRequest, control: InProject) -> WorkspaceView:
    workspace = await control.workspace(workspace_id, None)
    await control.workspaces.policies.set_labels(workspace, body.labels)
    return control.view(workspace)


@router.put("/workspaces/{workspace_id}/idle-policy")
async def set_idle_policy(workspace_id: str, body: IdlePolicyRequest, control: InProject) -> WorkspaceView:
    workspace = await control.workspace(workspace_id)
    await control.workspaces.policies.set_idle_policy(workspace, body.idle_policy)
    return control.view(workspace)


@router.put("/workspaces/{workspace_id}/retention")
async def set_retention(
    workspace_id: str, control: InProject, body: Annotated[RetentionPolicy | None, Body()] = None
) -> WorkspaceView:
    """Set the workspace's retention. With `null`, it follows the project's policy."""
    workspace = await control.workspace(workspace_id, None)
    await control.workspaces.policies.set_retention(workspace, body)
    return control.view(workspace)


@router.get("/projects/{project_id}/retention")
async def get_project_retention(project_id: str, control: InProject) -> ProjectRetention | None:
    control.require_own_project(project_id)
    return control.workspaces.expiry.project_policy(project_id)


@router.put("/projects/{project_id}/retention")
async def set_project_retention(
    project_id: str, control: InProject, body: Annotated[ProjectRetention | None, Body()] = None
) -> ProjectRetention | None:
    control.require_own_project(project_id)
    control.trail.target(project_id, f"{body.delete_after_idle_days} idle days" if body else "none")
    await control.services.accounts.directory.update_project(project_id, retention=stored_policy(body))
    return body


@router.post("/workspaces/{workspace_id}/wake-hint")
async def wake_hint(workspace_id: str, request: Request) -> WakeHint:
    workspace = await workspace_for_tool(request, workspace_id, None, None)
    return WakeHint(residency=services_of(request).workspaces.access.hint(workspace))


@router.get("/workspaces/{workspace_id}/idle")
async def get_idle(workspace_id: str, request: Request) -> IdleView:
    """Return the workspace's idle state. This request does not count as activity."""
    return idle_view(await workspace_for_tool(request, workspace_id, None))


@router.post("/workspaces/{workspace_id}/keepalive")
async def keep_alive(workspace_id: str, body: KeepaliveRequest, request: Request) -> Keepalive:
    workspace = await workspace_for_tool(request, workspace_id, None)
    return Keepalive(
        keepalive_until=await services_of(request).workspaces.policies.keep_alive(workspace, body.seconds)
    )
