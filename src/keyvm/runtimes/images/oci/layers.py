"""A layer's blob as a plain stream, checked against the digest in the image's configuration."""

import contextlib
import gzip
import hashlib
import io
import subprocess
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from keyvm.runtimes.host.jail import jail_command
from keyvm.runtimes.images.oci import refusals

_GZIP = b"\x1f\x8b"
_ZSTD = b"\x28\xb5\x2f\xfd"
# zstd streams may begin with a frame to skip, whose first byte varies.
_ZSTD_SKIPPABLE = b"\x2a\x4d\x18"


class _HashedStream(io.RawIOBase):
    def __init__(self, stream: IO[bytes] | gzip.GzipFile, algorithm: str) -> None:
        self._stream = stream
        self._size = 0
        self.hash = hashlib.new(algorithm)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._stream.read(len(buffer))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise refusals.damaged(f"a layer cannot be decompressed ({error})") from None
        self._size += len(data)
        refusals.require_size(self._size)
        self.hash.update(data)
        buffer[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def open_layer(tools: Path, blob: Path, diff_id: str) -> Iterator[IO[bytes]]:
    """Yield a layer's uncompressed stream, and check its digest when the block ends."""
    algorithm, _, expected = diff_id.partition(":")
    with _decompress(tools, blob) as stream:
        hashing = _HashedStream(stream, algorithm)
        layer = io.BufferedReader(hashing, 1 << 18)
        yield layer
        while layer.read(1 << 18):
            pass
    if hashing.hash.hexdigest() != expected:
        raise refusals.damaged("a layer does not match its digest")


@contextlib.contextmanager
def _decompress(tools: Path, blob: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """Yield a blob's content. Its first bytes decide the format, since media types are often wrong."""
    with blob.open("rb") as file:
        magic = file.read(4)
        file.seek(0)
        if magic.startswith(_GZIP):
            yield gzip.GzipFile(fileobj=file)
        elif magic == _ZSTD or magic[1:] == _ZSTD_SKIPPABLE:
            jail = jail_command(tools, readable={"/layer": blob})
            command = [*jail, "--die-with-parent", "--", "zstd", "-dcq", "/layer"]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as zstd:
                assert zstd.stdout
                yield zstd.stdout
        else:
            yield file
