"""Work that runs side by side, as the two directions of a connection do."""

import asyncio
from collections.abc import Awaitable


async def until_first_ends(*work: Awaitable[object]) -> None:
    """Run all until one ends. Cancel the others, and then raise any error of those that had ended."""
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
