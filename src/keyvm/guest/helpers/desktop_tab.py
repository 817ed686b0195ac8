"""The page that the desktop's Chromium shows."""

import asyncio
import contextlib
import http.client
import json
from collections.abc import AsyncIterator

from keyvm.guest.helpers.devtools import Chromium, DevToolsError
from keyvm.guest.helpers.page import Page
from keyvm.protocol.desktop import DEVTOOLS_PORT
from keyvm.protocol.messages import RefusalError

_ANSWER_SECONDS = 30
_SHOWN_ORIGIN = "() => document.visibilityState == 'visible' ? origin : null"


def wrong_origin(found: str, origins: list[str]) -> RefusalError:
    message = f"This login is filled in only on {', '.join(origins)}, and not on {found[:300]}."
    return RefusalError("conflict", "origin_mismatch", message, "Go to the site's own sign-in page.")


def _no_page() -> RefusalError:
    hint = "Start `chromium URL` with exec, without --user-data-dir. Or give `url`, for the headless browser."
    return RefusalError("conflict", "no_browser_page", "The desktop's Chromium shows no page.", hint)


def _address() -> str:
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", DEVTOOLS_PORT, _ANSWER_SECONDS)
    ) as server:
        server.request("GET", "/json/version")
        return str(json.load(server.getresponse())["webSocketDebuggerUrl"])


@contextlib.asynccontextmanager
async def _connected() -> AsyncIterator[Chromium]:
    from websockets import ConnectionClosed
    from websockets.asyncio.client import connect

    try:
        socket = await connect(await asyncio.to_thread(_address), proxy=None, open_timeout=_ANSWER_SECONDS)
    except OSError:
        raise _no_page() from None
    outbox = asyncio.Queue[str]()

    async def read() -> AsyncIterator[bytes | str]:
        with contextlib.suppress(ConnectionClosed):
            async for message in socket:
                yield message

    async def write() -> None:
        with contextlib.suppress(ConnectionClosed):
            while True:
                await socket.send(await outbox.get())

    async with socket:
        writing = asyncio.create_task(write())
        try:
            yield Chromium(read(), outbox.put_nowait)
        finally:
            writing.cancel()


async def _find(chromium: Chromium, origins: list[str]) -> Page:
    others = []
    for target in (await chromium.ask("Target.getTargets"))["targetInfos"]:
        if target["type"] == "page":
            # A tab may close or hang meanwhile.
            with contextlib.suppress(DevToolsError, TimeoutError):
                async with asyncio.timeout(_ANSWER_SECONDS / 3):
                    page = await Page.attach(chromium, target["targetId"])
                    if (origin := await page.run(_SHOWN_ORIGIN, None)) in origins:
                        await page.prepare()
                        return page
                    others += [origin] if origin else []
    raise wrong_origin(others[0], origins) if others else _no_page()


@contextlib.asynccontextmanager
async def shown_tab(origins: list[str]) -> AsyncIterator[Page]:
    """Yield the visible tab, which stays open. Whatever was set up in it ends with the connection."""
    async with _connected() as chromium:
        yield await _find(chromium, origins)
