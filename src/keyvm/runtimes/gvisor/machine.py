"""One running gVisor sandbox."""

import asyncio
import contextlib
import errno
import os
import shutil
import signal
import socket
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from keyvm.runtimes.contract import (
    CannotSaveError,
    GrowthLimit,
    GrowthListener,
    HeldFile,
    MachineError,
    Shares,
)
from keyvm.runtimes.growth.limits import GrowthGuard
from keyvm.runtimes.gvisor import control
from keyvm.runtimes.gvisor.folder import GvisorFolder
from keyvm.runtimes.gvisor.held.holders import holders_of_deleted_files, note_holders_of_uncopied_files
from keyvm.runtimes.gvisor.held.steps import HeldFiles
from keyvm.runtimes.gvisor.paths import CONTROL_IN_JAIL
from keyvm.runtimes.gvisor.trees import Trees
from keyvm.runtimes.gvisor.write_guard.kernel import duplicate_descriptor
from keyvm.runtimes.host import cgroups, processes
from keyvm.runtimes.process import JailedProcess, attach
from keyvm.runtimes.sharing.binds import serves

_CHECKPOINT = {"metadata": {"compression": "none"}, "have_pages_file": True, "Resume": True}
_TO_INIT = 0
_TO_ALL = 1
_EARLY_DESCRIPTORS = 512
_LOSS = "deleted_files_open"
# These are the files of an image, why there are none, and the held files that were the cause.
_Saved = tuple[list[Path], str | None, tuple[HeldFile, ...]]


def link_record(stem: Path) -> Path:
    """Return the file that holds the number of the link's descriptor in the jail's first process."""
    return stem.with_suffix(".link")


def take_link(stem: Path, pid: int) -> socket.socket:
    """Duplicate a running machine's link. It has one for life, as gVisor saves no host socket but stdio."""
    process = os.pidfd_open(pid)
    try:
        return socket.socket(fileno=duplicate_descriptor(process, int(link_record(stem).read_text())))
    finally:
        os.close(process)


@contextlib.contextmanager
def _guest_memory(pid: int, numbers: Iterable[int]) -> Iterator[dict[int, int]]:
    """Yield duplicates of gVisor's memfds by their numbers. They can have pages that nothing has mapped."""
    files = {}
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, process := os.pidfd_open(pid))
        # The kernel runs as another user, whose descriptors can be duplicated but not listed.
        for number in numbers:
            with contextlib.suppress(OSError), contextlib.ExitStack() as unless_found:
                unless_found.callback(os.close, descriptor := duplicate_descriptor(process, number))
                if os.readlink(f"/proc/self/fd/{descriptor}").startswith("/memfd:runsc-memory"):
                    files[os.fstat(descriptor).st_ino] = number, descriptor
                    stack.enter_context(unless_found.pop_all())
        if not files:
            raise FileNotFoundError("runsc-memory")
        yield dict(files.values())


class GvisorMachine:
    def __init__(
        self,
        files: GvisorFolder,
        process: JailedProcess,
        link: socket.socket,
        trees: Trees,
        held: HeldFiles,
        guard: GrowthGuard,
        end_in_background: Callable[[Path, Coroutine[None, None, None]], None],
    ) -> None:
        self._files = files
        self._process = process
        self._link = link
        self._trees = trees
        self._held = held
        self._guard = guard
        self._end_in_background = end_in_background
        self._kernel: psutil.Process | None = None
        self._memory_numbers: Iterable[int] = range(_EARLY_DESCRIPTORS)
        # gVisor counts pauses and dies of one resume too many, so the next daemon must know.
        self._frozen_mark = process.stem.with_suffix(".frozen")

    @property
    def _control(self) -> str:
        return f"/proc/{self._process.pid}/root{CONTROL_IN_JAIL}"

    @property
    def pid(self) -> int | None:
        return self._process.pid

    async def connect(self, protocol: asyncio.BaseProtocol) -> None:
        try:
            await attach(protocol, self._link.dup())
        except OSError as error:
            raise MachineError("gVisor has ended") from error

    def serves(self, shares: Shares) -> bool:
        # If the process has ended, the next step notices that.
        with contextlib.suppress(OSError):
            return serves(self._process, shares)
        return True

    def _find_kernel(self) -> psutil.Process:
        """Return gVisor's kernel. Raises ProcessLookupError."""
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
            if not self._kernel:
                threads = Path(f"/proc/{self._process.pid}/task").iterdir()
                pids = [int(pid) for thread in threads for pid in (thread / "children").read_text().split()]
                kernels = (one for one in map(psutil.Process, pids) if one.cmdline()[:1] == ["runsc-sandbox"])
                self._kernel = next(kernels, None)
        if not self._kernel:
            raise ProcessLookupError
        return self._kernel

    def _signal_kernel(self, number: int) -> None:
        """Stop or continue gVisor's kernel, whose timers use some CPU even while every task is paused."""
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            self._find_kernel().send_signal(number)

    async def _pause(self) -> None:
        self._signal_kernel(signal.SIGCONT)
        if not self._frozen_mark.exists():
            await control.call(self._control, "Pause", on_sent=self._frozen_mark.touch)

    async def freeze(self) -> None:
        await self._pause()
        self._signal_kernel(signal.SIGSTOP)

    async def thaw(self) -> None:
        self._signal_kernel(signal.SIGCONT)
        if self._frozen_mark.exists():
            self._frozen_mark.unlink()
            await control.call(self._control, "Resume")

    async def _checkpoint(self, target: GvisorFolder) -> None:
        await self._pause()
        descriptors = target.new_image()
        try:
            await control.call(self._control, "Checkpoint", _CHECKPOINT, descriptors)
            target.stamp_image()
            if not self._kernel or not (pid := self.pid):
                raise MachineError("gVisor has ended")
            await self._held.save(self._files, target, pid, self._kernel.pid)
            await note_holders_of_uncopied_files(self._control, target.held_records)
        except (MachineError, OSError) as error:
            if target.has_stand_ins:
                await self.release_stand_ins()
            await asyncio.to_thread(target.drop_image)
            if "no space left" in str(error):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            # A machine that an earlier keyvm started runs an unchanged runsc until its next restore.
            if isinstance(error, CannotSaveError) or "deleted and invalidated" in str(error):
                held = await holders_of_deleted_files(self._control, str(error))
                raise CannotSaveError(str(error), held) from error
            raise
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
            self._signal_kernel(signal.SIGSTOP)

    async def release_stand_ins(self) -> None:
        """Unlink the stand-ins. If this fails, they only take space until the next save or boot."""
        with contextlib.suppress(MachineError, OSError):
            if pid := self.pid:
                await self._held.release(self._files, pid)

    async def _checkpoint_if_savable(self, target: GvisorFolder, *, or_disk_alone: bool) -> _Saved:
        try:
            await self._checkpoint(target)
        except CannotSaveError as error:
            if not or_disk_alone:
                raise
            return [], _LOSS, error.held
        return target.image, None, ()

    async def save(self, *, or_disk_alone: bool = False) -> str | None:
        image, loss, held = await self._checkpoint_if_savable(self._files, or_disk_alone=or_disk_alone)
        await asyncio.to_thread(self._files.seal, image, loss, held)
        self._process.send_kill()
        self._end_in_background(self._files.path, self.kill())
        return loss

    @contextlib.asynccontextmanager
    async def copying_early(self, folder: Path) -> AsyncIterator[None]:
        await self._trees.begin_copy(self._files, GvisorFolder(folder))
        yield

    async def copy_to(self, folder: Path) -> tuple[HeldFile, ...]:
        copy = GvisorFolder(folder)
        image, loss, held = await self._checkpoint_if_savable(copy, or_disk_alone=True)
        shutil.copy(self._files.description, copy.description)
        try:
            await self._trees.copy(copy.read_description()[0], self._files, copy)
        finally:
            if copy.has_stand_ins:
                await self.release_stand_ins()
        await asyncio.to_thread(copy.seal, image, loss, held)
        return held

    async def is_quicker_saved(self) -> bool:
        return False

    @contextlib.contextmanager
    def _memory_files(self) -> Iterator[list[int]]:
        with _guest_memory(self._find_kernel().pid, self._memory_numbers) as files:
            self._memory_numbers = list(files)
            yield list(files.values())

    def held_mib(self) -> int:
        with self._memory_files() as files:
            return processes.held_mib(self.pid or 0, sum(os.fstat(file).st_blocks * 512 for file in files))

    def limit_growth(self, mib: int, listener: GrowthListener) -> GrowthLimit:
        """Limit the kernel, without which the guest's processes get no more memory mapped."""
        with self._memory_files() as files:
            return self._guard.limit(self._find_kernel().pid, files, mib, listener)

    async def set_memory(self, mib: int) -> int:
        """Change only the limits, since gVisor takes whatever memory the guest asks for."""
        await asyncio.to_thread(self._files.note_memory, mib)
        cgroups.limit_memory(self._process.group, mib)
        return mib

    async def grow_disk(self, gib: int) -> None:
        """Change the description, from which the write guard reads the disk's size."""
        blueprint, hardware = self._files.read_description()
        await asyncio.to_thread(
            self._files.describe, replace(blueprint, disk_gib=gib), hardware, durable=True
        )

    async def signal_guest(self, number: int, *, only_agent: bool = False) -> None:
        delivery = {"CID": "machine", "Signo": number, "PID": 0, "Mode": _TO_INIT if only_agent else _TO_ALL}
        await control.call(self._control, "Signal", delivery)

    async def kill(self) -> None:
        await self._process.kill()
        await self.detach()

    async def wait_for_exit(self) -> None:
        await self._process.exited.wait()

    async def detach(self) -> None:
        self._process.detach()
        self._link.close()

    async def diagnose(self) -> str:
        return self._process.read_log()
