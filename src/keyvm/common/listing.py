"""Listing folders without blocking the event loop."""

import asyncio
from pathlib import Path


async def list_paths(folder: Path, pattern: str) -> list[Path]:
    """Return the paths in the folder that match the glob pattern. A missing folder has none."""
    return await asyncio.to_thread(lambda: list(folder.glob(pattern)))
