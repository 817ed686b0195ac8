"""A program that copies a disk's large files while its guest runs, so that the guest's pause can be short.

`copy` notes the inode and change time of each file that it has copied. Once the guest is paused, `check`
deletes the copies of files that have changed since, and `cp --no-clobber` adds all that is missing.

This relies on two things that ext4 does. A page that has been written back faults at its next write through a
mapping, which moves the change time. And `SEEK_DATA` waits for a write that is under way.
"""

import contextlib
import ctypes
import errno
import json
import os
import stat
import sys
import time

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# The guest may put a link or a pipe in the place of a file at any moment.
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOATIME
_EXT4 = 0xEF53
_BEGIN_WRITING_BACK = 2
_WRITE_BACK_AND_WAIT = 7
# A smaller file costs as much to check as to copy.
_LEAST_BYTES = 128 << 10
# Change times come from a coarse clock, so a second change right after the first would not show.
_SETTLED_NS = 50_000_000
_MAX_DEPTH = 100
_libc = ctypes.CDLL(None, use_errno=True)

# This maps a file's name to its inode and change time, and a folder's name to another such map.
Copied = dict[str, "list[int] | Copied"]


def _is_ext4(descriptor: int) -> bool:
    answer = (ctypes.c_long * 32)()
    return not _libc.fstatfs(descriptor, answer) and answer[0] == _EXT4


def _copy_content(source: int, target: int, size: int) -> None:
    os.ftruncate(target, size)
    end = 0
    while end < size:
        try:
            start = os.lseek(source, end, os.SEEK_DATA)
            end = min(os.lseek(source, start, os.SEEK_HOLE), size)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        while start < end and (count := os.copy_file_range(source, target, end - start, start, start)):
            start += count


def _copy_file(name: str, folder: int, path: str) -> list[int] | None:
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, source := os.open(name, _FILE, dir_fd=folder))
        status = os.fstat(source)
        is_settled = status.st_ctime_ns < time.time_ns() - _SETTLED_NS
        if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1 or not is_settled:
            return None
        if _libc.sync_file_range(source, ctypes.c_int64(0), ctypes.c_int64(0), _WRITE_BACK_AND_WAIT):
            return None
        os.makedirs(path, exist_ok=True)
        stack.callback(os.close, target := os.open(f"{path}/{name}", os.O_WRONLY | os.O_CREAT, 0o600))
        if status.st_blocks * 512 >= status.st_size:
            # Space that was reserved and never written looks like a hole, and must stay reserved.
            os.posix_fallocate(target, 0, status.st_size)
        _copy_content(source, target, status.st_size)
        # The disk takes this file while the next is copied, so the sync at the end has little left to do.
        _libc.sync_file_range(target, ctypes.c_int64(0), ctypes.c_int64(0), _BEGIN_WRITING_BACK)
        for attribute in os.listxattr(source):
            os.setxattr(target, attribute, os.getxattr(source, attribute))
        os.chown(target, status.st_uid, status.st_gid)
        os.chmod(target, stat.S_IMODE(status.st_mode))
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
        return [status.st_ino, status.st_ctime_ns]


def _copy(folder: int, path: str, depth: int) -> Copied:
    copied: Copied = {}
    for entry in list(os.scandir(folder)):
        found: list[int] | Copied | None = None
        # Whatever fails here is left to `cp`, which reports a fault that lasts.
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if entry.is_dir(follow_symlinks=False) and depth < _MAX_DEPTH:
                stack.callback(os.close, below := os.open(entry.name, _FOLDER, dir_fd=folder))
                found = _copy(below, f"{path}/{entry.name}", depth + 1)
            elif entry.stat(follow_symlinks=False).st_size >= _LEAST_BYTES:
                found = _copy_file(entry.name, folder, path)
        if found:
            copied[entry.name] = found
    return copied


def _check(original: int | None, path: str, copied: Copied) -> None:
    """Delete all in the copy's folder that is not known to equal the original, and then an empty folder."""
    for entry in list(os.scandir(path)):
        noted = copied.get(entry.name)
        with contextlib.ExitStack() as stack:
            if entry.is_dir():
                below = None
                with contextlib.suppress(OSError):
                    if original is not None:
                        stack.callback(os.close, below := os.open(entry.name, _FOLDER, dir_fd=original))
                _check(below, entry.path, noted if isinstance(noted, dict) else {})
            elif original is None or noted != _identity(entry.name, original):
                os.unlink(entry.path)
    if not os.listdir(path):
        os.rmdir(path)


def _identity(name: str, folder: int) -> list[int]:
    with contextlib.suppress(FileNotFoundError):
        status = os.lstat(name, dir_fd=folder)
        return [status.st_ino, status.st_ctime_ns]
    return []


def main(step: str, source: str, target: str) -> None:
    original = os.open(source, _FOLDER)
    notes = f"{target}.json"
    if step == "copy":
        with open(notes, "w") as file:
            json.dump(_copy(original, target, 0) if _is_ext4(original) else {}, file)
    else:
        with open(notes) as file:
            if os.path.exists(target):
                _check(original, target, json.load(file))
        os.unlink(notes)


if __name__ == "__main__":
    main(*sys.argv[1:])
