"""A workspace's headless browser."""

from collections.abc import Mapping

from keyvm.client.cell import Cell
from keyvm.client.wire import Exchange, checked, milliseconds, parse
from keyvm.models.browser import ContentRequest, PageContent, ScreenshotRequest


class AsyncBrowser:
    """Without `readiness`, each waits for the page's load, for up to `timeout` seconds."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    async def screenshot(
        self,
        url: str,
        *,
        width: int | None = None,
        height: int | None = None,
        readiness: Mapping[str, object] | None = None,
        timeout: float = 30,
    ) -> bytes:
        """A PNG."""
        options = {"width": width, "height": height, "readiness": readiness}
        body = checked(ScreenshotRequest, url=url, timeout_ms=milliseconds(timeout), **options)
        exchange = Exchange("POST", "/browser/screenshot", body=body, repeatable=False, waits=timeout)
        return (await self._cell.send(exchange)).content

    async def content(
        self,
        url: str,
        *,
        format: str = "html",
        readiness: Mapping[str, object] | None = None,
        timeout: float = 30,
    ) -> PageContent:
        body = checked(
            ContentRequest, url=url, format=format, readiness=readiness, timeout_ms=milliseconds(timeout)
        )
        exchange = Exchange("POST", "/browser/content", body=body, repeatable=False, waits=timeout)
        return parse(PageContent, await self._cell.send(exchange))
