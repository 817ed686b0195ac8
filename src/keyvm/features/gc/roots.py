"""Finding the blobs and images that records or machines' descriptions still name."""

import asyncio
import contextlib
import json
import os
import time
from pathlib import Path

from keyvm.features.file_first.nodes import blobs_below
from keyvm.runtimes.images.bases import PACKAGE_VERSIONS
from keyvm.store.blobs import Blobs
from keyvm.store.database import Store
from keyvm.store.records import (
    BuildRecord,
    RevisionRecord,
    RunRecord,
    StepRecord,
    TemplateVersionRecord,
    UploadRecord,
    WorkspaceRecord,
)

DAY_SECONDS = 86_400
_STEP_SECONDS = 30 * DAY_SECONDS
_UPLOAD_SECONDS = DAY_SECONDS


def last_use(path: Path) -> float:
    with contextlib.suppress(FileNotFoundError):
        return path.lstat().st_mtime
    return 0


def _used_since(blobs: Blobs, names: list[str], since: float) -> set[str]:
    return {name for name in names if last_use(blobs.path(name)) > since}


async def blobs_in_use(store: Store, blobs: Blobs, *, with_caches: bool) -> set[str]:
    """Return the blobs to keep. Builds are read before versions, which they may become meanwhile."""
    recipes = [request["recipe"] for request in await store.values(BuildRecord, "request", completed_at=None)]
    recipes += await store.values(TemplateVersionRecord, "recipe")
    files = (entry for recipe in recipes if recipe for entry in recipe.get("build", {}).get("files", ()))
    used = {entry["upload"].removeprefix("sha256:") for entry in files}
    contexts = (recipe.get("dockerfile", {}).get("context") for recipe in recipes if recipe)
    used |= {context.removeprefix("sha256:") for context in contexts if context}
    used |= {blob for named in await store.values(RunRecord, "blobs") for blob in named.values()}
    for kind, column, seconds in (
        (StepRecord, "layer", _STEP_SECONDS),
        (UploadRecord, "sha256", _UPLOAD_SECONDS),
    ):
        cached = await store.values(kind, column) if with_caches else []
        used |= await asyncio.to_thread(_used_since, blobs, cached, time.time() - seconds)
    return used | await asyncio.to_thread(blobs_below, blobs, await store.values(RevisionRecord, "root"))


async def images_in_records(store: Store) -> set[str]:
    used = set(await store.values(TemplateVersionRecord, "base"))
    used |= set(await store.values(WorkspaceRecord, "base", deleted_at=None))
    attachments = await store.values(WorkspaceRecord, "attachments", deleted_at=None)
    return used | {one["source"] for some in attachments for one in some}


def images_of(machine: Path) -> set[str]:
    # A draft may have no description yet. Then its source has one, or its image was used just now.
    with contextlib.suppress(OSError, ValueError):
        description = json.loads((machine / "machine.json").read_text())
        runsc = description["hardware"].get("runsc", "")
        return {
            runsc.partition("/")[0],
            *(description["blueprint"][one] for one in ("base", "tools", "boot")),
        }
    return set()


def replaced_images(images: Path) -> set[str]:
    """Return the images of Debian's packages that no recipe leads to any more."""
    made_of_packages = {one.parent.name for one in images.glob(f"*/{PACKAGE_VERSIONS}")}
    return made_of_packages - {reference.read_text() for reference in images.glob("*.ref")}


async def images_of_machines(*parents: Path) -> set[str]:
    """Return the images of the machines in these folders.

    A thread reads the descriptions, and can miss a machine that is being renamed. The folders are therefore
    listed once more on the event loop, where renames happen, and only machines that are new are read there.
    """
    images: dict[tuple[str, int], set[str]] = {}

    def scan() -> set[str]:
        found = set[str]()
        for parent in filter(Path.exists, parents):
            for entry in os.scandir(parent):
                key = entry.path, entry.inode()
                images[key] = images.get(key) or images_of(Path(entry))
                found |= images[key]
        return found

    return await asyncio.to_thread(scan) | scan()
