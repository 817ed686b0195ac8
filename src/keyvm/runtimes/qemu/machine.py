"""One running QEMU, driven over QMP."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from qemu.qmp import EventListener, Message, QMPClient, QMPError

from keyvm.common import faults
from keyvm.runtimes.contract import GrowthLimit, GrowthListener, MachineError, Shares
from keyvm.runtimes.growth.limits import GrowthGuard
from keyvm.runtimes.host import cgroups, processes
from keyvm.runtimes.pages import Run
from keyvm.runtimes.process import JailedProcess, attach, connect
from keyvm.runtimes.qemu.command import STATE_IN_JAIL
from keyvm.runtimes.qemu.dirty_pages import DirtyPages
from keyvm.runtimes.qemu.folder import QemuFolder
from keyvm.runtimes.qemu.mirror import DESCRIPTOR_SET, Mirror
from keyvm.runtimes.sharing.binds import serves

T = TypeVar("T")
_MONITOR_SECONDS = 120
_PLUGGED = "/machine/peripheral/plugged"
_BLOCK_MIB = 2
_STALL_SECONDS = 5
_FINAL_STATUSES = ("completed", "failed", "cancelled")
# Guest RAM is already in its file, so a migration carries device state alone.
_CAPABILITIES = [{"capability": name, "state": True} for name in ("x-ignore-shared", "events")]
_log = logging.getLogger(__name__)

# The library logs the end of every connection as an error, and ours end with a kill.
logging.getLogger("qemu.qmp").setLevel(logging.CRITICAL)


def monitor_socket(stem: Path) -> Path:
    return stem.with_suffix(".monitor")


def agent_socket(stem: Path) -> Path:
    return stem.with_suffix(".agent")


@contextlib.contextmanager
def _logged() -> Iterator[None]:
    """Leave an early copy that fails to the plain one, which reports a fault that lasts."""
    try:
        yield
    except MachineError as error:
        _log.warning("a disk could not be copied early: %s", error)


class _OnDiskError(EventListener):
    """On a full disk QEMU stops the guest, and tries the write again at the next thaw."""

    def __init__(self, act: Callable[[], object]) -> None:
        super().__init__("BLOCK_IO_ERROR")
        self._act = act

    async def put(self, event: Message) -> None:
        if self.accept(event):
            self._act()


class QemuMachine:
    def __init__(
        self,
        folder: QemuFolder,
        stem: Path,
        process: JailedProcess,
        server: JailedProcess | None,
        guard: GrowthGuard,
        end_in_background: Callable[[Path, Coroutine[None, None, None]], None],
        *,
        is_copy_on_write: bool,
    ) -> None:
        self.folder = folder
        self.is_copy_on_write = is_copy_on_write
        self._stem = stem
        self._process = process
        self._server = server
        self._guard = guard
        if server:
            # QEMU cannot take a new virtiofsd, nor be saved without one, and the guest would hang.
            server.on_exit = process.send_kill
        self._end_in_background = end_in_background
        self._monitor = QMPClient()
        self.mirror = Mirror(self._execute)
        self._disconnecting = asyncio.Lock()
        self._link: asyncio.BaseTransport | None = None
        # Calls would otherwise wait for a guest that stands still.
        self._monitor.register_listener(_OnDiskError(lambda: self._link.close() if self._link else None))

    @contextlib.asynccontextmanager
    async def _using_monitor(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_MONITOR_SECONDS):
                yield
        # The library fails an assertion if QEMU ends while it connects.
        except (QMPError, OSError, EOFError, AssertionError) as error:
            raise MachineError(f"QEMU: {self._read_logs() or repr(error)}") from error

    def _read_logs(self) -> str:
        return " ".join(process.read_log() for process in (self._process, self._server) if process).strip()

    async def _execute(self, command: str, **arguments: object) -> Any:
        async with self._using_monitor():
            return await self._monitor.execute(command, arguments)

    async def attach(self) -> None:
        async with self._using_monitor():
            self._monitor_socket = connect(monitor_socket(self._stem))
            await self._monitor.connect(self._monitor_socket)

    async def _migrate(self, command: str) -> None:
        await self._execute("migrate-set-capabilities", capabilities=_CAPABILITIES)
        self._monitor.events.clear()
        await self._execute(command, uri=f"file:{STATE_IN_JAIL}")
        ended = asyncio.create_task(self._wait_for_migration())
        exited = asyncio.create_task(self.wait_for_exit())
        try:
            await asyncio.wait((ended, exited), timeout=_MONITOR_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if not ended.done() or ended.result() != "completed":
                raise MachineError(f"QEMU could not move the machine's state: {self._read_logs()}")
        finally:
            ended.cancel()
            exited.cancel()

    async def _wait_for_migration(self) -> str:
        while True:
            event: Any = await self._monitor.events.get()
            if event["event"] == "MIGRATION" and event["data"]["status"] in _FINAL_STATUSES:
                return str(event["data"]["status"])

    async def load_state(self) -> None:
        await self._migrate("migrate-incoming")

    @property
    def pid(self) -> int | None:
        return self._process.pid

    async def connect(self, protocol: asyncio.BaseProtocol) -> None:
        try:
            self._link = await attach(protocol, connect(agent_socket(self._stem)))
        except OSError as error:
            raise MachineError(f"QEMU does not take connections: {error}") from error

    def serves(self, shares: Shares) -> bool:
        # If either process has ended, the next step notices that.
        with contextlib.suppress(OSError):
            return not self._server or serves(self._server, shares)
        return True

    async def freeze(self) -> None:
        await self._execute("stop")

    async def thaw(self) -> None:
        await self._execute("cont")
        self._monitor.events.clear()

    def _dirty_pages(self) -> DirtyPages:
        return DirtyPages(self._process.pid or 0, self.folder.ram_bytes)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.to_thread(work)
        except (FileNotFoundError, ProcessLookupError) as error:
            raise MachineError("QEMU has ended.") from error

    async def take_changes(self, runs: Iterable[Run]) -> None:
        """Write saved pages into copy-on-write memory. Raises PermissionError if the host forbids that."""
        await self._in_thread(lambda: self._dirty_pages().write(runs))

    def _are_few(self, changes: list[range]) -> bool:
        return sum(map(len, changes)) <= self.folder.few_changes_bytes

    async def is_quicker_saved(self) -> bool:
        if not self.is_copy_on_write:
            return not self._server
        return not self._are_few(await self._in_thread(lambda: self._dirty_pages().find_changes()))

    async def _write_image(self, target: QemuFolder) -> None:
        """Write the machine's image into its own folder, or a whole copy of the machine into another."""
        own = self.folder
        await self.freeze()
        if self.is_copy_on_write:
            # Despite its name, this needs no Xen. A migration would write all of copy-on-write memory.
            await self._execute("xen-save-devices-state", filename=STATE_IN_JAIL, live=False)
        else:
            # A QEMU that loaded such a state runs without `send-configuration`. It would then abort while
            # it writes the description of its devices, which no restore needs.
            await self._execute("qom-set", path="/machine", property="suppress-vmdesc", value=True)
            await self._migrate("migrate")
        faults.reach("devices.saved")

        def write() -> None:
            image = own.devices if self.is_copy_on_write else [own.memory, *own.devices]
            if target is not own:
                target.take_disk_of(own)
                image = target.take_image_of(own, image)
            if self.is_copy_on_write:
                changes = (memory := self._dirty_pages()).find_changes()
                image += target.keep_changes(memory.read(changes), self._are_few(changes))
            target.stamp_memory(image)
            target.seal(image)
            if self.is_copy_on_write and target.memory in image:
                target.base.unlink()

        await self._in_thread(write)

    async def _allow_another_migration(self) -> None:
        """Run the machine for a moment, since QEMU migrates it again only once it has run."""
        await self.thaw()
        await self.freeze()

    async def save(self, *, or_disk_alone: bool = False) -> str | None:
        try:
            await self._write_image(self.folder)
        except (OSError, MachineError):
            await asyncio.to_thread(self.folder.drop_used_files, is_copy_on_write=self.is_copy_on_write)
            with contextlib.suppress(MachineError):
                await self._allow_another_migration()
            raise
        self.end()
        return None

    def end(self) -> None:
        """Kill the process without waiting for its exit, which takes time for every page in use."""
        self._process.send_kill()
        self._end_in_background(self.folder.path, self.kill())

    @property
    def is_alive(self) -> bool:
        return not self._process.exited.is_set()

    @contextlib.asynccontextmanager
    async def copying_early(self, folder: Path) -> AsyncIterator[None]:
        if not self.folder.disk.is_large:
            yield
            return
        draft = folder / "disk.draft"
        is_current = False
        try:
            with _logged(), draft.open("w+b") as file:
                async with self._using_monitor():
                    # The library's own way to pass a descriptor does not work on uvloop.
                    socket.send_fds(self._monitor_socket, [b" "], [file.fileno()])
                await self._execute("add-fd", **{"fdset-id": DESCRIPTOR_SET})
                await self.mirror.start(len(self.folder.disk.layers))
                is_current = True
            yield
            if is_current:
                with _logged():
                    await self.freeze()
                    await self.mirror.finish()
                    draft.rename(QemuFolder(folder).disk.top)
        finally:
            await self.mirror.close()
            await asyncio.to_thread(draft.unlink, missing_ok=True)

    async def copy_to(self, folder: Path) -> tuple[()]:
        try:
            await self._write_image(QemuFolder(folder))
        finally:
            await self._allow_another_migration()
        return ()

    def held_mib(self) -> int:
        return processes.held_mib(self._process.pid or 0)

    def limit_growth(self, mib: int, listener: GrowthListener) -> GrowthLimit:
        return self._guard.limit(self._process.pid or 0, (), mib, listener)

    async def set_memory(self, mib: int) -> int:
        blueprint, _ = self.folder.read_description()
        wanted = (mib - blueprint.memory_mib) // _BLOCK_MIB * _BLOCK_MIB << 20
        await self._limit(max(mib, blueprint.memory_mib + (await self._plugged() >> 20)))
        await self._execute("qom-set", path=_PLUGGED, property="requested-size", value=wanted)
        size = await self._plugged()
        moved_at = time.monotonic()
        while size != wanted and time.monotonic() < moved_at + _STALL_SECONDS:
            await asyncio.sleep(0.01)
            before = size
            size = await self._plugged()
            moved_at = time.monotonic() if abs(size - wanted) < abs(before - wanted) else moved_at
        self._monitor.events.clear()
        if size != wanted:
            # The guest could otherwise take the rest later, uncounted.
            await self._execute("qom-set", path=_PLUGGED, property="requested-size", value=size)
            mib = blueprint.memory_mib + (size >> 20)
        await self._limit(mib)
        return mib

    async def _plugged(self) -> int:
        return int(await self._execute("qom-get", path=_PLUGGED, property="size"))

    async def _limit(self, mib: int) -> None:
        await asyncio.to_thread(self.folder.note_memory, mib)
        cgroups.limit_memory(self._process.group, mib)

    async def grow_disk(self, gib: int) -> None:
        await self._execute("block_resize", device="root", size=gib << 30)

    async def kill(self) -> None:
        await self._process.kill()
        if self._server:
            await self._server.kill()
        await self.detach()

    async def wait_for_exit(self) -> None:
        await self._process.exited.wait()

    async def detach(self) -> None:
        self._process.detach()
        if self._server:
            self._server.detach()
        # The library cannot disconnect twice at once.
        async with self._disconnecting:
            with contextlib.suppress(QMPError, OSError, EOFError):
                await self._monitor.disconnect()

    async def diagnose(self) -> str:
        try:
            return str(await self._execute("ringbuf-read", device="console", size=16384))[-2000:]
        except MachineError as error:
            return str(error)
