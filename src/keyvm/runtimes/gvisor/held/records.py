"""What a save notes about the files that the guest's kernel holds."""

import contextlib
import dataclasses
import fcntl
import json
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path

_GET_GENERATION = 0x80087601


def generation_of(path: str) -> int:
    """Return what tells a regular file from an earlier one with its inode number, or 0 if nothing does."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return int.from_bytes(fcntl.ioctl(descriptor, _GET_GENERATION, bytes(8)), "little")
        finally:
            os.close(descriptor)
    return 0


@dataclass
class Record:
    """A record describes one of the kernel's dentries, which is its object for one name of a file."""

    dentry: int
    # A restore finds the file at this path from the guest's root. Without a path, it opens the stand-in.
    path: str | None
    # This says whether that path is the dentry's own name in its parent.
    has_its_name: bool
    mode: int
    is_writable: bool
    # This is False for a file that is only watched, whose content nobody will ask for.
    is_in_use: bool
    has_content: bool = False
    inode: int = 0
    generation: int = 0
    size: int = 0
    mtime_ns: int = 0
    # This is the last part of the path that the guest knows, which the host may have changed since.
    name: str = ""
    # If the file has no copy, this has the pid, command and path of the first few processes that use it.
    holders: list[tuple[int, str, str]] = field(default_factory=list)

    @property
    def lacks_copy(self) -> bool:
        """Tell whether the image is useless once the host has deleted this file."""
        return stat.S_ISREG(self.mode) and self.is_in_use and not self.has_content

    def is_lost(self, host_path: str) -> bool:
        """Tell whether the host has deleted or replaced a file of one of its folders."""
        try:
            found = os.lstat(host_path)
        except PermissionError:
            return False
        except OSError:
            return True
        if stat.S_IFMT(found.st_mode) != stat.S_IFMT(self.mode):
            return True
        # A writer goes on with the file that has the name, since its writes would be lost in a stand-in.
        if not stat.S_ISREG(self.mode) or self.is_writable or not self.is_in_use:
            return False
        # The files of a volume get other numbers when the home is moved.
        if (found.st_size, found.st_mtime_ns) == (self.size, self.mtime_ns):
            return False
        return (found.st_ino, generation_of(host_path)) != (self.inode, self.generation)


def write_records(path: Path, records: list[Record]) -> None:
    path.write_text(json.dumps([dataclasses.asdict(record) for record in records]))


def read_records(path: Path) -> list[Record]:
    return [Record(**fields) for fields in json.loads(path.read_text())]
