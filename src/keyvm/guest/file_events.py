"""Raising a file event without changing the file, which each kernel does in its own way."""

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from typing import Protocol

from keyvm.protocol import replay
from keyvm.protocol.methods import HostChange

IN_MODIFY = 0x2
IN_ATTRIB = 0x4
IN_CLOSE_WRITE = 0x8
IN_MOVE = 0xC0
IN_CREATE = 0x100
IN_DELETE = 0x200
IN_ISDIR = 0x40000000


class FileEvents(Protocol):
    def look_up(self, path: str) -> None:
        """Make the kernel see the path as the host has it now."""

    def needs_freeze(self, changes: Sequence[HostChange]) -> bool:
        """Tell whether the user's processes would see false files while these events are raised."""

    def raise_for(self, changes: Sequence[HostChange]) -> None: ...


@contextlib.contextmanager
def announced(mark: str, path: str) -> Iterator[None]:
    """Have the mount guard pretend to create or delete the path. Raises OSError unless it will."""
    folder, name = os.path.split(path)

    def announce(target: str) -> None:
        try:
            os.symlink(target, f"{folder}/{replay.ANNOUNCEMENT}")
        except OSError as error:
            if error.errno != errno.EALREADY:
                raise
        else:
            # The folder is the guest's own, where the call would really happen.
            os.unlink(f"{folder}/{replay.ANNOUNCEMENT}")
            raise PermissionError(folder)

    announce(mark + name)
    try:
        yield
    finally:
        announce(replay.WITHDRAWN)


def watch_queues() -> Iterator[tuple[str, str]]:
    """Yield the process id and the descriptor of each inotify queue that the user's programs have."""
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            for name in os.listdir(f"/proc/{pid}/fd") if int(pid) != os.getpid() else ():
                with contextlib.suppress(OSError):
                    target = os.readlink(f"/proc/{pid}/fd/{name}")
                    if target.startswith("anon_inode:") and "inotify" in target:
                        yield pid, name
