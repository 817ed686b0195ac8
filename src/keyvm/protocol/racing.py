"""Work that runs side by side, as the two directions of a connection do."""

import asyncio
from collections.abc import Awaitable


async def until_first_ends(*work: Awaitable[object]) -> None:
    """Raises what any that ended has raised, once the others have been cancelled."""
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
