"""Finding the parts of a file that are not holes."""

import errno
import functools
import os
from collections.abc import Iterator

from keyvm.protocol.layers import Run

_PROBE = "/var/lib/keyvm/hole"
# Where only reading can tell, shorter stretches of zeros are not worth a second pass over the file.
_BLOCK_BYTES = 64 << 10
_READ_BYTES = 16 * _BLOCK_BYTES
_ZEROS = bytes(_READ_BYTES)


def data_runs(descriptor: int, size: int) -> list[Run]:
    if _kernel_shows_holes():
        return list(_ask_kernel(descriptor, size))
    return _look_for_zeros(descriptor, size) if size > _BLOCK_BYTES else [(0, size)]


@functools.cache
def _kernel_shows_holes() -> bool:
    """Tell whether the kernel reports holes. gVisor keeps them, but reports every file as full."""
    try:
        with open(_PROBE, "wb") as probe:
            os.unlink(_PROBE)
            probe.truncate(_READ_BYTES)
            return os.lseek(probe.fileno(), 0, os.SEEK_HOLE) == 0
    except OSError:
        return False


def _ask_kernel(descriptor: int, size: int) -> Iterator[Run]:
    end = 0
    while end < size:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end - start


def _look_for_zeros(descriptor: int, size: int) -> list[Run]:
    runs: list[Run] = []
    for offset in range(0, size, _READ_BYTES):
        chunk = os.pread(descriptor, _READ_BYTES, offset)
        if chunk == _ZEROS:
            continue
        for at in range(0, len(chunk), _BLOCK_BYTES):
            block = chunk[at : at + _BLOCK_BYTES]
            if _ZEROS.startswith(block):
                continue
            start = runs.pop()[0] if runs and sum(runs[-1]) == offset + at else offset + at
            runs.append((start, offset + at + len(block) - start))
    return runs
