"""Data-plane routes for the headless browser."""

from fastapi import APIRouter, Request, Response

from keyvm.models.browser import ContentRequest, PageContent, ScreenshotRequest
from keyvm.server.api.context import services_of, workspace_for_tool
from keyvm.server.api.disconnects import unless_abandoned

router = APIRouter(prefix="/v1/workspaces/{workspace_id}/browser", tags=["browser"])


@router.post("/screenshot", response_class=Response, responses={200: {"content": {"image/png": {}}}})
async def browser_screenshot(workspace_id: str, body: ScreenshotRequest, request: Request) -> Response:
    workspace = await workspace_for_tool(request, workspace_id, "browser")
    image = await unless_abandoned(
        request, services_of(request).workspaces.browser.screenshot(workspace, body)
    )
    return Response(image, media_type="image/png", headers={"X-Content-Type-Options": "nosniff"})


@router.post("/content")
async def browser_content(workspace_id: str, body: ContentRequest, request: Request) -> PageContent:
    workspace = await workspace_for_tool(request, workspace_id, "browser")
    return await unless_abandoned(request, services_of(request).workspaces.browser.content(workspace, body))
