"""The process of gVisor's kernel, as the warden reaches it."""

import contextlib
import ctypes
import json
import os
import signal
import socket
from collections.abc import Iterator
from typing import Any

from keyvm.runtimes.gvisor.paths import CONTROL_IN_JAIL, ROOT_IN_JAIL
from keyvm.runtimes.sharing.seccomp import Held

_PIDFD_GETFD = 438
_NAME_BYTES = 4096
_ANSWER_SECONDS = 5
_libc = ctypes.CDLL(None, use_errno=True)


def _status(pid: int) -> dict[str, str]:
    with open(f"/proc/{pid}/status") as lines:
        return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def _descendants(pid: int) -> Iterator[int]:
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children") as children:
                for child in map(int, children.read().split()):
                    yield child
                    yield from _descendants(child)


class Kernel:
    def __init__(self, thread: int) -> None:
        status = _status(thread)
        self._pid = int(status["Tgid"])
        self._jail_pid = int(status["PPid"])
        # The root of the jail, whose first process is the kernel's parent.
        self.jail = f"/proc/{self._jail_pid}/root"
        self.disk_device = os.stat(self.jail + ROOT_IN_JAIL).st_dev
        self._process = os.pidfd_open(self._pid)
        self._memory = os.open(f"/proc/{self._pid}/mem", os.O_RDWR)
        self._descriptors = os.open(f"/proc/{self._pid}/fd", os.O_RDONLY)
        self._threads: set[int] = set()

    def has_thread(self, thread: int) -> bool:
        if thread not in self._threads and os.path.exists(f"/proc/{self._pid}/task/{thread}"):
            self._threads.add(thread)
        return thread in self._threads

    def may_be_inside(self, call: Held) -> bool:
        """Returns False once the call has certainly returned. Linux says nothing of a thread that runs."""
        with contextlib.suppress(OSError), open(f"/proc/{call.thread}/syscall") as file:
            words = file.read().split()
            return words == ["running"] or words[:5] == [str(call.number), *map(hex, call.arguments[:4])]
        return False

    def read(self, address: int, size: int) -> bytes:
        return os.pread(self._memory, size, address)

    def read_name(self, address: int) -> str:
        return os.fsdecode(self.read(address, _NAME_BYTES).partition(b"\0")[0])

    def write(self, address: int, data: bytes) -> None:
        os.pwrite(self._memory, data, address)

    def path(self, descriptor: int) -> str:
        return f"/proc/{self._pid}/fd/{descriptor}"

    def stat(self, descriptor: int) -> os.stat_result:
        return os.stat(str(descriptor), dir_fd=self._descriptors)

    def open_files(self) -> Iterator[tuple[str, os.stat_result]]:
        """Yields a path to each of its descriptors, and the file's status."""
        for number in map(int, os.listdir(f"/proc/{self._pid}/fd")):
            with contextlib.suppress(OSError):
                yield self.path(number), self.stat(number)

    def duplicate(self, descriptor: int) -> int:
        """Returns a duplicate of one of its descriptors, which the caller closes."""
        copy: int = _libc.syscall(_PIDFD_GETFD, self._process, descriptor, 0)
        if copy < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return copy

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Stops the guest's processes too, each of which is a process of the host."""
        pids = [] if _status(self._pid)["State"].startswith("T") else [self._pid]
        self._signal(pids, signal.SIGSTOP)
        pids += _descendants(self._pid)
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
        """Raises OSError. The kernel may need the warden to answer, so call it from another thread."""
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
