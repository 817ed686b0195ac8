"""Tools, agents and bases in the bucket. Their names are those of their content, so each goes up once."""

import asyncio
import collections
from collections.abc import Iterable
from pathlib import Path

from keyvm.runtimes.host.files import fsync, link_tree, remove_tree, use
from keyvm.server.cluster.storage import chunks
from keyvm.server.cluster.storage.bucket import Bucket


class Images:
    def __init__(self, bucket: Bucket, folder: Path, cache: Path) -> None:
        self._bucket = bucket
        self._folder = folder
        self._cached = cache / "images" / folder.name
        self._published: set[str] = set()
        self._locks = collections.defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def publish(self, names: Iterable[str]) -> None:
        for name in set(names) - self._published:
            async with self._locks[name]:
                await asyncio.to_thread(self._publish, name)

    def _publish(self, name: str) -> None:
        if not self._bucket.has(key := f"images/{name}/manifest"):
            folders = {"image": self._folder / name}
            chunks.write_manifest(
                self._bucket, key, chunks.upload(self._bucket, f"images/{name}/0", folders, chunks.Manifest())
            )
        self._published.add(name)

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
                manifest = chunks.read_manifest(self._bucket, f"images/{name}/manifest")
                chunks.download(self._bucket, manifest, {"image": draft})
            if not use(self._folder / name):
                draft.rename(self._folder / name)
            fsync(self._folder)
        finally:
            remove_tree(draft)
