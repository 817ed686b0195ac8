"""Reading and writing the pages that a stopped QEMU has changed in copy-on-write memory. All methods block.

QEMU itself could only write all of RAM. The kernel knows which pages it has had to copy.
"""

import mmap
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from keyvm.runtimes.contract import CannotRestoreError, MachineError
from keyvm.runtimes.pages import LONGEST_RUN, Run
from keyvm.runtimes.qemu.command import MEMORY_IN_JAIL

_ENTRY_BYTES = 8
# The last byte of a page's entry says whether it is present (0x80), swapped (0x40) and the file's (0x20).
_IS_CHANGED = bytes(bool(flags & 0x40 or flags & 0xA0 == 0x80) for flags in range(256))
_CHANGED_RUN = re.compile(b"\x01{1,%d}" % (LONGEST_RUN // mmap.PAGESIZE))
_WINDOW_BYTES = 1 << 30


class DirtyPages:
    """The constructor raises PermissionError on a host that lets no process read another's memory."""

    def __init__(self, pid: int, size: int) -> None:
        self._process = Path(f"/proc/{pid}")
        self._size = size
        with (self._process / "mem").open("rb"):
            maps = (self._process / "maps").read_text(errors="replace")
        mapping = re.search(rf"^(\w+)-\w+ rw-p 0+ .*{MEMORY_IN_JAIL}\b", maps, re.MULTILINE)
        if not mapping:
            raise MachineError("QEMU has not mapped the guest's memory.")
        self._address = int(mapping[1], 16)

    def find_changes(self) -> list[range]:
        found = []
        with (self._process / "pagemap").open("rb") as pagemap:
            for start in range(0, self._size, _WINDOW_BYTES):
                length = min(_WINDOW_BYTES, self._size - start) // mmap.PAGESIZE * _ENTRY_BYTES
                pagemap.seek((self._address + start) // mmap.PAGESIZE * _ENTRY_BYTES)
                if len(entries := pagemap.read(length)) < length:
                    raise MachineError("QEMU has ended.")
                is_changed = entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES].translate(_IS_CHANGED)
                for first, end in (run.span() for run in _CHANGED_RUN.finditer(is_changed)):
                    found.append(range(start + first * mmap.PAGESIZE, start + end * mmap.PAGESIZE))
        return found

    def read(self, changes: list[range]) -> Iterator[Run]:
        with (self._process / "mem").open("rb", buffering=0) as memory:
            for span in changes:
                if len(data := os.pread(memory.fileno(), len(span), self._address + span.start)) < len(span):
                    raise MachineError("QEMU has ended.")
                yield Run(span.start, data)

    def write(self, runs: Iterable[Run]) -> None:
        with (self._process / "mem").open("r+b", buffering=0) as memory:
            for offset, data in runs:
                if offset + len(data) > self._size:
                    raise CannotRestoreError("memory_image_damaged")
                if os.pwrite(memory.fileno(), data, self._address + offset) < len(data):
                    raise MachineError("QEMU has ended.")
