"""Data-plane routes that only a file-first workspace has."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from keyvm.models.base import Page
from keyvm.models.trees import MAX_CHANGES, Execution, RestoreRequest, Revision, TreeChange
from keyvm.server.api.context import Cursor, IdempotencyKey, IfMatch, Limit, services_of, workspace_for_tool
from keyvm.workspaces.requests.receipts import Attempt

router = APIRouter(prefix="/v1/workspaces/{workspace_id}", tags=["file-first"])
_Number = Annotated[int, Query(ge=0, lt=1 << 31)]


@router.get(
    "/executions/{execution_id}", responses={202: {"model": Execution, "description": "It still runs"}}
)
async def get_execution(
    workspace_id: str, execution_id: str, request: Request, response: Response
) -> Execution:
    workspace = await workspace_for_tool(request, workspace_id, "exec", "file_first")
    execution = await services_of(request).executions.get(workspace, execution_id)
    response.status_code = 200 if execution.finished_at else 202
    return execution


@router.get("/revisions")
async def list_revisions(
    workspace_id: str, request: Request, limit: Limit = 50, cursor: Cursor = None
) -> Page[Revision]:
    """List the revisions, newest first. Revision 0, the empty tree, is not listed."""
    workspace = await workspace_for_tool(request, workspace_id, "files", "file_first")
    found = await services_of(request).revisions.page(workspace, cursor, limit + 1)
    return Page(
        data=[Revision.model_validate(one, from_attributes=True) for one in found[:limit]],
        next_cursor=found[limit - 1].id if len(found) > limit else None,
    )


@router.get("/revisions/diff")
async def diff_revisions(
    workspace_id: str,
    request: Request,
    old: Annotated[int, Query(alias="from", ge=0, lt=1 << 31)],
    to: _Number,
    limit: Annotated[int, Query(ge=1, le=MAX_CHANGES)] = 1000,
    cursor: _Number = 0,
) -> Page[TreeChange]:
    workspace = await workspace_for_tool(request, workspace_id, "files", "file_first")
    revisions = services_of(request).revisions
    found = await revisions.changes(
        await revisions.root(workspace, old), await revisions.root(workspace, to), cursor, limit + 1
    )
    return Page(data=found[:limit], next_cursor=str(cursor + limit) if len(found) > limit else None)


@router.post("/revisions/restore")
async def restore_revision(
    workspace_id: str,
    body: RestoreRequest,
    request: Request,
    idempotency_key: IdempotencyKey = None,
    if_match: IfMatch = None,
) -> Revision:
    """Make an earlier revision the newest, under a new number."""
    workspace = await workspace_for_tool(request, workspace_id, "files", "file_first")
    mark = (
        Attempt(workspace.id, idempotency_key, f"restore-{body.revision}").mark if idempotency_key else None
    )
    return await services_of(request).revisions.restore(workspace, body.revision, if_match, mark)
