"""Pages, as the workspace's own headless browser gets them."""

from collections.abc import Callable
from typing import TypeVar

from keyvm.errors import KeyvmError
from keyvm.models.browser import ContentRequest, PageContent, ScreenshotRequest, Visit
from keyvm.protocol.messages import Message
from keyvm.workspaces import helpers
from keyvm.workspaces.access import Access
from keyvm.workspaces.workspace import Workspace

T = TypeVar("T")


class Browser:
    def __init__(self, access: Access) -> None:
        self._access = access

    async def _visit(self, workspace: Workspace, name: str, visit: Visit, read: Callable[[Message], T]) -> T:
        fields = visit.model_dump() | {"helper": "browser", "call": name}
        try:
            return await helpers.call(self._access, workspace, fields, read, visit.timeout_ms / 1000)
        except KeyvmError as error:
            # To the browser, a denied host is one that does not exist.
            if error.reason in ("navigation_failed", "page_timeout") and (
                notices := workspace.take_notices()
            ):
                error.details["hint"] = " ".join(notices)
            raise

    async def screenshot(self, workspace: Workspace, request: ScreenshotRequest) -> bytes:
        return await self._visit(
            workspace, "screenshot", request, lambda answer: helpers.checked_image(answer.data, "png")
        )

    async def content(self, workspace: Workspace, request: ContentRequest) -> PageContent:
        return await self._visit(
            workspace, "content", request, lambda answer: PageContent.model_validate(answer.fields)
        )
