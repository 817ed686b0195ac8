"""Compressing the image of a machine that has long been unused, and expanding it. All functions block."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from keyvm.runtimes import pages
from keyvm.runtimes.folder import COMPRESSED, Folder, Seal


class AbandonedError(Exception):
    """A rewrite has stopped, because the machine is needed or the new image would be no better."""


def while_wanted(runs: Iterable[pages.Run], is_wanted: Callable[[], bool]) -> Iterator[pages.Run]:
    for run in runs:
        if not is_wanted():
            raise AbandonedError
        yield run


def is_compressed(seal: Seal) -> bool:
    return any(name.endswith(COMPRESSED) for name in seal.files)


def compress_image(files: Folder, seal: Seal, is_wanted: Callable[[], bool]) -> list[Path]:
    """Write a compressed image beside the old one, and return its files. Shared files stay as they are."""
    image = files.image_of(seal)
    own = [path for path in image if path.stat().st_nlink == 1 and path not in map(files.base_of, image)]
    bases = {base for path in own if (base := files.base_of(path))}
    for path in own:
        if not is_wanted():
            raise AbandonedError
        size = path.stat().st_size
        runs = while_wanted(pages.differences(path, files.base_of(path), size), is_wanted)
        compressed_path(path).unlink(missing_ok=True)
        with compressed_path(path).open("wb") as target:
            pages.compress(target, size, runs)
    return [*map(compressed_path, own), *(bases | set(image) - set(own))]


def compressed_path(path: Path) -> Path:
    return path.with_name(path.name + COMPRESSED)


def expand(files: Folder, seal: Seal) -> None:
    """Expand the compressed files, which stay until the image is used up. Raises CannotRestoreError."""
    for path in files.image_of(seal):
        if path.suffix == COMPRESSED:
            base = files.base_of(path.with_suffix(""))
            with path.open("rb") as source:
                pages.expand(source, base if base in files.image_of(seal) else None, path.with_suffix(""))
