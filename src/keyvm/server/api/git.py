"""Data-plane routes for git. A git that fails is still a 200, with its exit code."""

from fastapi import APIRouter, Request

from keyvm.models.git import CloneRequest, CommitRequest, GitResult, GitStatus
from keyvm.server.api.context import IdempotencyKey, services_of, workspace_for_tool
from keyvm.server.api.files import PathQuery

router = APIRouter(prefix="/v1/workspaces/{workspace_id}/git", tags=["git"])


@router.post("/clone", response_model_exclude_none=True)
async def git_clone(
    workspace_id: str, body: CloneRequest, request: Request, idempotency_key: IdempotencyKey = None
) -> GitResult:
    workspace = await workspace_for_tool(request, workspace_id, "git")
    return await services_of(request).workspaces.git.clone(workspace, body, idempotency_key)


@router.get("/status", response_model_exclude_none=True)
async def git_status(workspace_id: str, path: PathQuery, request: Request) -> GitStatus:
    workspace = await workspace_for_tool(request, workspace_id, "git")
    return await services_of(request).workspaces.git.status(workspace, path)


@router.post("/commit", response_model_exclude_none=True)
async def git_commit(
    workspace_id: str, body: CommitRequest, request: Request, idempotency_key: IdempotencyKey = None
) -> GitResult:
    workspace = await workspace_for_tool(request, workspace_id, "git")
    return await services_of(request).workspaces.git.commit(workspace, body, idempotency_key)
