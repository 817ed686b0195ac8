"""Removing the half-written files that a killed daemon has left, before the next one begins any work."""

import asyncio
import contextlib
import shutil
from pathlib import Path

import filelock

from keyvm.common.home import Home, cache_folder
from keyvm.common.listing import list_paths
from keyvm.runtimes.choice import Runtimes
from keyvm.store.blobs import Blobs

_UNFINISHED_IMAGES = ("*.building-*/", "*.draft/", "*.arriving/")


def _remove_plain_files(home: Home, images: Path, blobs: Blobs) -> None:
    for path in (*home.root.glob("*.[0-9]*.draft"), *blobs.drafts.glob("*")):
        path.unlink(missing_ok=True)
    cached = cache_folder() / "images" / images.name
    drafts = [one for folder in (images, cached) for kind in _UNFINISHED_IMAGES for one in folder.glob(kind)]
    for draft in drafts:
        # `keyvm setup` and the daemons of other homes build too, and hold this lock meanwhile.
        lock = filelock.FileLock(cached / f"{draft.name.partition('.')[0]}.lock", blocking=False)
        with contextlib.suppress(filelock.Timeout), lock:
            shutil.rmtree(draft, ignore_errors=True)


async def remove_leftovers(home: Home, runtimes: Runtimes, blobs: Blobs) -> None:
    await asyncio.to_thread(_remove_plain_files, home, runtimes.images_folder, blobs)
    for deleted in await list_paths(home.trash, "*"):
        await runtimes.named("gvisor").remove(deleted)
    for draft in await list_paths(home.checkpoints, "*.draft/"):
        await runtimes.able_to_remove(draft).remove(draft)
    # A snapshot's draft may still have its machine running.
    for draft in await list_paths(home.root, "snapshots/v1/*.draft/"):
        runtime = runtimes.able_to_remove(draft)
        if machine := await runtime.adopt(draft):
            await machine.kill()
        await runtime.remove(draft)
