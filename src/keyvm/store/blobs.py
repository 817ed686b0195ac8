"""Content that is named by its SHA-256. Calls block, so make the large ones from a thread."""

import contextlib
import hashlib
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from keyvm.runtimes.host.files import fsync, use

_CHUNK_BYTES = 1 << 20


class Draft:
    """A blob that is being written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self._file = path.open("xb")
        self._digest = hashlib.sha256()

    @property
    def name(self) -> str:
        return self._digest.hexdigest()

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self._digest.update(data)
        self.size += len(data)

    def copy_from(self, file: IO[bytes]) -> None:
        while chunk := file.read(_CHUNK_BYTES):
            self.write(chunk)

    def close(self) -> None:
        self._file.close()


class Batch:
    """Blobs that get their names together. Each is whole and on the disk by then."""

    def __init__(self, blobs: "Blobs") -> None:
        self._blobs = blobs
        self._drafts: list[Draft] = []

    def draft(self) -> Draft:
        """Begin a new blob. The caller closes it when it is whole."""
        self._blobs.drafts.mkdir(parents=True, exist_ok=True)
        self._drafts.append(Draft(self._blobs.drafts / uuid.uuid4().hex))
        return self._drafts[-1]

    def add(self, content: bytes) -> str:
        name = hashlib.sha256(content).hexdigest()
        if not self._blobs.is_kept(name):
            with contextlib.closing(self.draft()) as draft:
                draft.write(content)
        return name

    def commit(self) -> None:
        new = {draft.name: draft for draft in self._drafts if not self._blobs.is_kept(draft.name)}
        self._blobs.keep({name: draft.path for name, draft in new.items()})
        fsync(*(draft.path for draft in new.values()))
        folders = {self._blobs.place(name).parent for name in new}
        for folder in folders:
            folder.mkdir(exist_ok=True)
        for name, draft in new.items():
            draft.path.replace(self._blobs.place(name))
        if new:
            fsync(*folders, self._blobs.folder)

    def discard(self) -> None:
        while self._drafts:
            draft = self._drafts.pop()
            with contextlib.suppress(OSError):
                draft.close()
            draft.path.unlink(missing_ok=True)


class Blobs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder / "v1"
        self.drafts = self.folder / "drafts"
        self._leases: dict[object, float] = {}

    @contextlib.contextmanager
    def lease(self) -> Iterator[None]:
        """No prune takes a blob or an image that is used inside the block, though no record names it yet."""
        self._leases[lease := object()] = time.time()
        try:
            yield
        finally:
            del self._leases[lease]

    @property
    def oldest_lease(self) -> float:
        return min(self._leases.values(), default=time.time())

    def place(self, name: str) -> Path:
        return self.folder / name[:2] / name

    def path(self, name: str) -> Path:
        """Return the path to read the blob from. In a cluster this may download it."""
        return self.place(name)

    async def fetch(self, name: str) -> Path:
        """Return `path(name)` without blocking the event loop."""
        return self.place(name)

    def keep(self, files: Mapping[str, Path]) -> None:
        """Preserve new blobs before they get their names. Only a cluster needs to, by uploading them."""

    def is_kept(self, name: str) -> bool:
        """Tell whether content of this name need not be written again."""
        return use(self.place(name))

    def use(self, name: str) -> bool:
        return use(self.path(name))

    @contextlib.contextmanager
    def batch(self) -> Iterator[Batch]:
        """Yield a batch. Drafts that are not committed inside the block are removed after it."""
        batch = Batch(self)
        try:
            yield batch
        finally:
            batch.discard()

    def put(self, *contents: bytes) -> list[str]:
        with self.batch() as batch:
            names = [batch.add(content) for content in contents]
            batch.commit()
        return names

    def all(self) -> Iterator[Path]:
        return self.folder.glob("??/*")
