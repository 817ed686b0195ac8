"""Data-plane routes for code cells."""

from fastapi import APIRouter, Request

from keyvm.models.base import Page
from keyvm.models.code import Cell, CellRequest, Context, ContextName
from keyvm.models.commands import SessionId
from keyvm.server.api.context import services_of, workspace_for_tool

router = APIRouter(prefix="/v1/workspaces/{workspace_id}/code", tags=["code"])


@router.post("/run")
async def run_cell(workspace_id: str, body: CellRequest, request: Request) -> Cell:
    workspace = await workspace_for_tool(request, workspace_id, "exec")
    return await services_of(request).workspaces.code.run(workspace, body)


@router.post("/cells/{cell_id}/interrupt", status_code=204)
async def interrupt_cell(workspace_id: str, cell_id: SessionId, request: Request) -> None:
    """Interrupt a cell as Ctrl-C would. Its context keeps its variables."""
    workspace = await workspace_for_tool(request, workspace_id, "exec")
    await services_of(request).workspaces.code.interrupt(workspace, cell_id)


@router.get("/contexts")
async def list_contexts(workspace_id: str, request: Request) -> Page[Context]:
    workspace = await workspace_for_tool(request, workspace_id, "exec")
    return await services_of(request).workspaces.code.contexts(workspace)


@router.delete("/contexts/{context}", status_code=204)
async def close_context(workspace_id: str, context: ContextName, request: Request) -> None:
    """End the context's kernel, if it has one. Its next cell starts another."""
    workspace = await workspace_for_tool(request, workspace_id, "exec")
    await services_of(request).workspaces.code.close(workspace, context)
