"""The store of built images. Each is built in the cache and linked into the home, so the cache may go."""

import asyncio
import hashlib
import os
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import AsyncFileLock, BaseAsyncFileLock

from keyvm.runtimes.host.files import data_ranges, fsync, link_tree, remove_tree, use, write_atomically

Report = Callable[[str], object]
_FORMAT = "v1"


@dataclass(frozen=True)
class Build:
    output: Path
    scratch: Path
    report: Report


@dataclass(frozen=True)
class Recipe:
    name: str
    # This names everything that decides the result, apart from the state of the mirror.
    inputs: str
    make: Callable[[Build], Awaitable[None]]
    # What users have made stays out of the cache, which other homes may share.
    is_private: bool = False

    @property
    def key(self) -> str:
        return _key(self.name, self.inputs)


class ImageStore:
    """The home and the cache hold a `NAME-CONTENTHASH/` per image, and a `KEY.ref` per recipe or alias."""

    def __init__(self, home_images: Path, cache: Path) -> None:
        self.folder = home_images / _FORMAT
        self._cache = cache / "images" / _FORMAT

    def find(self, recipe: Recipe) -> Path | None:
        return _look_up(self.folder, recipe.key) or _look_up(self._cache, recipe.key)

    async def get(self, recipe: Recipe, report: Report) -> Path:
        """Return the image's folder in the home, and build the image first if need be."""
        if found := _look_up(self.folder, recipe.key):
            return found
        async with self._lock(recipe.key):
            if found := _look_up(self.folder, recipe.key):
                return found
            if recipe.is_private:
                return await _build(self.folder, recipe, report)
            built = _look_up(self._cache, recipe.key) or await _build(self._cache, recipe, report)
            return await asyncio.to_thread(self._link_into_home, recipe.key, built)

    async def remember(self, alias: str, image: Path) -> None:
        """Point an alias at an image. Unlike a recipe, an alias can move to another image later."""
        key = _key("alias", alias)
        async with self._lock(key):
            for folder in (self.folder, self._cache):
                if _look_up(folder, key) != folder / image.name:
                    await asyncio.to_thread(write_atomically, folder / f"{key}.ref", image.name)

    async def recall(self, alias: str) -> Path | None:
        """Return the folder, in the home, of the image that last had this alias."""
        key = _key("alias", alias)
        async with self._lock(key):
            if found := _look_up(self.folder, key):
                return found
            cached = _look_up(self._cache, key)
            return cached and await asyncio.to_thread(self._link_into_home, key, cached)

    def _lock(self, key: str) -> BaseAsyncFileLock:
        self._cache.mkdir(parents=True, exist_ok=True)
        return AsyncFileLock(self._cache / f"{key}.lock")

    def _link_into_home(self, key: str, built: Path) -> Path:
        draft = self.folder / f"{key}.draft"
        remove_tree(draft)
        try:
            link_tree(built, draft)
            return _publish(draft, self.folder / built.name, key)
        finally:
            remove_tree(draft)


async def _build(folder: Path, recipe: Recipe, report: Report) -> Path:
    for interrupted in folder.glob(f"{recipe.key}.building-*"):
        await asyncio.to_thread(shutil.rmtree, interrupted, ignore_errors=True)
    report(f"Building {recipe.name}")
    scratch = tempfile.TemporaryDirectory(prefix=f"{recipe.key}.building-", dir=folder)
    try:
        output = Path(scratch.name, "output")
        output.mkdir()
        await recipe.make(
            Build(output, Path(scratch.name), lambda step: report(f"Building {recipe.name}: {step}"))
        )
        name = f"{recipe.name}-{await asyncio.to_thread(_hash_tree, output)}"
        return await asyncio.to_thread(_publish, output, folder / name, recipe.key)
    finally:
        await asyncio.to_thread(scratch.cleanup)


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
