"""The store of built images. Each is built in the cache and linked into the home, so the cache may go."""

import asyncio
import contextlib
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import AsyncFileLock, Timeout

from keyvm.runtimes.host.files import data_ranges, fsync, link_tree, remove_tree, use, write_atomically
from keyvm.runtimes.images.progress import Report as Report

_FORMAT = "v1"
# `keyvm update` writes the edition to this file.
UPDATE_MARK = "updated"


@dataclass(frozen=True)
class Build:
    output: Path
    scratch: Path
    report: Report
    # Builds share the packages that they download, in this folder.
    downloads: Path


@dataclass(frozen=True)
class Recipe:
    name: str
    # This names everything that decides the result, apart from the state of the mirror.
    inputs: str
    make: Callable[[Build], Awaitable[None]]
    # What users have made stays out of the cache, which other homes may share.
    is_private: bool = False
    # If the inputs alone decide the content, their hash names the image, which saves reading it.
    is_repeatable: bool = False

    @property
    def key(self) -> str:
        return _key(self.name, self.inputs)


class ImageStore:
    """The home and the cache hold a `NAME-CONTENTHASH/` per image, and a `KEY.ref` per recipe or alias."""

    def __init__(self, home_images: Path, cache: Path) -> None:
        self.folder = home_images / _FORMAT
        self.cache = cache / "images" / _FORMAT
        self.downloads = cache / "packages" / _FORMAT

    def find(self, recipe: Recipe) -> Path | None:
        return _look_up(self.folder, recipe.key) or _look_up(self.cache, recipe.key)

    async def get(self, recipe: Recipe, report: Report) -> Path:
        """Return the image's folder in the home, and build the image first if need be."""
        if found := _look_up(self.folder, recipe.key):
            return found
        async with self._lock(recipe.key, report):
            if found := _look_up(self.folder, recipe.key):
                return found
            if recipe.is_private:
                return await self._build(self.folder, recipe, report)
            built = _look_up(self.cache, recipe.key) or await self._build(self.cache, recipe, report)
            return await asyncio.to_thread(self._link_into_home, recipe.key, built)

    async def remember(self, alias: str, image: Path) -> None:
        """Point an alias at an image. Unlike a recipe, an alias can move to another image later."""
        key = _key("alias", alias)
        async with self._lock(key):
            for folder in (self.folder, self.cache):
                if _look_up(folder, key) != folder / image.name:
                    await asyncio.to_thread(write_atomically, folder / f"{key}.ref", image.name)

    async def recall(self, alias: str) -> Path | None:
        """Return the folder, in the home, of the image that last had this alias."""
        key = _key("alias", alias)
        async with self._lock(key):
            if found := _look_up(self.folder, key):
                return found
            cached = _look_up(self.cache, key)
            return cached and await asyncio.to_thread(self._link_into_home, key, cached)

    @contextlib.asynccontextmanager
    async def _lock(self, key: str, report: Report = lambda _: None) -> AsyncIterator[None]:
        """Hold a key's lock. While another build has it, pass on how far that one is."""
        self.cache.mkdir(parents=True, exist_ok=True)
        lock = AsyncFileLock(self.cache / f"{key}.lock")
        while not lock.is_locked:
            try:
                await lock.acquire(timeout=0.5)
            except Timeout:
                with contextlib.suppress(FileNotFoundError):
                    report(await asyncio.to_thread((self.cache / f"{key}.progress").read_text))
        try:
            yield
        finally:
            await lock.release()

    def _link_into_home(self, key: str, built: Path) -> Path:
        draft = self.folder / f"{key}.draft"
        remove_tree(draft)
        try:
            link_tree(built, draft)
            return _publish(draft, self.folder / built.name, key)
        finally:
            remove_tree(draft)

    async def _build(self, folder: Path, recipe: Recipe, report: Report) -> Path:
        for interrupted in folder.glob(f"{recipe.key}.building-*"):
            await _remove_scratch(interrupted)
        progress = self.cache / f"{recipe.key}.progress"
        latest = ""

        def report_step(step: str) -> None:
            nonlocal latest
            if latest != (text := f"Building {recipe.name}: {step}".removesuffix(": ")):
                report(latest := text)
                if not recipe.is_private:
                    write_atomically(progress, text, durable=False)

        report_step("")
        scratch = Path(tempfile.mkdtemp(prefix=f"{recipe.key}.building-", dir=folder))
        try:
            (output := scratch / "output").mkdir()
            await recipe.make(Build(output, scratch, report_step, self.downloads))
            digest = hashlib.sha256(recipe.inputs.encode()).hexdigest()[:24]
            if not recipe.is_repeatable:
                digest = await asyncio.to_thread(_hash_tree, output)
            return await asyncio.to_thread(_publish, output, folder / f"{recipe.name}-{digest}", recipe.key)
        finally:
            progress.unlink(missing_ok=True)
            await _remove_scratch(scratch)


def edition_of(home_images: Path) -> str:
    """Return a text that changes when an update changes the programs that run machines."""
    mark = home_images / _FORMAT / UPDATE_MARK
    return mark.read_text() if mark.exists() else ""


async def _remove_scratch(folder: Path) -> None:
    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
    # A build that was killed leaves files of the user's subordinate ids.
    if sys.platform == "linux" and folder.exists():
        from keyvm.runtimes.host import ids

        await ids.remove(folder)


def _key(name: str, inputs: str) -> str:
    return f"{name}-{hashlib.sha256(inputs.encode()).hexdigest()[:16]}"


def _look_up(folder: Path, key: str) -> Path | None:
    reference = folder / f"{key}.ref"
    image = folder / reference.read_text() if reference.exists() else None
    return image if image and use(image) else None


def _publish(draft: Path, image: Path, key: str) -> Path:
    if use(image):
        shutil.rmtree(draft)
    else:
        fsync(draft, *(path for path in draft.rglob("*") if not path.is_symlink()))
        draft.rename(image)
    write_atomically(image.parent / f"{key}.ref", image.name)
    return image


def _hash_tree(root: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*")):
        digest.update(os.fsencode(path.relative_to(root)) + b"\0")
        if path.is_symlink():
            digest.update(os.fsencode(path.readlink()))
        elif path.is_file():
            with path.open("rb", buffering=0) as file:
                for start, end in data_ranges(file.fileno()):
                    digest.update(start.to_bytes(8))
                    file.seek(start)
                    for offset in range(start, end, 1 << 20):
                        digest.update(file.read(min(1 << 20, end - offset)))
    return digest.hexdigest()[:24]
