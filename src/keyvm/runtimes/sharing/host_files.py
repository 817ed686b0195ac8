"""The guard's own file operations. A guest may put a link anywhere in a path, so none is followed."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator
from typing import BinaryIO

# A guest cannot change a file whose name starts with this.
DRAFT_PREFIX = ".keyvm-draft-"
MAX_BYTES = 256 << 20
_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW

Times = tuple[int, int]


def times_of(status: os.stat_result) -> Times:
    return status.st_atime_ns, status.st_mtime_ns


@contextlib.contextmanager
def folder_of(path: str) -> Iterator[tuple[int, str]]:
    """Yield a descriptor of the path's folder, and its last name."""
    *above, name = path.strip("/").split("/")
    folder = os.open("/", _FOLDER)
    try:
        for part in above:
            inner = os.open(part, _FOLDER, dir_fd=folder)
            os.close(folder)
            folder = inner
        yield folder, name
    finally:
        os.close(folder)


def exists(path: str) -> bool:
    """Tell whether the path exists. This runs often, and is quicker than `os.path.lexists`."""
    return os.access(path, os.F_OK, effective_ids=True, follow_symlinks=False)


def status(path: str) -> os.stat_result | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), folder_of(path) as (folder, name):
        return os.lstat(name, dir_fd=folder)
    return None


def open_file(path: str, flags: int = os.O_RDONLY) -> int:
    with folder_of(path) as (folder, name):
        descriptor = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "not a regular file")
    return descriptor


def read(path: str, limit: int = MAX_BYTES) -> bytes:
    """Return a file's content, or nothing if it is missing."""
    try:
        descriptor = open_file(path)
    except (FileNotFoundError, NotADirectoryError):
        return b""
    with open(descriptor, "rb") as file:
        if (size := os.fstat(descriptor).st_size) > limit:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
        return file.read(size)


def read_link(path: str) -> str:
    with folder_of(path) as (folder, name):
        return os.readlink(name, dir_fd=folder)


def remove(path: str, *, is_folder: bool = False) -> None:
    with folder_of(path) as (folder, name):
        (os.rmdir if is_folder else os.unlink)(name, dir_fd=folder)


def write_at(path: str, offset: int, content: bytes) -> None:
    """Write into the file itself, and end it after the content."""
    with open(open_file(path, os.O_WRONLY), "wb") as file:
        file.seek(offset)
        file.write(content)
        file.truncate()


class Creator:
    """Makes files that belong to the host's user. Under gVisor, the guard itself is another user."""

    def __init__(self, owner: tuple[int, int] | None) -> None:
        self._owner = owner

    def _give(self, name: str, folder: int) -> None:
        if self._owner:
            os.chown(name, *self._owner, dir_fd=folder, follow_symlinks=False)

    def adopt(self, descriptor: int, mode: int) -> None:
        if self._owner:
            os.fchown(descriptor, *self._owner)
        os.fchmod(descriptor, stat.S_IMODE(mode))

    def file(self, path: str, mode: int) -> None:
        with folder_of(path) as (folder, name):
            descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        try:
            self.adopt(descriptor, mode)
        finally:
            os.close(descriptor)

    def folder(self, path: str, mode: int = 0o777) -> None:
        """Make the folder and those above it, unless they exist."""
        if not status(path):
            self.folder(os.path.dirname(path))
            with contextlib.suppress(FileExistsError), folder_of(path) as (folder, name):
                os.mkdir(name, stat.S_IMODE(mode), dir_fd=folder)
                self._give(name, folder)

    def link(self, path: str, target: str) -> None:
        with folder_of(path) as (folder, name):
            os.symlink(target, name, dir_fd=folder)
            self._give(name, folder)

    def replace(
        self,
        path: str,
        content: bytes | int,
        mode: int,
        times: Times | None = None,
        *,
        sync: bool = False,
        check: Callable[[BinaryIO], None] | None = None,
    ) -> None:
        """Put a new file at the path, so that no descriptor or hard link of the guest's leads to it.

        The content is given as bytes or as a descriptor. `check` reads the new file before it gets its name.
        """
        draft = DRAFT_PREFIX + os.urandom(8).hex()
        with folder_of(path) as (folder, name):
            descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            try:
                with open(descriptor, "r+b") as file:
                    if isinstance(content, bytes):
                        file.write(content)
                        file.flush()
                    else:
                        while os.sendfile(descriptor, content, None, MAX_BYTES):
                            pass
                    if check:
                        os.lseek(descriptor, 0, os.SEEK_SET)
                        with open(descriptor, "rb", closefd=False) as copy:
                            check(copy)
                    self.adopt(descriptor, mode & 0o777)
                    if times:
                        os.utime(descriptor, ns=times)
                    if sync:
                        os.fsync(descriptor)
                os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                os.unlink(draft, dir_fd=folder)
                raise
