"""Chromium's DevTools protocol, and starting a headless one on a pipe."""

import asyncio
import contextlib
import itertools
import json
import os
import shutil
import signal
from collections.abc import AsyncIterator, Callable

from keyvm.protocol.messages import Fields, RefusalError

_OPTIONS = [
    *("--headless", "--remote-debugging-pipe", "--hide-scrollbars", "--mute-audio", "--no-startup-window"),
    *("--keep-alive-for-test", "--disable-extensions", "--disable-renderer-backgrounding"),
    "--disable-backgrounding-occluded-windows",
    "--disable-background-timer-throttling",
    # With these, each visit would start a process.
    "--disable-features=BackForwardCache,RenderDocument,ProactivelySwapBrowsingInstance,SpareRendererForSitePerProcess",
    "--disable-site-isolation-trials",
]
_LAUNCH = 'exec chromium "$@" 3<&0 4>&1 </dev/null >&2'
_MAX_MESSAGE_BYTES = 128 << 20


class DevToolsError(Exception):
    """Chromium has refused a command."""


def crashed(what: str) -> RefusalError:
    hint = "Call again, which starts a new one. If it keeps happening, give the workspace more memory."
    return RefusalError("conflict", "browser_crashed", f"{what} crashed or was killed.", hint)


async def _from_pipe(process: asyncio.subprocess.Process) -> AsyncIterator[bytes]:
    assert process.stdout
    with contextlib.suppress(EOFError, OSError, asyncio.LimitOverrunError):
        while True:
            yield (await process.stdout.readuntil(b"\0"))[:-1]
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


class Chromium:
    def __init__(self, messages: AsyncIterator[bytes | str], write: Callable[[str], object]) -> None:
        self._write = write
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Fields]] = {}
        # The listener of each session gets the name and the parameters of its events.
        self.listeners: dict[str, Callable[[str, Fields], None]] = {}
        self.reading = asyncio.create_task(self._read(messages))

    @classmethod
    async def start(cls, profile: str) -> "Chromium":
        shutil.rmtree(profile, ignore_errors=True)
        process = await asyncio.create_subprocess_exec(
            *("sh", "-c", _LAUNCH, "chromium", *_OPTIONS, f"--user-data-dir={profile}"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            limit=_MAX_MESSAGE_BYTES,
            start_new_session=True,
        )
        pipe = process.stdin
        assert pipe
        chromium = cls(_from_pipe(process), lambda text: pipe.write(text.encode() + b"\0"))
        chromium.tell("Browser.setDownloadBehavior", behavior="deny")
        return chromium

    async def _read(self, messages: AsyncIterator[bytes | str]) -> None:
        async for text in messages:
            message = json.loads(text)
            if (waiting := self._waiting.get(message.get("id"))) and not waiting.done():
                waiting.set_result(message)
            elif "method" in message and (listener := self.listeners.get(message.get("sessionId"))):
                listener(message["method"], message.get("params", {}))

    def tell(self, method: str, session: str | None = None, /, **params: object) -> int:
        """Send a command without waiting for its answer. Chromium carries them out in order."""
        number = next(self._numbers)
        request = {"id": number, "method": method, "params": params}
        self._write(json.dumps(request | ({"sessionId": session} if session else {})))
        return number

    async def ask(self, method: str, session: str | None = None, /, **params: object) -> Fields:
        number = self.tell(method, session, **params)
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            await asyncio.wait((answer, self.reading), return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._waiting[number]
        if not answer.done():
            raise crashed("The browser")
        if error := answer.result().get("error"):
            raise DevToolsError(error["message"])
        return dict(answer.result()["result"])
