"""The qemu runtime."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

import psutil

from keyvm.common import faults
from keyvm.common.errors import KeyvmError
from keyvm.protocol.concurrency import until_first_ends
from keyvm.runtimes import pages
from keyvm.runtimes.base import BaseRuntime
from keyvm.runtimes.contract import (
    NO_SHARES,
    Accelerator,
    Blueprint,
    CannotRestoreError,
    Machine,
    MachineError,
    Shape,
    Shares,
    plan,
)
from keyvm.runtimes.folder import Hardware, Seal
from keyvm.runtimes.growth.limits import GrowthGuard
from keyvm.runtimes.host.architecture import cpu_features, this_architecture
from keyvm.runtimes.host.files import copy_sparse, fsync, remove_tree
from keyvm.runtimes.host.requirements import check_kvm
from keyvm.runtimes.images.bases import Base
from keyvm.runtimes.images.boot import boot_recipe, kernel_recipe
from keyvm.runtimes.images.disks import ROOT_DISK, root_disk_recipe
from keyvm.runtimes.images.linux import LinuxImages
from keyvm.runtimes.images.store import ImageStore, Report
from keyvm.runtimes.process import JailedProcess, listen
from keyvm.runtimes.qemu.command import COPY_ON_WRITE_MAPPING, Launch, machine_command, machine_jail
from keyvm.runtimes.qemu.folder import QemuFolder
from keyvm.runtimes.qemu.machine import QemuMachine, agent_socket, monitor_socket
from keyvm.runtimes.qemu.probe import choose_accelerator
from keyvm.runtimes.qemu.spares import Spares
from keyvm.runtimes.qemu.standby import Standby
from keyvm.runtimes.qemu.virtiofsd import find_server, start_server

# A guest's addresses may have as few as 39 bits.
_MOST_GROWTH_GIB = 256
# These name the files of a machine's processes, by which a later daemon finds them.
_MAIN = "qemu"
_READER = "borrower"
# Fewer holes make a quicker copy.
_HOLE_BYTES = 64 << 10
_GIVE_WAY_SECONDS = 0.02


class QemuRuntime(BaseRuntime):
    name = "qemu"
    _files = QemuFolder

    def __init__(
        self, store: ImageStore, cache: Path, spares: Path, accelerator: str, most_on_standby: int
    ) -> None:
        super().__init__()
        self._spares = Spares(spares)
        self._standby = Standby(most_on_standby)
        self._guard = GrowthGuard()
        self._can_copy_on_write = True
        self.images = LinuxImages(store)
        self._store = store
        self._images = store.folder
        self._cache = cache
        self._accelerator = (
            None if accelerator == "auto" else Accelerator(accelerator, "Set by KEYVM_ACCELERATOR.")
        )
        self._probing = asyncio.Lock()

    async def _tools_and_boot(self, report: Report) -> tuple[Path, Path]:
        tools = await self.images.tools(report)
        kernel = await self._store.get(kernel_recipe(tools), report)
        agent = await self.images.agent(report)
        return tools, await self._store.get(boot_recipe(tools, kernel, agent), report)

    async def probe(self, report: Report) -> Accelerator:
        if not self._accelerator and (problem := check_kvm().problem):
            self._accelerator = Accelerator("tcg", problem)
        return self._accelerator or await self._probe_with(*await self._tools_and_boot(report))

    async def _probe_with(self, tools: Path, boot: Path) -> Accelerator:
        async with self._probing:
            self._accelerator = self._accelerator or await choose_accelerator(tools, boot, self._cache)
        return self._accelerator

    async def blueprint(self, base: Base, shape: Shape, report: Report) -> Blueprint:
        tools, boot = await self._tools_and_boot(report)
        disk = await self._store.get(root_disk_recipe(tools, base.folder), report)
        if shape.disk_gib < (needed_gib := (disk / ROOT_DISK).stat().st_size >> 30):
            raise KeyvmError(
                "validation_failed",
                f"This template or image needs a disk of {needed_gib} GiB.",
                reason="disk_too_small",
                hint="Open the key again with a larger disk_gib.",
            )
        return await self._renewed(plan(base, shape, tools.name, boot.name, disk.name), report)

    async def _renewed(self, blueprint: Blueprint, report: Report) -> Blueprint:
        tools, boot = await self._tools_and_boot(report)
        growth_gib = min((psutil.virtual_memory().total >> 30) + 1, _MOST_GROWTH_GIB)
        return replace(blueprint, tools=tools.name, boot=boot.name, growth_mib=growth_gib << 10)

    async def _hardware(self, blueprint: Blueprint) -> Hardware:
        accelerator = await self._probe_with(self._images / blueprint.tools, self._images / blueprint.boot)
        features = cpu_features() if accelerator.name == "kvm" else this_architecture().emulated_cpu
        return {"accelerator": accelerator.name, "cpu_features": features}

    async def create(self, folder: Path, blueprint: Blueprint) -> None:
        await super().create(folder, blueprint)
        disk = QemuFolder(folder).disk
        await disk.make_top(self._images / blueprint.tools, disk.top, 0, blueprint.disk_gib << 30)

    @contextlib.asynccontextmanager
    async def _exclusive(self, folder: Path) -> AsyncIterator[None]:
        async with super()._exclusive(folder):
            await self._standby.dismiss(folder)
            await self._wait_until_ended(folder)
            yield

    async def keep_as_template(self, folder: Path) -> None:
        """Turn the zeros in the memory file into holes. A kernel writes many as it boots."""
        files = QemuFolder(folder)
        draft = folder / "memory.draft"
        async with self._exclusive(folder):
            size = files.memory.stat().st_size
            runs = pages.differences(files.memory, None, size, _HOLE_BYTES)
            await asyncio.to_thread(pages.rebuild, draft, None, size, runs)
            await asyncio.to_thread(files.memory.unlink)
            draft.rename(files.memory)
        await self.make_durable(folder)

    async def instantiate(self, template: Path, folder: Path) -> None:
        original = QemuFolder(template)
        copy = QemuFolder(folder)
        await asyncio.to_thread(copy.take_disk_of, original)
        if seal := await self._intact_seal(template):
            await self._spares.give(original, seal.generation, copy)
            await asyncio.to_thread(
                lambda: copy.seal([copy.memory, *copy.take_image_of(original, original.devices)])
            )

    async def clone(self, source: Path, folder: Path) -> None:
        """Copy the machine without waiting for its process to end, since a saved one writes nothing more."""
        original = QemuFolder(source)
        copy = QemuFolder(folder)
        async with self._seal_lock(source):
            seal = await self._intact_seal(source)
            if seal and original.memory.name in seal.files and not self.blueprint_of(source).shares_folders:
                await self._standby.dismiss(source)
                await asyncio.to_thread(original.turn_memory_into_base, seal)
                seal = original.read_seal()
            await asyncio.to_thread(copy.take_disk_of, original)
            if seal and not seal.loss:
                image = original.image_of(seal)
                await asyncio.to_thread(lambda: copy.seal(copy.take_image_of(original, image)))

    def can_share_disk(self, folder: Path) -> bool:
        return QemuFolder(folder).disk.is_worth_splitting

    async def share_disk(self, folder: Path) -> None:
        async with self._exclusive(folder):
            if self.can_share_disk(folder):
                await QemuFolder(folder).disk.split(self._images / self.blueprint_of(folder).tools)

    async def _write_merged(self, folder: Path, depth: int) -> None:
        blueprint = self.blueprint_of(folder)
        images = self._images / blueprint.tools, self._images / blueprint.base
        await QemuFolder(folder).disk.write_merged(*images, depth)

    async def tidy(self, folder: Path) -> None:
        """Merge the layers that no other machine has any more, since they keep data that was overwritten."""
        files = QemuFolder(folder)
        disk = files.disk

        def identity() -> object:
            return (seal := files.read_seal()) and (seal.generation, disk.top.stat().st_ino)

        async def wait_until_needed() -> None:
            while not self._seal_lock(folder).locked() and not self._is_closing and identity() == before:
                await asyncio.sleep(_GIVE_WAY_SECONDS)

        # A full disk leaves the layers as they are, and so does a machine that is resumed or deleted.
        with contextlib.suppress(OSError, KeyvmError):
            async with self._maintenance_lock(folder):
                if not (before := identity()) or (depth := disk.shared_depth) == len(disk.layers):
                    return
                try:
                    async with self._draft_lock(folder):
                        merging = asyncio.create_task(self._write_merged(folder, depth))
                        await until_first_ends(merging, wait_until_needed())
                    if merging.done() and not merging.cancelled():
                        async with self._exclusive(folder):
                            if identity() == before:
                                await asyncio.to_thread(disk.replace_top, disk.merge_draft)
                finally:
                    await asyncio.to_thread(disk.merge_draft.unlink, missing_ok=True)

    async def compress(self, folder: Path) -> None:
        await self.tidy(folder)
        await super().compress(folder)

    async def make_portable(self, folder: Path) -> None:
        """Merge all layers, so that exports and backups have one file for a disk."""
        disk = QemuFolder(folder).disk
        async with self._exclusive(folder):
            if disk.layers:
                await self._write_merged(folder, 0)
                await asyncio.to_thread(disk.replace_top, disk.merge_draft)

    async def _store_as_delta(self, folder: Path, seal: Seal) -> None:
        files = QemuFolder(folder)
        if self._can_copy_on_write and files.read_seal() == seal and files.suits_delta(seal):
            await self._rewrite(folder, seal, files.write_delta, [files.delta])

    async def boot(self, folder: Path, shares: Shares = NO_SHARES) -> Machine:
        files = QemuFolder(folder)
        blueprint = await self._prepare_boot(folder)
        await asyncio.to_thread(files.drop_used_files, is_copy_on_write=True)
        await asyncio.to_thread(files.base.unlink, missing_ok=True)
        for path, mib in ((files.memory, blueprint.memory_mib), (files.growth, blueprint.growth_mib)):
            await asyncio.to_thread(path.unlink, missing_ok=True)
            with path.open("wb") as memory:
                memory.truncate(mib << 20)
        files.state.touch()
        return await self._start(files, shares, Launch())

    async def restore(self, folder: Path, shares: Shares = NO_SHARES) -> Machine:
        files = QemuFolder(folder)
        async with self._seal_lock(folder):
            await self._wait_until_ended(folder)
            machine = await self._standby.take(files) or await self._load(files, shares)
            try:
                faults.reach("image.loaded")
                await asyncio.to_thread(files.consume)
                await machine.thaw()
                await asyncio.to_thread(files.drop_used_files, is_copy_on_write=machine.is_copy_on_write)
            except BaseException:
                await machine.kill()
                raise
        return machine

    async def stand_by(self, folder: Path) -> None:
        files = QemuFolder(folder)
        if self._standby.most and not self.blueprint_of(folder).shares_folders:
            async with self._exclusive(folder):
                with contextlib.suppress(CannotRestoreError, MachineError):
                    self._standby.keep(await self._load(files, NO_SHARES))

    async def start_reader(self, folder: Path) -> Machine:
        # virtiofsd must see the guest's memory, which it cannot if that is copy-on-write, as a reader's is.
        if self.blueprint_of(folder).shares_folders:
            raise CannotRestoreError("shares_folders")
        async with self._exclusive(folder):
            machine = await self._load(QemuFolder(folder), NO_SHARES, reads_only=True)
        await machine.thaw()
        return machine

    async def _load(self, files: QemuFolder, shares: Shares, *, reads_only: bool = False) -> QemuMachine:
        """Start QEMU and load the image, without running the guest. The caller holds the folder."""
        seal = await self._expanded(files)
        blueprint, hardware = files.read_description()
        if hardware != await self._hardware(blueprint):
            raise CannotRestoreError("runtime_changed")
        is_private = seal.has(files.memory.name)
        if not is_private and (blueprint.shares_folders or not self._can_copy_on_write):
            await asyncio.to_thread(
                pages.rebuild, files.memory, files.base, files.ram_bytes, files.changes_of(seal)
            )
            is_private = True
        mapped_base = files.base if not is_private else files.memory if reads_only else None
        try:
            if reads_only and files.growth.exists():
                await asyncio.to_thread(copy_sparse, files.growth, files.reader_growth)
            # A failure to start is the host's, and may pass. Only a failure to load condemns the image.
            machine = await self._start(
                files, shares, Launch(mapped_base, restores=True, reads_only=reads_only)
            )
        finally:
            files.reader_growth.unlink(missing_ok=True)
        try:
            if not is_private:
                await machine.take_changes(files.changes_of(seal))
            await machine.load_state()
        except BaseException as error:
            await machine.kill()
            if isinstance(error, PermissionError) and self._can_copy_on_write:
                self._can_copy_on_write = False
                return await self._load(files, shares, reads_only=reads_only)
            if isinstance(error, MachineError):
                raise CannotRestoreError("memory_image_damaged") from error
            raise
        return machine

    async def _start(self, files: QemuFolder, shares: Shares, launch: Launch) -> QemuMachine:
        stem = files.path / (_READER if launch.reads_only else _MAIN)
        blueprint, _ = files.read_description()
        with contextlib.ExitStack() as stack:
            monitor = stack.enter_context(listen(monitor_socket(stem)))
            agent = stack.enter_context(listen(agent_socket(stem)))
            server = None
            sockets = [monitor.fileno(), agent.fileno()]
            if blueprint.shares_folders:
                server, connection = start_server(
                    self._images / blueprint.tools, files.path, shares, blueprint.owner
                )
                sockets.append(stack.enter_context(connection).fileno())
            argv = machine_command(files, launch, *sockets)
            jail = machine_jail(self._images, files, launch)
            process = JailedProcess.start(stem, jail, argv, sockets, blueprint.limits, caps_log=True)
        machine = QemuMachine(
            files,
            stem,
            process,
            server,
            self._guard,
            self._end_in_background,
            is_copy_on_write=bool(launch.mapped_base),
        )
        try:
            await machine.attach()
        except BaseException:
            await machine.kill()
            raise
        return machine

    async def adopt(self, folder: Path) -> Machine | None:
        if reader := await JailedProcess.find(folder / _READER):
            await reader.kill()
        process = await JailedProcess.find(folder / _MAIN)
        server = await find_server(folder)
        if not process:
            if server:
                await server.kill()
            return None
        # The files do not show the kind of memory, since a save may have been interrupted.
        files = QemuFolder(folder)
        is_copy_on_write = COPY_ON_WRITE_MAPPING in process.read_command()
        machine = QemuMachine(
            files,
            folder / _MAIN,
            process,
            server,
            self._guard,
            self._end_in_background,
            is_copy_on_write=is_copy_on_write,
        )
        # With a seal, the process either had finished saving or had not yet run the guest.
        if not self.is_saved(folder) and (server or not self.blueprint_of(folder).shares_folders):
            with contextlib.suppress(MachineError, psutil.NoSuchProcess):
                # The growth guard may have stopped it when the last daemon ended.
                psutil.Process(process.pid).resume()
                await machine.attach()
                await machine.mirror.close()
                return machine
        await machine.kill()
        return None

    async def sync_disk(self, folder: Path) -> None:
        files = QemuFolder(folder)
        await asyncio.to_thread(
            fsync, *files.disk.layers, files.disk.top, files.description, folder, folder.parent
        )

    async def _delete(self, folder: Path) -> None:
        await asyncio.to_thread(remove_tree, folder)

    async def close(self) -> None:
        await self._standby.close()
        await self._spares.close()
        self._guard.close()
        await super().close()
