"""System calls that Python's `os` lacks."""

import ctypes
import os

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


def _check(result: int, target: str) -> None:
    if result:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), target)
