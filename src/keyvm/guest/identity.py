"""The names that a copy must not share with its original."""

import contextlib
import os
import socket

from keyvm.guest import libc

_BOOT_ID = "/run/keyvm/boot_id"
_KERNELS_BOOT_ID = "/proc/sys/kernel/random/boot_id"


def _put(path: str, content: bytes) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(content)


def _new_boot_id() -> bytes:
    """Return a random UUID as the kernel shows it. Loading the uuid module would slow the agent's start."""
    text = os.urandom(16).hex()
    return f"{text[:8]}-{text[8:12]}-4{text[13:16]}-a{text[17:20]}-{text[20:]}\n".encode()


class Identity:
    def __init__(self) -> None:
        self._machine_id = ""

    def assume(self, machine_id: str, hostname: str) -> None:
        if machine_id == self._machine_id:
            return
        socket.sethostname(hostname)
        _put(_BOOT_ID, _new_boot_id())
        if not self._machine_id and os.path.exists(_KERNELS_BOOT_ID):
            libc.mount(_BOOT_ID, _KERNELS_BOOT_ID, flags=libc.MS_BIND)
        self._machine_id = machine_id
        # The user may have filled the disk or removed /etc, and the workspace must wake all the same.
        with contextlib.suppress(OSError):
            _put("/etc/machine-id", f"{machine_id}\n".encode())
            _put("/etc/hostname", f"{hostname}\n".encode())
            _name_in_hosts(hostname)


def _name_in_hosts(hostname: str) -> None:
    mark = b" # keyvm\n"
    with open(os.open("/etc/hosts", os.O_RDWR | os.O_CREAT, 0o644), "r+b", buffering=0) as file:
        lines = file.read().splitlines(keepends=True) or [b"127.0.0.1 localhost\n", b"::1 localhost\n"]
        file.seek(0)
        file.write(
            f"127.0.1.1 {hostname}".encode() + mark + b"".join(x for x in lines if not x.endswith(mark))
        )
        file.truncate()
