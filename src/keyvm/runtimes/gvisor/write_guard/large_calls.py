"""Keeping a stopped machine from taking more memory in a system call that is under way.

Linux does not stop a thread for SIGSTOP while it reads a file or fills a mapping, and gVisor makes one such
call for a guest's, whatever its size. So the guard allocates a large call's pages beforehand, in slices, and
waits while the machine is stopped. The call itself then takes no more memory.
"""

import contextlib
import ctypes
import mmap
import os
import queue
import stat
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from keyvm.runtimes.gvisor.write_guard.kernel import Kernel
from keyvm.runtimes.sharing.seccomp import Held

_SLICE_BYTES = 2 << 20
_RECHECK_SECONDS = 0.02
_GUEST_MEMORY = "/memfd:runsc-memory"
_libc = ctypes.CDLL(None)


class _Pages(NamedTuple):
    # This is the inode number of a file that holds guest memory.
    inode: int
    offset: int
    size: int


class LargeCalls:
    def __init__(self, kernel: Kernel, least_bytes: int, state: str) -> None:
        self._kernel = kernel
        self._least_bytes = least_bytes
        # The daemon deletes this after a restore, whose memory it has counted ahead.
        self._state = state
        self._descriptors: dict[int, int] = {}
        self._waiting: queue.SimpleQueue[tuple[list[_Pages], Callable[[], object]]] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None

    def take(self, name: str, call: Held, release: Callable[[], object]) -> bool:
        """Tell whether the call is a large one. If so, another thread releases it once it has its pages."""
        pages = []
        # A call with a bad descriptor or address fails by itself.
        with contextlib.suppress(OSError):
            pages = self._pages_of(name, call)
        if pages:
            self._waiting.put((pages, release))
            if not self._worker:
                self._worker = threading.Thread(target=self._work, daemon=True)
                self._worker.start()
        return bool(pages)

    def _pages_of(self, name: str, call: Held) -> list[_Pages]:
        arguments = call.arguments
        match name:
            case "mmap" if not arguments[3] & mmap.MAP_ANONYMOUS:
                # The guest's processes make this call, and share the kernel's descriptors.
                is_guests = os.readlink(self._kernel.path(arguments[4])).startswith(_GUEST_MEMORY)
                inode = self._kernel.stat(arguments[4]).st_ino
                return [_Pages(inode, arguments[5], arguments[1])] if is_guests else []
            case "madvise":
                buffers = [(arguments[0], arguments[1])]
            case "pread64" | "pwrite64":
                buffers = [(arguments[1], arguments[2])]
            case "preadv2" | "pwritev2":
                buffers = self._kernel.read_buffers(arguments[1], arguments[2])
            case _:
                return []
        size = sum(length for _, length in buffers)
        if size <= self._least_bytes or not self._kernel.has_thread(call.thread):
            return []
        if name.startswith("pread"):
            status = self._kernel.stat(arguments[0])
            size = min(size, status.st_size - arguments[3]) if stat.S_ISREG(status.st_mode) else 0
        return list(self._pages_under(buffers, size)) if not os.path.exists(self._state) else []

    def _pages_under(self, buffers: list[tuple[int, int]], size: int) -> Iterator[_Pages]:
        """Yield the guest's memory that lies in the first `size` bytes of these buffers of the kernel."""
        mappings = list(self._kernel.mappings(_GUEST_MEMORY))
        for address, length in buffers:
            for mapping in mappings:
                start = max(address, mapping.start)
                end = min(address + min(length, size), mapping.end)
                if start < end:
                    yield _Pages(mapping.inode, mapping.offset + start - mapping.start, end - start)
            size -= length

    def _work(self) -> None:
        while True:
            pages, release = self._waiting.get()
            # The file is emptied when its machine is ended, and can then no longer be mapped.
            with contextlib.suppress(OSError, ValueError):
                for some in pages:
                    self._allocate(some)
            release()

    def _open(self, inode: int) -> int:
        if inode not in self._descriptors:
            for path, status in self._kernel.open_files():
                if status.st_ino == inode and os.readlink(path).startswith(_GUEST_MEMORY):
                    self._descriptors[inode] = self._kernel.duplicate(int(os.path.basename(path)))
                    break
            else:
                raise FileNotFoundError(_GUEST_MEMORY)
        return self._descriptors[inode]

    def _allocate(self, pages: _Pages) -> None:
        descriptor = self._open(pages.inode)
        first = pages.offset - pages.offset % mmap.PAGESIZE
        end = pages.offset + pages.size
        present = _pages_in_memory(descriptor, first, end - first)
        for offset in range(first, end, _SLICE_BYTES):
            page = (offset - first) // mmap.PAGESIZE
            # Allocating pages that are there already would take longer than the call itself.
            if 0 in present[page : page + _SLICE_BYTES // mmap.PAGESIZE]:
                while self._kernel.is_stopped():
                    time.sleep(_RECHECK_SECONDS)
                os.posix_fallocate(descriptor, offset, min(_SLICE_BYTES, end - offset))


def _pages_in_memory(descriptor: int, offset: int, size: int) -> bytes:
    """Return a byte for each page of this part of a file, which is 0 unless the page is known to exist."""
    present = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
    with mmap.mmap(descriptor, size, offset=offset) as mapping:
        _libc.mincore(ctypes.byref(ctypes.c_char.from_buffer(mapping)), ctypes.c_size_t(size), present)
    return present.raw
