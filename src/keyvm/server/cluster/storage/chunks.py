"""Folders in the bucket. Files are cut into chunks, and only new ones go up, compressed, in packs.

A folder of the bucket has one writer and shares nothing, so that writer can delete from it. Calls block.
"""

import collections
import hashlib
import os
import stat
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple

import zstandard
from pydantic import BaseModel, ValidationError

from keyvm.common.errors import newer_format
from keyvm.features.backup.archive import walk
from keyvm.runtimes.host.files import data_ranges, fsync
from keyvm.server.cluster.storage.bucket import TRANSFERS, Bucket, damaged

_FORMAT = 1
# tar and memory images shift by whole blocks, so a cut that depends on a block's content moves with it.
_BLOCK = 512
_SHORTEST = 32 << 10
_LONGEST = 256 << 10
_ONE_CUT_IN = 64
_PACK_BYTES = 8 << 20
_LEAST_USED_SHARE = 0.5


class Entry(BaseModel):
    name: str
    kind: Literal["folder", "file", "link"]
    mode: int
    target: str = ""
    size: int = 0
    # Each chunk has an offset and a SHA-256. The rest of the file is holes.
    chunks: list[tuple[int, str]] = []


class ChunkLocation(NamedTuple):
    pack: str
    start: int
    length: int


class _Versioned(BaseModel):
    format: int = _FORMAT


class Manifest(_Versioned):
    trees: dict[str, list[Entry]] = {}
    spots: dict[str, ChunkLocation] = {}
    # This has the size of each pack.
    packs: dict[str, int] = {}
    notes: dict[str, Any] = {}


def cut(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and content of each chunk that is not all zeros."""
    with path.open("rb", buffering=0) as file:
        for offset, end in data_ranges(file.fileno()):
            while data := os.pread(file.fileno(), min(_LONGEST, end - offset), offset):
                view = memoryview(data)
                ends = range(_SHORTEST, len(data), _BLOCK)
                length = next(
                    (at for at in ends if not zlib.crc32(view[at - _BLOCK : at]) % _ONE_CUT_IN), len(data)
                )
                if data.count(0, 0, length) < length:
                    yield offset, data[:length]
                offset += length


def _digests(trees: Iterable[list[Entry]]) -> set[str]:
    return {digest for tree in trees for entry in tree for _, digest in entry.chunks}


class _Packer:
    def __init__(self, bucket: Bucket, stem: str, manifest: Manifest, pool: ThreadPoolExecutor) -> None:
        self._bucket = bucket
        self._stem = stem
        self._manifest = manifest
        self._pool = pool
        self._compressor = zstandard.ZstdCompressor(level=1)
        self._sending: collections.deque[Future[None]] = collections.deque()
        self._begin()

    def _begin(self) -> None:
        self._key = f"{self._stem}-{uuid.uuid4().hex}.pack"
        self._pack = bytearray()

    def add(self, data: bytes) -> str:
        digest = hashlib.sha256(data).hexdigest()
        if digest not in self._manifest.spots:
            packed = self._compressor.compress(data)
            self._manifest.spots[digest] = ChunkLocation(self._key, len(self._pack), len(packed))
            self._pack += packed
            if len(self._pack) >= _PACK_BYTES:
                self.send(leaving=TRANSFERS)
        return digest

    def send(self, leaving: int) -> None:
        if self._pack:
            self._manifest.packs[self._key] = len(self._pack)
            self._sending.append(self._pool.submit(self._bucket.put, self._key, bytes(self._pack)))
            self._begin()
        while len(self._sending) > leaving:
            self._sending.popleft().result()

    def entries(self, folder: Path) -> Iterator[Entry]:
        for name, path in walk(".", folder):
            status = path.lstat()
            entry = Entry(name=name, kind="folder", mode=stat.S_IMODE(status.st_mode))
            if path.is_symlink():
                entry.kind = "link"
                entry.target = os.readlink(path)
            elif not path.is_dir():
                entry.kind = "file"
                entry.size = status.st_size
                entry.chunks = [(offset, self.add(data)) for offset, data in cut(path)]
            yield entry


def _worth_using(earlier: Manifest, kept: Iterable[list[Entry]]) -> dict[str, ChunkLocation]:
    """Return the chunks to reuse. Those in a mostly dead pack go up again, so it can be deleted."""
    used = collections.Counter[str]()
    needed = _digests(kept)
    for spot in earlier.spots.values():
        used[spot.pack] += spot.length
    return {
        digest: spot
        for digest, spot in earlier.spots.items()
        if digest in needed or used[spot.pack] >= earlier.packs[spot.pack] * _LEAST_USED_SHARE
    }


def upload(
    bucket: Bucket, stem: str, folders: Mapping[str, Path], earlier: Manifest, kept: Iterable[str] = ()
) -> Manifest:
    """Upload the folders in packs named from `stem`. The `kept` trees of `earlier` carry over."""
    trees = {name: earlier.trees[name] for name in kept}
    manifest = Manifest(
        trees=trees, spots=_worth_using(earlier, trees.values()), packs=earlier.packs, notes=earlier.notes
    )
    with ThreadPoolExecutor(TRANSFERS) as pool:
        packer = _Packer(bucket, stem, manifest, pool)
        entries = {folder: list(packer.entries(folder)) for folder in set(folders.values())}
        manifest.trees |= {name: entries[folder] for name, folder in folders.items()}
        packer.send(leaving=0)
    manifest.spots = {digest: manifest.spots[digest] for digest in _digests(manifest.trees.values())}
    manifest.packs = {spot.pack: manifest.packs[spot.pack] for spot in manifest.spots.values()}
    return manifest


def write_manifest(bucket: Bucket, key: str, manifest: Manifest) -> None:
    bucket.put(
        key, zstandard.ZstdCompressor(write_checksum=True).compress(manifest.model_dump_json().encode())
    )


def read_manifest(bucket: Bucket, key: str | None) -> Manifest:
    if not key:
        return Manifest()
    try:
        text = zstandard.decompress(bucket.get(key))
        if _Versioned.model_validate_json(text).format > _FORMAT:
            raise newer_format("A newer keyvm has saved this.", "Upgrade this node.")
        return Manifest.model_validate_json(text)
    except (zstandard.ZstdError, ValidationError):
        raise damaged(key) from None


def _fill_from(bucket: Bucket, key: str, wanted: list[tuple[str, ChunkLocation, Path, int]]) -> None:
    pack = memoryview(bucket.get(key))
    decompressor = zstandard.ZstdDecompressor()
    for digest, spot, path, offset in wanted:
        try:
            data = decompressor.stream_reader(pack[spot.start : spot.start + spot.length]).read(_LONGEST)
        except zstandard.ZstdError:
            raise damaged(key) from None
        if hashlib.sha256(data).hexdigest() != digest:
            raise damaged(key)
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(data)


def download(bucket: Bucket, manifest: Manifest, folders: Mapping[str, Path]) -> None:
    """Download trees into folders that do not exist yet, and sync them to the disk."""
    entries = [
        (folder / entry.name, entry) for name, folder in folders.items() for entry in manifest.trees[name]
    ]
    wanted = collections.defaultdict[str, list[tuple[str, ChunkLocation, Path, int]]](list)
    for path, entry in entries:
        if entry.kind == "folder":
            path.mkdir(parents=True)
        elif entry.kind == "file":
            with path.open("xb") as file:
                file.truncate(entry.size)
            for offset, digest in entry.chunks:
                wanted[manifest.spots[digest].pack].append((digest, manifest.spots[digest], path, offset))
    with ThreadPoolExecutor(TRANSFERS) as pool:
        list(pool.map(_fill_from, [bucket] * len(wanted), wanted, wanted.values()))
    for path, entry in entries:
        if entry.kind == "link":
            path.symlink_to(entry.target)
        else:
            path.chmod(entry.mode & 0o777 | (0o700 if entry.kind == "folder" else 0o400))
    fsync(*(path for path, entry in entries if entry.kind != "link"))
