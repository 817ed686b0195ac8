"""The process of gVisor's kernel, as the guard reaches it."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import struct
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from keyvm.runtimes.gvisor.paths import CONTROL_IN_JAIL, ROOT_IN_JAIL
from keyvm.runtimes.sharing.seccomp import Held

_PIDFD_GETFD = 438
_NAME_BYTES = 4096
_ANSWER_SECONDS = 5
_libc = ctypes.CDLL(None, use_errno=True)


def duplicate_descriptor(pidfd: int, descriptor: int) -> int:
    copy: int = _libc.syscall(*map(ctypes.c_long, (_PIDFD_GETFD, pidfd, descriptor, 0)))
    if copy < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return copy


def _status(pid: int) -> dict[str, str]:
    with open(f"/proc/{pid}/status") as lines:
        return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def _guest_processes(pid: int, filters: int = sys.maxsize) -> Iterator[int]:
    """Yield the descendants that run the guest's code. A signal to any other can crash the kernel.

    They have one more seccomp filter than their parents, and are no longer traced.
    """
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children") as children:
                for child in map(int, children.read().split()):
                    with contextlib.suppress(OSError):
                        status = _status(child)
                        if int(status["Seccomp_filters"]) > filters and status["TracerPid"] == "0":
                            yield child
                        yield from _guest_processes(child, int(status["Seccomp_filters"]))


class Mapping(NamedTuple):
    start: int
    end: int
    inode: int
    offset: int


class Kernel:
    def __init__(self, thread: int) -> None:
        status = _status(thread)
        self._pid = int(status["Tgid"])
        self._jail_pid = int(status["PPid"])
        # This is the root of the jail, whose first process is the kernel's parent.
        self.jail = f"/proc/{self._jail_pid}/root"
        self.disk_device = os.stat(self.jail + ROOT_IN_JAIL).st_dev
        self._process = os.pidfd_open(self._pid)
        self.memory = os.open(f"/proc/{self._pid}/mem", os.O_RDWR)
        self._descriptors = os.open(f"/proc/{self._pid}/fd", os.O_RDONLY)
        self._threads: set[int] = set()
        # Go's second thread only watches the others, so no held call can keep it from stopping.
        self._watcher = int(os.listdir(f"/proc/{self._pid}/task")[1])

    def has_thread(self, thread: int) -> bool:
        if thread not in self._threads and os.path.exists(f"/proc/{self._pid}/task/{thread}"):
            self._threads.add(thread)
        return thread in self._threads

    def may_be_inside(self, call: Held) -> bool:
        """Return False once the call has certainly returned. Linux hides the call of a running thread."""
        with contextlib.suppress(OSError), open(f"/proc/{call.thread}/syscall") as file:
            words = file.read().split()
            return words == ["running"] or words[:5] == [str(call.number), *map(hex, call.arguments[:4])]
        return False

    def read(self, address: int, size: int) -> bytes:
        return os.pread(self.memory, size, address)

    def read_buffers(self, address: int, count: int) -> list[tuple[int, int]]:
        """Return the address and the length of each buffer in an array of `iovec`."""
        return list(struct.iter_unpack("QQ", self.read(address, 16 * count)))

    def mappings(self, name: str) -> Iterator[Mapping]:
        """Yield the kernel's mappings of the files whose names begin so."""
        with open(f"/proc/{self._pid}/maps", "rb") as lines:
            for addresses, _, offset, _, inode, *path in map(bytes.split, lines):
                if path and path[0].startswith(name.encode()):
                    start, end = addresses.split(b"-")
                    yield Mapping(int(start, 16), int(end, 16), int(inode), int(offset, 16))

    def read_name(self, address: int) -> str:
        return os.fsdecode(self.read(address, _NAME_BYTES).partition(b"\0")[0])

    def write(self, address: int, data: bytes) -> None:
        os.pwrite(self.memory, data, address)

    def path(self, descriptor: int) -> str:
        return f"/proc/{self._pid}/fd/{descriptor}"

    def stat(self, descriptor: int) -> os.stat_result:
        return os.stat(str(descriptor), dir_fd=self._descriptors)

    def open_files(self) -> Iterator[tuple[str, os.stat_result]]:
        """Yield a path to each of the kernel's descriptors, and the file's status."""
        for number in map(int, os.listdir(f"/proc/{self._pid}/fd")):
            with contextlib.suppress(OSError):
                yield self.path(number), self.stat(number)

    def duplicate(self, descriptor: int) -> int:
        """Return a duplicate of one of the kernel's descriptors, which the caller closes."""
        return duplicate_descriptor(self._process, descriptor)

    def is_stopped(self) -> bool:
        return _status(self._watcher)["State"].startswith("T")

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Stop the kernel and the guest's processes, each of which is a process of the host, for a while."""
        pids = [] if self.is_stopped() else [self._pid]
        self._signal(pids, signal.SIGSTOP)
        pids += _guest_processes(self._pid)
        self._signal(pids, signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(pids[::-1], signal.SIGCONT)

    def _signal(self, pids: list[int], number: int) -> None:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill(self) -> None:
        self._signal([self._jail_pid], signal.SIGKILL)

    def call(self, method: str, argument: object = None) -> Any:
        """Make a control call, or raise OSError. Use another thread, since the kernel may need the guard."""
        with socket.socket(socket.AF_UNIX) as control:
            control.settimeout(_ANSWER_SECONDS)
            control.connect(self.jail + CONTROL_IN_JAIL)
            control.sendall(json.dumps({"method": f"containerManager.{method}", "arg": argument}).encode())
            received = b""
            while more := control.recv(1 << 20):
                received += more
                if received.rstrip().endswith(b"}"):
                    with contextlib.suppress(ValueError):
                        return json.loads(received)["result"]
        raise ConnectionError("no answer")
