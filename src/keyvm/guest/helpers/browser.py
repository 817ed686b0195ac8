"""The browser's helper: screenshots, content and sign-ins, from a Chromium that stays warm."""

import asyncio
import base64
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from keyvm.guest.helpers.calls import Channel, serve
from keyvm.guest.helpers.desktop_tab import shown_tab
from keyvm.guest.helpers.devtools import Chromium, DevToolsError, crashed
from keyvm.guest.helpers.page import Page
from keyvm.guest.helpers.problems import Problems
from keyvm.guest.helpers.sign_in import SignIn
from keyvm.protocol import helper_methods
from keyvm.protocol.concurrency import until_first_ends
from keyvm.protocol.messages import Message, RefusalError, Request

_TABS = 4
_START_SECONDS = 100
_CLEAR_SECONDS = 5
# An app often fetches its data, and fails, only after its page has loaded.
_SETTLE_SECONDS = 1
_MAX_CHARACTERS = 1 << 20
_MAX_IMAGE_BYTES = 15 << 20
_READINESS_HINT = "Give it more time, or declare in `readiness` only what you need of it."
_SIGN_IN_HINT = "Look at the page. Give it more time, or name its fields in `selectors`."
_CONTENT = """({format, most}) => {
    const root = document.documentElement;
    const doctype = document.doctype ? new XMLSerializer().serializeToString(document.doctype) : '';
    const all = format == 'text' ? document.body?.innerText ?? root?.textContent : doctype + root?.outerHTML;
    const content = (all ?? '').slice(0, most).toWellFormed();
    return {url: location.href.slice(0, 8192), format, content, truncated: all?.length > most};
}"""
Capture = Callable[[Page, helper_methods.Visit], Awaitable[Message]]


async def _screenshot(page: Page, _: object) -> Message:
    image = base64.b64decode((await page.ask("Page.captureScreenshot", optimizeForSpeed=True))["data"])
    if len(image) > _MAX_IMAGE_BYTES:
        message = f"The screenshot has over {_MAX_IMAGE_BYTES >> 20} MiB."
        raise RefusalError("payload_too_large", "image_too_large", message, "Ask for a smaller size.")
    return Message({}, image)


async def _content(page: Page, fields: helper_methods.Visit) -> Message:
    if not fields.get("readiness"):
        await page.wait_for_requests(_SETTLE_SECONDS)
    return Message(await page.run(_CONTENT, {"format": fields["format"], "most": _MAX_CHARACTERS}))


async def _observe(page: Page, fields: helper_methods.Visit, capture: Capture) -> Message:
    await page.go(fields["url"], fields.get("width", 1280), fields.get("height", 800))
    while True:
        await page.wait_until_ready(readiness := fields.get("readiness"))
        loader = page.loader
        change = "it went to another page"
        page.waits_for = "it does not respond"
        with contextlib.suppress(DevToolsError):
            captured = await capture(page, fields)
            if page.loader == loader and not (change := (readiness and await page.unmet(readiness)) or ""):
                return captured
        if readiness:
            message = f"The page changed while it was read: {change}."
            hint = "Declare a state that lasts."
            raise RefusalError("conflict", "page_changed", message, hint)
        await asyncio.sleep(0.05)


async def _within_limits(page: Page, timeout_ms: int, work: Awaitable[Message], hint: str) -> Message:
    answers = []

    async def answer() -> None:
        answers.append(await work)

    try:
        async with asyncio.timeout(timeout_ms / 1000):
            await until_first_ends(answer(), page.has_crashed.wait(), asyncio.shield(page.chromium.reading))
    except TimeoutError:
        message = f"The page was not ready within {timeout_ms} ms: {page.waits_for}."
        raise RefusalError("conflict", "page_timeout", message, hint) from None
    if not answers:
        raise crashed("The page" if page.has_crashed.is_set() else "The browser")
    return answers[0]


class Browser:
    def __init__(self, folder: str) -> None:
        self._profile = f"{folder}/profile"
        self._chromium: Chromium | None = None
        self._spare: asyncio.Task[Page | None] | None = None
        self._starting = asyncio.Lock()
        self._tabs = asyncio.Semaphore(_TABS)

    async def _running(self) -> Chromium:
        async with self._starting:
            if not self._chromium or self._chromium.reading.done():
                self._chromium = await Chromium.start(self._profile)
            return self._chromium

    async def _new_page(self) -> Page:
        chromium = await self._running()
        target = (await chromium.ask("Target.createTarget", url="about:blank", newWindow=True))["targetId"]
        page = await Page.attach(chromium, target)
        await page.prepare()
        return page

    async def _cleared(self, page: Page) -> Page | None:
        with contextlib.suppress(TimeoutError, DevToolsError, RefusalError):
            async with asyncio.timeout(_CLEAR_SECONDS):
                await page.clear()
                return page
        page.close()
        return None

    @contextlib.asynccontextmanager
    async def _tab(self) -> AsyncIterator[Page]:
        """Yield a tab. Opening one takes longer than a visit, so the last good one is used again."""
        spare, self._spare = self._spare, None
        page = await spare if spare else None
        if page and (page.has_crashed.is_set() or page.chromium.reading.done()):
            page.close()
            page = None
        page = page or await asyncio.wait_for(self._new_page(), _START_SECONDS)
        try:
            yield page
        except BaseException:
            page.close()
            raise
        if self._spare:
            page.close()
        else:
            self._spare = asyncio.create_task(self._cleared(page))

    async def screenshot(self, request: Request[helper_methods.Visit], _: Channel) -> Message:
        fields = request.fields
        async with self._tabs, self._tab() as page:
            return await _within_limits(
                page, fields["timeout_ms"], _observe(page, fields, _screenshot), _READINESS_HINT
            )

    async def content(self, request: Request[helper_methods.Visit], _: Channel) -> Message:
        fields = request.fields
        async with self._tabs, self._tab() as page:
            page.observer = (problems := Problems(page.frame)).observe
            # Sites can tell that these are on, so a sign-in in the same tab must not have them.
            for domain in ("Runtime", "Log"):
                page.tell(f"{domain}.enable")
            try:
                answer = await _within_limits(
                    page, fields["timeout_ms"], _observe(page, fields, _content), _READINESS_HINT
                )
            except RefusalError as refusal:
                # A page that has thrown is often why the state that was awaited never came.
                if said := problems.summary():
                    refusal.fields["message"] += f" The page reported: {said}"
                raise
            finally:
                page.observer = None
            for command in ("Runtime.discardConsoleEntries", "Runtime.disable", "Log.clear", "Log.disable"):
                page.tell(command)
            return Message(answer.fields | problems.describe())

    async def sign_in(self, request: Request[helper_methods.SignIn], channel: Channel) -> Message:
        fields = request.fields
        async with self._tabs, self._tab() if fields["url"] else shown_tab(fields["origins"]) as page:
            return await _within_limits(
                page, fields["timeout_ms"], SignIn(page, fields, channel).run(), _SIGN_IN_HINT
            )


async def main(folder: str) -> None:
    browser = Browser(folder)
    await serve(
        f"{folder}/calls",
        helper_methods.SCREENSHOT.to(browser.screenshot),
        helper_methods.CONTENT.to(browser.content),
        helper_methods.SIGN_IN.to(browser.sign_in),
        two_way=helper_methods.SIGN_IN,
    )
