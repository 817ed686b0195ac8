"""System calls that Python's `os` lacks."""

import ctypes
import os
import struct

MS_RDONLY = 1
MS_REMOUNT = 32
MS_BIND = 4096
MS_MOVE = 8192
MS_REC = 1 << 14
MS_PRIVATE = 1 << 18
MNT_DETACH = 2
CLONE_NEWNS = 1 << 17
CLONE_NEWPID = 1 << 29
CLONE_NEWNET = 1 << 30
_RB_AUTOBOOT = 0x01234567
_UTIME_OMIT = (1 << 30) - 2
_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_AT_EMPTY_PATH = 0x1000
_AT_FORCE_SYNC = 0x2000
_BASIC_STATS = 0x7FF

_libc = ctypes.CDLL(None, use_errno=True)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    arguments = (source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), options.encode())
    _check(_libc.mount(*arguments), target)


def unmount(target: str, flags: int = 0) -> None:
    _check(_libc.umount2(target.encode(), flags), target)


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags), "unshare")


def restart() -> None:
    """Reboot the kernel, which a microVM takes as its end."""
    _check(_libc.reboot(_RB_AUTOBOOT), "reboot")


def set_modified(path: str, time_ns: int) -> None:
    """Set the time of modification alone, and follow no link."""
    times = struct.pack("qqqq", 0, _UTIME_OMIT, *divmod(time_ns, 10**9))
    _check(_libc.utimensat(_AT_FDCWD, os.fsencode(path), times, _AT_SYMLINK_NOFOLLOW), path)


def watch_queue() -> int:
    """Return a new inotify descriptor."""
    descriptor: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    _check(descriptor < 0, "inotify")
    return descriptor


def add_watch(queue: int, path: str, events: int) -> int:
    number: int = _libc.inotify_add_watch(queue, os.fsencode(path), events)
    _check(number < 0, path)
    return number


def refresh_by_handle(mount: int, kind: int, handle: bytes) -> None:
    """Make the kernel ask its file system about a file that may have no name any more."""
    descriptor = _libc.open_by_handle_at(mount, struct.pack("Ii", len(handle), kind) + handle, os.O_PATH)
    _check(descriptor < 0, "a file's handle")
    try:
        _libc.statx(
            descriptor, b"", _AT_EMPTY_PATH | _AT_FORCE_SYNC, _BASIC_STATS, ctypes.create_string_buffer(256)
        )
    finally:
        os.close(descriptor)


def _check(result: int, target: str) -> None:
    if result:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), target)
