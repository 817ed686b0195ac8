"""What an init system would do, once the initramfs has mounted the disks and the kernel's file systems."""

import contextlib
import fcntl
import os
import socket
import struct
from pathlib import Path

from keyvm.guest import libc

_NEW_ROOT = "/root-disk"
_EXT4_IOC_RESIZE_FS = 0x40086610
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def prepare_system() -> None:
    _enter_root_disk()
    # Best effort: a damaged or full disk must still boot, so that its owner can reach the files.
    with contextlib.suppress(OSError):
        grow_root_disk()
    _fill_dev()
    bring_up_loopback()


def bring_up_loopback() -> None:
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _enter_root_disk() -> None:
    """Make the user's disk the root, now that nothing on it (ld.so.preload) can affect the interpreter.

    The agent's disk keeps its path, so imports go on working.
    """
    for folder in ("/dev", "/proc", "/sys", "/run"):
        os.makedirs(_NEW_ROOT + folder, exist_ok=True)
        libc.mount(folder, _NEW_ROOT + folder, flags=libc.MS_MOVE)
    os.chdir(_NEW_ROOT)
    libc.mount(".", "/", flags=libc.MS_MOVE)
    os.chroot(".")
    os.chdir("/")


def grow_root_disk() -> None:
    sectors = int(Path("/sys/block/vda/size").read_text())
    root = os.open("/", os.O_RDONLY)
    try:
        fcntl.ioctl(root, _EXT4_IOC_RESIZE_FS, struct.pack("Q", sectors * 512 // os.fstatvfs(root).f_bsize))
    finally:
        os.close(root)


def _fill_dev() -> None:
    for folder in ("/dev/pts", "/dev/shm", "/run/lock"):
        os.mkdir(folder)
    os.chmod("/run/lock", 0o1777)
    libc.mount("devpts", "/dev/pts", "devpts", options="gid=5,mode=620,ptmxmode=666")
    libc.mount("tmpfs", "/dev/shm", "tmpfs")
    os.symlink("/proc/self/fd", "/dev/fd")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.symlink(f"/proc/self/fd/{number}", f"/dev/{name}")


def find_port() -> int:
    (port,) = Path("/sys/class/virtio-ports").iterdir()
    return os.open(f"/dev/{port.name}", os.O_RDWR | os.O_NONBLOCK)
