"""The CPU time and memory of a process and its descendants. A process that has ended counts as nothing."""

import collections
import contextlib
import itertools
import os
import sys
from collections.abc import Iterator

import psutil

from keyvm.runtimes.host import cgroups


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def _tree(pid: int) -> Iterator[int]:
    """Yield a process and its descendants. psutil would read every process of the host to find them."""
    yield pid
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            for child in _read(f"/proc/{pid}/task/{thread}/children").split():
                yield from _tree(int(child))


def has_at_least(pid: int, count: int) -> bool:
    return len(list(itertools.islice(_tree(pid), count))) == count


def cpu_seconds(pid: int) -> float:
    if sys.platform != "linux":
        with contextlib.suppress(psutil.Error):
            return sum(psutil.Process(pid).cpu_times()[:2])
        return 0
    if (group := cgroups.group_of(pid)) and (counts := _read(f"{group}/cpu.stat").split()):
        return int(counts[counts.index(b"usage_usec") + 1]) / 1e6
    # These fields are a process's own ticks, and those of the children that it has waited for.
    fields = (_read(f"/proc/{one}/stat").rpartition(b")")[2].split()[11:15] for one in _tree(pid))
    return sum(int(ticks) for four in fields for ticks in four) / os.sysconf("SC_CLK_TCK")


def resident_bytes(pid: int) -> int:
    """Return the memory in use. Linux splits a shared page among its users, and takes time for each page."""
    if sys.platform != "linux":
        with contextlib.suppress(psutil.Error):
            return int(psutil.Process(pid).memory_info().rss)
        return 0
    lines = (line for one in _tree(pid) for line in _read(f"/proc/{one}/smaps_rollup").splitlines())
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(b"Pss:"))


def held_mib(pid: int, shared_bytes: int = 0) -> int:
    """Return all memory that the processes hold, given the size of their memfd. Raises OSError."""
    sizes = collections.Counter[bytes]()
    for one in _tree(pid):
        lines = _read(f"/proc/{one}/smaps_rollup").splitlines()[1:]
        sizes.update({name: int(size) << 10 for name, size, *_ in map(bytes.split, lines)})
        # Any process but the first may end meanwhile.
        if not sizes:
            raise ProcessLookupError
    unmapped = max(0, shared_bytes - sizes[b"Pss_Shmem:"])
    return (sizes[b"Pss:"] + sizes[b"SwapPss:"] + unmapped >> 20) + 1
