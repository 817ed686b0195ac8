"""The pages in which one memory file differs from another, as a stream of runs. All functions block."""

import contextlib
import itertools
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import zstandard

from keyvm.runtimes.contract import CannotRestoreError
from keyvm.runtimes.host.files import copy_sparse, data_ranges

PAGE = 4096
LONGEST_RUN = 1 << 20
_MAGIC = b"keyvm:1\n"
# The header has the magic, random bytes that tell any two streams apart, and the size of the file.
_HEADER = struct.Struct(">8s16sQ")
_RUN = struct.Struct(">QI")
_ZEROS = bytes(LONGEST_RUN)


class Run(NamedTuple):
    offset: int
    data: bytes


def _chunks_with_data(size: int, *files: IO[bytes]) -> list[int]:
    ranges = (one for file in files for one in data_ranges(file.fileno()))
    starts = (range(start - start % LONGEST_RUN, min(end, size), LONGEST_RUN) for start, end in ranges)
    return sorted({start for some in starts for start in some})


def _read(file: IO[bytes], offset: int, length: int) -> bytes:
    file.seek(offset)
    return file.read(length)


def differences(source: Path, base: Path | None, size: int, grain: int = PAGE) -> Iterator[Run]:
    """Yield what differs from the base in the first `size` bytes. No base stands for all zeros."""
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(path.open("rb", buffering=0)) for path in (source, base) if path]
        for start in _chunks_with_data(size, *files):
            new = _read(files[0], start, min(LONGEST_RUN, size - start))
            old = _read(files[1], start, len(new)) if base else _ZEROS[: len(new)]
            if new == old:
                continue
            changed = (new[at : at + grain] != old[at : at + grain] for at in range(0, len(new), grain))
            at = 0
            for is_changed, group in itertools.groupby(changed):
                length = len(list(group)) * grain
                if is_changed:
                    yield Run(start + at, new[at : at + length])
                at += length


def write(target: IO[bytes], size: int, runs: Iterable[Run]) -> None:
    target.write(_HEADER.pack(_MAGIC, os.urandom(16), size))
    for offset, data in runs:
        target.write(_RUN.pack(offset, len(data)))
        target.write(data)
    target.write(_RUN.pack(0, 0))


def _exactly(source: IO[bytes], length: int) -> bytes:
    if length > LONGEST_RUN or len(data := source.read(length)) < length:
        raise CannotRestoreError("memory_image_damaged")
    return data


def read(source: IO[bytes]) -> tuple[int, Iterator[Run]]:
    """Return the size of the file, and the runs, which lie within it. Raises CannotRestoreError."""
    magic, _, size = _HEADER.unpack(_exactly(source, _HEADER.size))

    def runs() -> Iterator[Run]:
        while (run := _RUN.unpack(_exactly(source, _RUN.size)))[1]:
            if sum(run) > size:
                raise CannotRestoreError("memory_image_damaged")
            yield Run(run[0], _exactly(source, run[1]))

    if magic != _MAGIC:
        raise CannotRestoreError("memory_image_damaged")
    return size, runs()


def rebuild(target: Path, base: Path | None, size: int, runs: Iterable[Run]) -> None:
    # The target may be a hard link to a file that other machines use.
    target.unlink(missing_ok=True)
    if base:
        copy_sparse(base, target)
    with target.open("r+b" if base else "wb") as file:
        file.truncate(size)
        for offset, data in runs:
            file.seek(offset)
            file.write(data)


def compress(target: IO[bytes], size: int, runs: Iterable[Run]) -> None:
    with zstandard.ZstdCompressor(write_checksum=True).stream_writer(target, closefd=False) as stream:
        write(stream, size, runs)


def expand(source: IO[bytes], base: Path | None, target: Path) -> None:
    try:
        with zstandard.ZstdDecompressor().stream_reader(source) as stream:
            rebuild(target, base, *read(stream))
            # The checksum is verified only when the end of the stream is read.
            stream.read(1)
    except zstandard.ZstdError as error:
        raise CannotRestoreError("memory_image_damaged") from error
