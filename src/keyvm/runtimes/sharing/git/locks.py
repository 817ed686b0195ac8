"""Git's lock files, which hold the next version of a file until they are renamed to it.

A guest that could write, move or delete a lock of the host's git could have the host rename the guest's
content into place. So the guard makes a guest's lock itself, and marks it with the sticky bit. That mark
outlasts the guard, and never reaches the real file, which is a copy.
"""

import contextlib
import os
import stat
from collections.abc import Callable

from keyvm.runtimes.sharing import host_files
from keyvm.runtimes.sharing.host_files import Creator
from keyvm.runtimes.sharing.refusals import RefusedError

# It opens the path through the file server's own view of it, with the given flags.
Opener = Callable[[int], int]


class Locks:
    def __init__(self, creator: Creator) -> None:
        self._creator = creator
        # Some file systems have no sticky bit. The descriptor keeps the inode's number from being used again.
        self._unmarked: dict[str, int] = {}

    def create(self, path: str, flags: int, mode: int, opener: Opener) -> int:
        descriptor = opener(flags | os.O_CREAT | os.O_EXCL)
        with contextlib.suppress(PermissionError):
            self._creator.adopt(descriptor, mode & 0o775 | stat.S_ISVTX)
        if not os.fstat(descriptor).st_mode & stat.S_ISVTX:
            self.forget(path)
            self._unmarked[path] = os.dup(descriptor)
        return descriptor

    def forget(self, path: str) -> None:
        if path in self._unmarked:
            os.close(self._unmarked.pop(path))

    def reopen(self, path: str, flags: int, opener: Opener) -> int:
        descriptor = opener(flags & (os.O_ACCMODE | os.O_APPEND))
        try:
            self.require_own(path, os.fstat(descriptor))
            if flags & os.O_TRUNC:
                os.ftruncate(descriptor, 0)
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def require_own(self, path: str, status: os.stat_result) -> None:
        held = self._unmarked.get(path)
        if not status.st_mode & stat.S_ISVTX and (
            held is None or not os.path.samestat(status, os.fstat(held))
        ):
            raise RefusedError(
                f"{path} is a lock of the host's git. Try again; if it stays, ask the user to delete it."
            )

    def set_mode(self, path: str, mode: int) -> None:
        descriptor = host_files.open_file(path)
        try:
            self.require_own(path, status := os.fstat(descriptor))
            if status.st_mode & stat.S_ISVTX:
                os.fchmod(descriptor, mode & 0o775 | stat.S_ISVTX)
        finally:
            os.close(descriptor)
