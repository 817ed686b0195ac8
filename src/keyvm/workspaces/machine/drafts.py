"""A machine's folder exists whole, on disk, or not at all."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from keyvm.common import faults
from keyvm.runtimes.contract import Runtime
from keyvm.runtimes.host.files import fsync
from keyvm.workspaces.machine.disk_space import require_disk_space

DRAFT_SUFFIX = ".draft"
Fill = Callable[[Path], Awaitable[None]]


async def fill_folder(runtime: Runtime, folder: Path, fill: Fill) -> None:
    draft = folder.with_suffix(DRAFT_SUFFIX)
    if draft.exists():
        await runtime.remove(draft)
    draft.mkdir(parents=True)
    try:
        require_disk_space(draft)
        faults.reach("draft.made")
        await fill(draft)
        faults.reach("draft.filled")
        await runtime.sync_disk(draft)
        draft.rename(folder)
        faults.reach("draft.renamed")
    except Exception:
        await runtime.remove(draft)
        raise
    await asyncio.to_thread(fsync, folder.parent)
