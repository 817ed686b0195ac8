"""Answering the system calls that the filter holds."""

import errno
import json
import os
import re
import select
import stat
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from keyvm.runtimes.gvisor.write_guard.appends import Appends
from keyvm.runtimes.gvisor.write_guard.base_files import BaseFiles
from keyvm.runtimes.gvisor.write_guard.kernel import Kernel
from keyvm.runtimes.gvisor.write_guard.large_calls import LargeCalls
from keyvm.runtimes.gvisor.write_guard.quota import Quota
from keyvm.runtimes.gvisor.write_guard.sparse import SparseFiles
from keyvm.runtimes.gvisor.write_guard.usage import BLOCK
from keyvm.runtimes.sharing import seccomp

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# A name takes up to 264 bytes of its folder, whose blocks may be half empty.
_NAME_BYTES = 528
_STATFS = struct.Struct("7q2i3q32x")
# A restore reads a deleted folder of a share by such a name, which the rules of shares would refuse.
_STAND_IN = re.compile(r"(\.\./)+(dev/held/)?\d+/[^/]+")

Arguments = tuple[int, ...]


class DiskCalls:
    """Each method that is named after a system call takes that call's arguments, and returns a verdict."""

    def __init__(self, kernel: Kernel, settings: dict[str, Any]) -> None:
        self._kernel = kernel
        self._device = kernel.disk_device
        self._quota = Quota(
            kernel, settings["description"], settings["usage"], lambda: self.sparse.forget_closed()
        )
        self.sparse: SparseFiles = SparseFiles(kernel, self._quota)
        self._appends = Appends(kernel)
        # The daemon deletes this after a restore, before the guest runs.
        self._state: str = settings["state"]
        self._base = BaseFiles(kernel, self._quota)

    def verdict(self, name: str, call: seccomp.Held) -> int:
        self._quota.begin(call)
        try:
            return int(check(call.arguments)) if (check := getattr(self, name, None)) else 0
        except FileNotFoundError:
            # The call itself will fail.
            return 0

    def is_on_disk(self, descriptor: int) -> bool:
        """Tell whether a descriptor's file is on the machine's disk. AT_FDCWD arrives as a huge number."""
        return descriptor < 1 << 31 and self._kernel.stat(descriptor).st_dev == self._device

    def _write(self, descriptor: int, offset: int, size: int) -> int:
        status = self._kernel.stat(descriptor)
        if self._appends.before_write(descriptor, offset, status):
            # Another name's append may come first, so it counts even if it seems to fit into the last block.
            return self._fill(descriptor, status, status.st_size, size, least=size)
        return self._fill(descriptor, status, offset, size)

    def _fill(self, descriptor: int, status: os.stat_result, offset: int, size: int, least: int = 0) -> int:
        if status.st_dev != self._device or not size:
            return 0
        first = offset // BLOCK
        end = -(-(offset + size) // BLOCK)
        # Every file is counted as one block at least.
        filled = max(-(-status.st_size // BLOCK), 1)
        if status.st_blocks * 512 < status.st_size or first > filled:
            self.sparse.watch(self._kernel.path(descriptor), status)
            filled = first
        growth = max((end - filled) * BLOCK, least)
        return growth and self._quota.take(growth)

    def pwrite64(self, arguments: Arguments) -> int:
        return self._write(arguments[0], arguments[3], arguments[2])

    def pwritev2(self, arguments: Arguments) -> int:
        buffers = self._kernel.read_buffers(arguments[1], arguments[2])
        return self._write(arguments[0], arguments[3], sum(length for _, length in buffers))

    pwritev = pwritev2

    def statx(self, arguments: Arguments) -> int:
        self._appends.announce(arguments[0])
        return 0

    def fallocate(self, arguments: Arguments) -> int:
        return self._fill(arguments[0], self._kernel.stat(arguments[0]), arguments[2], arguments[3])

    def ftruncate(self, arguments: Arguments) -> int:
        status = self._kernel.stat(arguments[0])
        if status.st_dev != self._device or arguments[1] <= status.st_size:
            return 0
        self.sparse.watch(self._kernel.path(arguments[0]), status)
        return errno.ENOSPC if self.sparse.has_overrun() else 0

    def fstatfs(self, arguments: Arguments) -> int:
        if not self.is_on_disk(arguments[0]):
            return 0
        host = os.statvfs(self._kernel.path(arguments[0]))
        total, free = self._quota.space()
        free = min(free, host.f_bavail * host.f_frsize) // BLOCK
        total //= BLOCK
        answer = _STATFS.pack(0, BLOCK, total, free, free, total, free, 0, 0, host.f_namemax, BLOCK, 0)
        self._kernel.write(arguments[1], answer)
        return seccomp.PRETEND

    def _create(self, folder: int) -> int:
        return self._quota.take(BLOCK + _NAME_BYTES) if self.is_on_disk(folder) else 0

    def mkdirat(self, arguments: Arguments) -> int:
        return self._create(arguments[0])

    mknodat = mkdirat

    def symlinkat(self, arguments: Arguments) -> int:
        return self._create(arguments[1])

    def _named(self, arguments: Arguments) -> str:
        return f"{self._kernel.path(arguments[0])}/{self._kernel.read_name(arguments[1])}"

    def openat(self, arguments: Arguments) -> int:
        flags = arguments[2]
        if flags & os.O_CREAT:
            return self._create(arguments[0])
        if not flags & _WRITING or not self.is_on_disk(arguments[0]):
            return 0
        path = self._named(arguments)
        if refusal := self._base.before_change(path, os.lstat(path), keeps_content=not flags & os.O_TRUNC):
            return refusal
        status = os.lstat(path)
        has_holes = stat.S_ISREG(status.st_mode) and status.st_blocks * 512 < status.st_size
        if has_holes and not flags & os.O_TRUNC:
            self.sparse.watch(path, status, follows=False)
            # Each boot would otherwise let the guest fill a little more. A restore must get its files.
            if self.sparse.has_overrun() and not os.path.exists(self._state):
                return errno.ENOSPC
        return 0

    def fchmod(self, arguments: Arguments) -> int:
        status = self._kernel.stat(arguments[0])
        if status.st_dev != self._device:
            return 0
        return self._base.before_change(self._kernel.path(arguments[0]), status)

    fchownat = fchmod

    def linkat(self, arguments: Arguments) -> int:
        if not self.is_on_disk(arguments[0]):
            return 0
        path = self._named(arguments)
        return self._base.before_change(path, os.lstat(path)) or self._quota.take(_NAME_BYTES)

    def renameat(self, arguments: Arguments) -> int:
        if not self.is_on_disk(arguments[0]):
            return 0
        path = self._named(arguments)
        return self._base.before_change(path, os.lstat(path)) or self._quota.take(
            _NAME_BYTES, from_reserve=True
        )

    renameat2 = renameat


class _Server:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._names = {number: name for name, number in settings["numbers"].items()}
        self._kernel: Kernel | None = None
        self.disk: DiskCalls | None = None
        self._large: LargeCalls | None = None
        self._judge_share: Callable[[str, seccomp.Held, int | None], seccomp.Verdict] | None = None
        if settings["shares"]:
            from keyvm.runtimes.sharing.caller import Caller
            from keyvm.runtimes.sharing.mount_guard import MountGuard

            guard = MountGuard(settings["shares"])
            self._judge_share = lambda name, call, memory: guard.verdict(
                name, Caller(call, guard.root, memory)
            )

    def _meet_kernel(self, thread: int) -> None:
        """Attach to gVisor's kernel when it asks for a seccomp listener, before it uses any file."""
        self._kernel = Kernel(thread)
        address, epoch = self._settings["epoch"]
        if address:
            self._kernel.write(address, struct.pack("I", epoch))
        self.disk = DiskCalls(self._kernel, self._settings)
        self._large = LargeCalls(self._kernel, self._settings["large_bytes"], self._settings["state"])

    def _share_verdict(self, name: str, call: seccomp.Held, is_kernel: bool) -> seccomp.Verdict:
        if not self._judge_share or name not in self._settings["held_for_shares"]:
            return 0
        try:
            if not is_kernel and "runsc" not in os.readlink(f"/proc/{call.thread}/exe"):
                return 0
            if is_kernel and name == "openat" and self.disk and self.disk.is_on_disk(call.arguments[0]):
                return 0
            return self._judge_share(name, call, self._kernel.memory if self._kernel and is_kernel else None)
        except OSError as error:
            is_read = self._kernel and is_kernel and name == "openat" and not call.arguments[2] & _WRITING
            if is_read and self._kernel and _STAND_IN.fullmatch(self._kernel.read_name(call.arguments[1])):
                return 0
            return error.errno or errno.EPERM

    def verdict(self, call: seccomp.Held) -> seccomp.Verdict:
        name = self._names[call.number]
        if name == "seccomp":
            if not self._kernel:
                try:
                    self._meet_kernel(call.thread)
                except OSError as error:
                    # The machine ends with this process, and must not run with no guard on its disk.
                    raise SystemExit(f"The write guard cannot reach gVisor's kernel: {error}") from error
            # A process can have one listener. Told that there is no such thing, gVisor does without.
            return errno.EINVAL
        is_kernel = bool(self._kernel and self._kernel.has_thread(call.thread))
        if answer := self._share_verdict(name, call, is_kernel):
            return answer
        return self.disk.verdict(name, call) if is_kernel and self.disk else 0

    def answer(self, listener: int, call: seccomp.Held) -> None:
        try:
            verdict = self.verdict(call)
        except OSError as error:
            verdict = error.errno or errno.EIO
        release = partial(seccomp.release, listener, call, verdict)
        if verdict or not self._large or not self._large.take(self._names[call.number], call, release):
            release()


def serve(listener: int, settings: str) -> None:
    seccomp.answer_on_the_same_processor(listener)
    server = _Server(json.loads(settings))
    while True:
        while server.disk and (seconds := server.disk.sparse.check()) is not None:
            if select.select([listener], [], [], seconds)[0]:
                break
        server.answer(listener, seccomp.next_held(listener))
