"""File operations with the guarantees that machines' files need."""

import errno
import functools
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil


def fsync(*paths: Path) -> None:
    for path in paths:
        # Windows cannot open a folder, and flushes only what is open for writing.
        if sys.platform == "win32" and path.is_dir():
            continue
        descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: Path, text: str, *, durable: bool = True) -> None:
    """Replace the file's content in one step, and make it readable by its owner alone."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.draft")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
    if durable:
        fsync(draft)
    draft.replace(path)
    if durable:
        fsync(path.parent)


if sys.platform == "linux":

    def data_ranges(descriptor: int) -> Iterator[tuple[int, int]]:
        """Yield the start and end of each part of the file that is not a hole."""
        end = 0
        while True:
            try:
                start = os.lseek(descriptor, end, os.SEEK_DATA)
            except OSError as error:
                if error.errno == errno.ENXIO:
                    return
                raise
            end = os.lseek(descriptor, start, os.SEEK_HOLE)
            yield start, end

    def copy_sparse(source: Path, target: Path) -> None:
        """Copy a file with its holes. The kernel shares blocks where the file system has reflinks."""
        with source.open("rb") as reader, target.open("wb") as writer:
            writer.truncate(os.fstat(reader.fileno()).st_size)
            same_device = os.fstat(reader.fileno()).st_dev == os.fstat(writer.fileno()).st_dev
            for start, end in data_ranges(reader.fileno()):
                writer.seek(start)
                while start < end:
                    if same_device:
                        start += os.copy_file_range(reader.fileno(), writer.fileno(), end - start, start)
                    else:
                        start += os.sendfile(writer.fileno(), reader.fileno(), start, end - start)

    def boot_id() -> str:
        """Return an id that changes when the host restarts, which is when unsynced writes can vanish."""
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()

else:

    def data_ranges(descriptor: int) -> Iterator[tuple[int, int]]:
        yield 0, os.fstat(descriptor).st_size

    def copy_sparse(source: Path, target: Path) -> None:
        shutil.copyfile(source, target)

    @functools.cache
    def boot_id() -> str:
        return str(round(psutil.boot_time()))


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.EMLINK):
            raise
        copy_sparse(source, target)
        shutil.copymode(source, target)


def link_tree(source: Path, target: Path) -> None:
    """Copy a tree as hard links. shutil.copytree would turn a full disk's error into a list of strings."""
    target.mkdir(parents=True)
    for path in source.iterdir():
        if path.is_symlink():
            (target / path.name).symlink_to(path.readlink())
        elif path.is_dir():
            link_tree(path, target / path.name)
        else:
            link_or_copy(path, target / path.name)
    shutil.copymode(source, target)


def remove_tree(path: Path) -> None:
    if path.exists():
        shutil.rmtree(path)


def most_open_files() -> tuple[int, int]:
    """Return this process's soft and hard limits on open files."""
    if sys.platform == "win32":
        return 1 << 16, 1 << 16
    import resource

    return resource.getrlimit(resource.RLIMIT_NOFILE)


# Hold this lock to look at a file's last use and act on that.
USES = threading.Lock()


def use(path: Path) -> bool:
    """Tell whether the file exists, and mark it as just used, so that a prune under way keeps it."""
    try:
        with USES:
            os.utime(path)
    except FileNotFoundError:
        return False
    return True
