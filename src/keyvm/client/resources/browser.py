"""A workspace's headless browser."""

from collections.abc import Mapping, Sequence

from keyvm.client.connection.cell import Cell
from keyvm.client.connection.wire import Exchange, checked, milliseconds, parse
from keyvm.client.resources.approvals import wait_for_person
from keyvm.models.browser import ContentRequest, PageContent, ScreenshotRequest
from keyvm.models.logins import FillOutcome, FillRequest


class AsyncBrowser:
    """Each method waits up to `timeout` seconds for `readiness`, or else for the page to load."""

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
        """Return a PNG of the page."""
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

    async def fill(
        self,
        site: str,
        fields: Sequence[str] | None = None,
        *,
        url: str | None = None,
        account: str | None = None,
        selectors: Mapping[str, str] | None = None,
        submit: bool = True,
        create_account: bool = False,
        wait: float = 0,
        timeout: float = 30,
    ) -> FillOutcome:
        """Sign in with a saved login: at `url`, or without one in the page that the desktop's Chromium shows.

        It waits `wait` seconds for a person's leave. Call again while the outcome's reason is `waiting`.
        """
        options = {"url": url, "account": account, "selectors": selectors, "create_account": create_account}
        body = checked(
            FillRequest, site=site, fields=fields, submit=submit, timeout_ms=milliseconds(timeout), **options
        )
        exchange = Exchange("POST", "/browser/fill", body=body, repeatable=False, waits=timeout)
        return await wait_for_person(
            self._cell.send, exchange, FillOutcome, lambda one: one.reason == "waiting", wait, reserve=timeout
        )
