"""Data-plane routes for the headless browser."""

from fastapi import APIRouter, Request, Response

from keyvm.models.browser import ContentRequest, PageContent, ScreenshotRequest, Visit
from keyvm.server.api.context import services_of, workspace_for_tool
from keyvm.server.api.disconnects import unless_abandoned
from keyvm.workspaces.controller import WorkspaceController

router = APIRouter(prefix="/v1/workspaces/{workspace_id}/browser", tags=["browser"])


async def _visitor(request: Request, workspace_id: str, visit: Visit) -> WorkspaceController:
    # A `file:` address would otherwise give files to a credential that may only browse.
    if visit.url.lower().startswith("file:"):
        await workspace_for_tool(request, workspace_id, "files")
    return await workspace_for_tool(request, workspace_id, "browser")


@router.post("/screenshot", response_class=Response, responses={200: {"content": {"image/png": {}}}})
async def browser_screenshot(workspace_id: str, body: ScreenshotRequest, request: Request) -> Response:
    workspace = await _visitor(request, workspace_id, body)
    image = await unless_abandoned(
        request, services_of(request).workspaces.browser.screenshot(workspace, body)
    )
    return Response(image, media_type="image/png", headers={"X-Content-Type-Options": "nosniff"})


@router.post("/content")
async def browser_content(workspace_id: str, body: ContentRequest, request: Request) -> PageContent:
    workspace = await _visitor(request, workspace_id, body)
    return await unless_abandoned(request, services_of(request).workspaces.browser.content(workspace, body))
