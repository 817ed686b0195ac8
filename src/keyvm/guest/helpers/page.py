"""A tab of a browser."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from keyvm.guest.helpers.devtools import Chromium, DevToolsError
from keyvm.protocol.messages import Fields, RefusalError

_POLL_SECONDS = 0.025
_QUIET_LOOKS = 3
# This script returns the first condition that does not hold, or null.
_UNMET = """async ({dom, images, fonts, focus}) => {
    const find = selector => document.querySelector(selector);
    try {
        [...dom.map(one => one.selector), ...images, focus ?? '*'].forEach(find);
        fonts.forEach(one => document.fonts.check(one.css));
    } catch (error) {
        throw error.message;
    }
    for (const selector of images) {
        const decodes = await find(selector)?.decode?.().then(() => true, () => false);
        if (!decodes) return `the image ${selector} is missing or does not decode`;
    }
    for (const {css, text} of fonts) {
        const faces = await document.fonts.load(css, text).catch(() => []);
        if (!faces.length) return `no @font-face for ${css} has loaded`;
    }
    for (const {selector, equals, property} of dom) {
        const element = find(selector);
        if (!element) return `nothing matches ${selector}`;
        const found = String(property == 'value' ? element.value : element.textContent);
        if (found !== equals) return `the ${property} of ${selector} is "${found.slice(0, 200)}"`;
    }
    return focus && document.activeElement !== find(focus) ? `${focus} does not have the focus` : null;
}"""


class Page:
    def __init__(self, chromium: Chromium, session: str, frame: str) -> None:
        self.chromium = chromium
        self._session = session
        self.frame = frame
        self._world: tuple[str, int] | None = None
        self._loaded: set[str] = set()
        self._requests: set[str] = set()
        self._changed = asyncio.Event()
        # This names the document that the tab has now.
        self.loader = ""
        self.waits_for = ""
        self.has_crashed = asyncio.Event()
        self.observer: Callable[[str, Fields], None] | None = None
        chromium.listeners[session] = self._on_event

    @classmethod
    async def attach(cls, chromium: Chromium, target: str) -> "Page":
        attached = await chromium.ask("Target.attachToTarget", targetId=target, flatten=True)
        return cls(chromium, attached["sessionId"], target)

    def _on_event(self, name: str, event: Fields) -> None:
        if self.observer:
            self.observer(name, event)
        if name == "Network.requestWillBeSent" and event.get("type") != "EventSource":
            self._requests.add(event["requestId"])
        elif name in ("Network.loadingFinished", "Network.loadingFailed"):
            self._requests.discard(event["requestId"])
        elif name == "Page.lifecycleEvent" and event["frameId"] == self.frame:
            if event["name"] == "init":
                self.loader = event["loaderId"]
            elif event["name"] == "load":
                self._loaded.add(event["loaderId"])
            self._changed.set()
        elif name == "Page.javascriptDialogOpening":
            self.chromium.tell(
                "Page.handleJavaScriptDialog", self._session, accept=event["type"] == "beforeunload"
            )
        elif name == "Inspector.targetCrashed":
            self.has_crashed.set()

    async def ask(self, method: str, **params: object) -> Fields:
        return await self.chromium.ask(method, self._session, **params)

    def tell(self, method: str) -> None:
        self.chromium.tell(method, self._session)

    async def wait_for_requests(self, seconds: float) -> None:
        """Wait until no request has been under way for a moment, or for this long at most."""
        quiet_looks = 0
        for _ in range(round(seconds / _POLL_SECONDS)):
            await asyncio.sleep(_POLL_SECONDS)
            if (quiet_looks := 0 if self._requests else quiet_looks + 1) == _QUIET_LOOKS:
                return

    async def prepare(self) -> None:
        preparations: dict[str, Fields] = {
            "Inspector.enable": {},
            "Page.enable": {},
            "Page.setLifecycleEventsEnabled": {"enabled": True},
            "Network.enable": {"maxTotalBufferSize": 0},
            # The usual visit is to a page that has just been edited.
            "Network.setCacheDisabled": {"cacheDisabled": True},
            "Emulation.setFocusEmulationEnabled": {"enabled": True},
        }
        await asyncio.gather(*(self.ask(method, **params) for method, params in preparations.items()))

    def close(self) -> None:
        self.chromium.listeners.pop(self._session, None)
        self.chromium.tell("Target.closeTarget", targetId=self.frame)

    async def clear(self) -> None:
        """Go to a blank page, so that the last one stops running and the tab can be used again."""
        await self._navigate("about:blank")
        await self.wait_until_ready(None)

    async def go(self, url: str, width: int, height: int) -> None:
        self.waits_for = "its server has not answered"
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.chromium.tell("Emulation.setDeviceMetricsOverride", self._session, **size)
        await self._navigate(url)

    async def _navigate(self, url: str) -> None:
        previous = self.loader
        self._loaded.clear()
        self._requests.clear()
        try:
            problem = (await self.ask("Page.navigate", url=url)).get("errorText")
        except DevToolsError as error:
            problem = str(error)
        # Chromium shows a page of its own for an error that has no body, and the status says more than that.
        if problem and problem != "net::ERR_HTTP_RESPONSE_CODE_FAILURE":
            hint = "Check the address, that its server runs, and that it is a page and not a download."
            raise RefusalError("conflict", "navigation_failed", f"The page did not open: {problem}.", hint)
        self.waits_for = "something in it is still loading"
        while self.loader == previous:
            await self._next_change()

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def run(self, function: str, argument: object) -> Any:
        """Run a function in an isolated world, where the page's scripts cannot replace what it calls."""
        if not self._world or self._world[0] != self.loader:
            loader = self.loader
            world = await self.ask("Page.createIsolatedWorld", frameId=self.frame)
            self._world = loader, world["executionContextId"]
        answer = await self.ask(
            "Runtime.callFunctionOn",
            functionDeclaration=function,
            arguments=[{"value": argument}],
            executionContextId=self._world[1],
            awaitPromise=True,
            returnByValue=True,
        )
        if "exceptionDetails" in answer:
            problem = str(answer["result"].get("value"))
            raise RefusalError("validation_failed", "invalid_readiness", problem, "Correct `readiness`.")
        return answer["result"].get("value")

    async def unmet(self, readiness: Fields) -> str | None:
        problem: str | None = await self.run(_UNMET, readiness)
        return problem

    async def wait_until_ready(self, readiness: Fields | None) -> None:
        while not readiness and self.loader not in self._loaded:
            await self._next_change()
        while readiness:
            # A redirect takes the world away.
            with contextlib.suppress(DevToolsError):
                if not (problem := await self.unmet(readiness)):
                    return
                self.waits_for = problem
            await asyncio.sleep(_POLL_SECONDS)
