"""Reports of long work that neither repeat themselves nor fall silent."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

Report = Callable[[str], object]
QUIET_SECONDS = 3


@contextlib.asynccontextmanager
async def kept_alive(report: Report) -> AsyncIterator[Report]:
    """Yield a report that passes each new step on at once, and the latest one every few seconds.

    What follows a comma, such as a percentage, does not make a step new.
    """
    steps: set[str] = set()
    latest = ""
    began = said = time.monotonic()

    def report_change(text: str) -> None:
        nonlocal latest, began, said
        if text != latest:
            latest = text
            began = time.monotonic()
        if (step := text.partition(",")[0]) not in steps:
            steps.add(step)
            said = began
            report(text)

    async def remind() -> None:
        nonlocal said
        while True:
            await asyncio.sleep(said + QUIET_SECONDS - time.monotonic())
            if (now := time.monotonic()) - said >= QUIET_SECONDS:
                said = now
                if latest:
                    report(latest if now - began < QUIET_SECONDS else f"{latest}, for {now - began:.0f} s")

    reminding = asyncio.create_task(remind())
    try:
        yield report_change
    finally:
        reminding.cancel()
