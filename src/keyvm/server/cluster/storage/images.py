"""Tools, agents and bases in the bucket. Their names are those of their content, so each goes up once."""

import asyncio
import collections
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from keyvm.runtimes.host.files import fsync, link_tree, remove_tree, use
from keyvm.server.cluster.storage import chunks
from keyvm.server.cluster.storage.bucket import Bucket

# No record names a qemu disk, so an empty object below this name says which base it was made from.
BASE_NOTE = "base"


def manifest_key(name: str) -> str:
    return f"images/{name}/manifest"


class Images:
    def __init__(self, bucket: Bucket, folder: Path, cache: Path) -> None:
        self._bucket = bucket
        self._folder = folder
        self._cached = cache / "images" / folder.name
        self._locks = collections.defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def publish(self, names: Iterable[str], base: str | None = None) -> None:
        """Upload the images that the bucket lacks, which a sweep can have changed since the last time."""
        for name in set(names):
            async with self._locks[name]:
                await asyncio.to_thread(self._publish, name, base)

    def _publish(self, name: str, base: str | None) -> None:
        if not self._bucket.has(key := manifest_key(name)):
            # A node may never have needed the image, if its manifest is only in the trash.
            self._download(name)
            if base and name.startswith("disk-"):
                self._bucket.put(f"images/{name}/{BASE_NOTE}/{base}", b"")
            folders = {"image": self._folder / name}
            chunks.write_manifest(
                self._bucket, key, chunks.upload(self._bucket, f"images/{name}/0", folders, chunks.Manifest())
            )

    async def download(self, names: Iterable[str]) -> None:
        for name in names:
            if not use(self._folder / name):
                async with self._locks[name]:
                    await asyncio.to_thread(self._download, name)

    def _download(self, name: str) -> None:
        if use(self._folder / name):
            return
        remove_tree(draft := self._folder / f"{name}.arriving")
        try:
            if use(self._cached / name):
                link_tree(self._cached / name, draft)
            else:
                manifest = self._bucket.read_even_from_trash(
                    manifest_key(name), partial(chunks.read_manifest, self._bucket)
                )
                chunks.download(self._bucket, manifest, {"image": draft})
            if not use(self._folder / name):
                draft.rename(self._folder / name)
            fsync(self._folder)
        finally:
            remove_tree(draft)
