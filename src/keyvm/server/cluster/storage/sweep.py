"""Deleting the blobs and images that nothing uses from the bucket. Calls block.

A node may begin to use an object just as the keeper finds it unused, and no lock keeps the two apart. So the
keeper first moves the object to the trash. Readers look there too, and a later sweep brings back whatever a
record has named meanwhile. A node that is about to name an object uploads it again if it is in the trash.
"""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta

from keyvm.resources.templates.builtin import RECIPES
from keyvm.runtimes.images.bases import STACKED
from keyvm.server.cluster.storage import chunks
from keyvm.server.cluster.storage.bucket import TRASH, Bucket
from keyvm.server.cluster.storage.images import BASE_NOTE, manifest_key

_UNUSED_TIME = timedelta(days=1)
_STEP_TIME = timedelta(days=30)
# This is far longer than any work takes from its check of an object to the record that names it.
_TRASH_TIME = timedelta(days=7)
# Records name these images. Only machines' own files name the programs that run them, so those stay.
_BASES = tuple(f"{name}-" for name in (STACKED, "image", *RECIPES))


@dataclass(frozen=True)
class Roots:
    blobs: Collection[str]
    cached_steps: Collection[str]
    images: Collection[str]


def _kept_for(key: str, roots: Roots, bases: dict[str, str]) -> timedelta:
    """Return how long after its upload a blob or an image's manifest stays."""
    kind, name, *_ = key.split("/")
    if kind == "blobs":
        return (
            timedelta.max
            if name in roots.blobs
            else _STEP_TIME
            if name in roots.cached_steps
            else _UNUSED_TIME
        )
    base = bases.get(name, name)
    return _UNUSED_TIME if base.startswith(_BASES) and base not in roots.images else timedelta.max


def _delete_from_trash(bucket: Bucket, key: str, has_successor: bool) -> None:
    if key.startswith("images/"):
        packs = set(chunks.read_manifest(bucket, TRASH + key).packs)
        bucket.delete(list(packs - set(chunks.read_manifest(bucket, key).packs if has_successor else ())))
    bucket.delete([TRASH + key])


def sweep(bucket: Bucket, roots: Roots, as_of: datetime) -> None:
    """Sweep by the roots that the records had at a time. Only one sweep may run at once."""
    of_images = bucket.times("images")
    parts = [key.split("/") for key in of_images]
    bases = {one[1]: one[3] for one in parts if one[2] == BASE_NOTE}
    live = bucket.times("blobs") | {
        key: at for key, at in of_images.items() if key == manifest_key(key.split("/")[1])
    }
    for trashed, at in bucket.times(TRASH.rstrip("/")).items():
        key = trashed.removeprefix(TRASH)
        if key not in live and _kept_for(key, roots, bases) == timedelta.max:
            bucket.move(trashed, key)
        elif as_of - at > _TRASH_TIME:
            _delete_from_trash(bucket, key, key in live)
        else:
            # One in the trash is enough. A second would replace it, and its packs would never be deleted.
            live.pop(key, None)
    for key, at in live.items():
        if as_of - at > _kept_for(key, roots, bases):
            bucket.move(key, TRASH + key)
