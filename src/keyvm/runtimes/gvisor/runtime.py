"""The gvisor runtime."""

import asyncio
import contextlib
import json
import logging
import shutil
import socket
from dataclasses import replace
from pathlib import Path

from keyvm.common import faults
from keyvm.common.errors import KeyvmError
from keyvm.common.home import Home
from keyvm.protocol.link import LinkDownError
from keyvm.runtimes.base import BaseRuntime
from keyvm.runtimes.connection import BOOT_SECONDS, AgentConnection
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
from keyvm.runtimes.folder import Hardware
from keyvm.runtimes.growth.limits import GrowthGuard
from keyvm.runtimes.gvisor.command import Launch, machine_command, machine_jail
from keyvm.runtimes.gvisor.folder import GvisorFolder
from keyvm.runtimes.gvisor.held.steps import HeldFiles
from keyvm.runtimes.gvisor.machine import GvisorMachine, link_record, take_link
from keyvm.runtimes.gvisor.patches import epoch_address
from keyvm.runtimes.gvisor.paths import ROOT_IN_GOFER, SHARES
from keyvm.runtimes.gvisor.probe import Runsc, check_runsc, patched_runsc
from keyvm.runtimes.gvisor.trash import Trash
from keyvm.runtimes.gvisor.trees import Trees
from keyvm.runtimes.gvisor.write_guard.launch import write_guard_command
from keyvm.runtimes.host.architecture import cpu_features
from keyvm.runtimes.host.files import fsync
from keyvm.runtimes.host.ids import Namespaces
from keyvm.runtimes.host.usage import measure_with
from keyvm.runtimes.images.bases import Base
from keyvm.runtimes.images.linux import LinuxImages
from keyvm.runtimes.images.store import ImageStore, Report
from keyvm.runtimes.process import JailedProcess
from keyvm.runtimes.sharing import binds

# These name the files of a machine's processes, by which a later daemon finds them.
_MAIN = "runsc"
_READER = "borrower"
_log = logging.getLogger(__name__)


class GvisorRuntime(BaseRuntime):
    name = "gvisor"
    _files = GvisorFolder

    def __init__(self, store: ImageStore, home: Home) -> None:
        super().__init__()
        self.images = LinuxImages(store)
        self._store = store
        self._home = home
        self._namespaces = Namespaces()
        self._trees = Trees(store.folder, self._namespaces)
        self._trash = Trash(home.trash, self._trees)
        self._held = HeldFiles(self._namespaces)
        self._guard = GrowthGuard()
        self._runsc: Runsc | None = None

    async def _chosen_runsc(self, report: Report = lambda _: None) -> Runsc:
        # `keyvm update` may have brought other tools.
        tools = await self.images.tools(report)
        if not self._runsc or not self._runsc.path.is_relative_to(tools):
            self._runsc = await check_runsc(self._store, tools, self._namespaces, report)
        return self._runsc

    async def probe(self, report: Report) -> Accelerator:
        """Check the patches. Only new workspaces need them, so old ones can still give up their files."""
        runsc = await self._chosen_runsc(report)
        if runsc.misfit:
            raise KeyvmError(
                "dependency_unavailable",
                f"gVisor takes no new workspaces here, because keyvm's patches do not fit this runsc "
                f"({runsc.misfit}). Without them it hides some failed changes to files, and cannot save a "
                "process that holds a deleted one.",
                reason="runtime_not_available",
                hint="Run `keyvm stop`, and unset KEYVM_RUNTIME or set it to qemu.",
            )
        return Accelerator("systrap", f"gVisor {runsc.version} runs here, with keyvm's patches.")

    async def blueprint(self, base: Base, shape: Shape, report: Report) -> Blueprint:
        blueprint = await self._renewed(plan(base, shape, "", "", base.folder.name), report)
        await self._trees.base(blueprint, report)
        return blueprint

    async def _renewed(self, blueprint: Blueprint, report: Report) -> Blueprint:
        tools = await self.images.tools(report)
        agent = await self.images.agent(report)
        return replace(blueprint, tools=tools.name, boot=agent.name)

    async def _hardware(self, blueprint: Blueprint) -> Hardware:
        runsc = (await self._chosen_runsc()).path.relative_to(self._store.folder)
        return {"runsc": str(runsc), "cpu_features": cpu_features()}

    async def create(self, folder: Path, blueprint: Blueprint) -> None:
        await super().create(folder, blueprint)
        await self._trees.make_layer(blueprint, GvisorFolder(folder).disk)

    async def keep_as_template(self, folder: Path) -> None:
        await self.make_portable(folder)
        await self.make_durable(folder)

    async def make_portable(self, folder: Path) -> None:
        files = GvisorFolder(folder)
        async with self._exclusive(folder):
            if not files.packed_disk.exists():
                await self._trees.pack(files.read_description()[0], files.disk, files.packed_disk)
                await self._trees.remove(files.disk)
            for path in ((folder / _MAIN).with_suffix(".log"), files.disk_usage, files.disk_birth):
                path.unlink(missing_ok=True)

    async def _unpack_disk(self, files: GvisorFolder) -> None:
        """Unpack a disk that is an archive. The archive is the valid disk for as long as it exists."""
        if files.packed_disk.exists():
            await self._trees.remove(files.disk)
            await self._trees.unpack(blueprint := files.read_description()[0], files.packed_disk, files.disk)
            files.close_disk()
            await self._trees.sync(blueprint, files.disk)
            await asyncio.to_thread(files.packed_disk.unlink)
            await asyncio.to_thread(fsync, files.path)

    async def clone(self, source: Path, folder: Path) -> None:
        original = GvisorFolder(source)
        copy = GvisorFolder(folder)
        shutil.copy(original.description, copy.description)
        blueprint, _ = copy.read_description()
        if original.packed_disk.exists():
            await self._trees.unpack(blueprint, original.packed_disk, copy.disk)
        else:
            await self._trees.copy(blueprint, original, copy)
        async with self._seal_lock(source):
            if seal := await self._intact_seal(source):
                await asyncio.to_thread(
                    lambda: copy.seal(copy.take_image_of(original, seal), seal.loss, seal.held)
                )

    async def share_files(self, folder: Path, earlier: Path) -> None:
        trees = GvisorFolder(folder), GvisorFolder(earlier)
        if all(one.disk.exists() and not one.packed_disk.exists() for one in trees):
            await self._trees.share(*trees)

    async def boot(self, folder: Path, shares: Shares = NO_SHARES) -> Machine:
        files = GvisorFolder(folder)
        await self._prepare_boot(folder)
        await asyncio.to_thread(files.drop_image)
        return await self._start(files, _MAIN, shares, restores=False)

    async def restore(self, folder: Path, shares: Shares = NO_SHARES) -> Machine:
        files = GvisorFolder(folder)
        async with self._exclusive(folder):
            machine = await self._load(files, _MAIN, shares)
            try:
                faults.reach("image.loaded")
                # Nothing changes the disk before the agent is woken.
                await asyncio.to_thread(files.consume)
                has_stand_ins = files.has_stand_ins
                await asyncio.to_thread(files.drop_image)
                if has_stand_ins:
                    await machine.release_stand_ins()
            except BaseException:
                await machine.kill()
                raise
        return machine

    async def start_reader(self, folder: Path) -> Machine:
        files = GvisorFolder(folder)
        if files.read_description()[0].shares_folders:
            raise CannotRestoreError("shares_folders")
        async with self._exclusive(folder):
            return await self._load(files, _READER, NO_SHARES)

    async def _load(self, files: GvisorFolder, role: str, shares: Shares) -> GvisorMachine:
        await self._expanded(files)
        if files.read_description()[1]["cpu_features"] != cpu_features():
            raise CannotRestoreError("runtime_changed")
        machine = await self._start(files, role, shares, restores=True)
        try:
            async with asyncio.timeout(BOOT_SECONDS):
                (await AgentConnection.establish(machine)).close()
        except BaseException as error:
            await machine.kill()
            if isinstance(error, LinkDownError | TimeoutError):
                raise _explain_failed_restore(await machine.diagnose()) from error
            raise
        return machine

    async def _start(
        self, files: GvisorFolder, role: str, shares: Shares, *, restores: bool
    ) -> GvisorMachine:
        stem = files.path / role
        images = self._store.folder
        blueprint, hardware = files.read_description()
        tree = await self._trees.base(blueprint)
        await self._unpack_disk(files)
        state = await self._held.state_to_restore(files, shares) if restores else None
        runsc = await patched_runsc(self._store, images / hardware["runsc"])
        if runsc.misfit:
            _log.warning("%s runs on an unpatched runsc: %s.", files.path.name, runsc.misfit)
        launch = Launch(images, files, blueprint, runsc.path, tree, shares, state, role == _READER)
        jail = await self._namespaces.as_root(blueprint.owner)
        if not launch.is_reader:
            jail += _prepare_write_guard(launch, is_patched=not runsc.misfit)
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as unless_started:
            unless_started.enter_context(ours)
            stem.with_suffix(".frozen").unlink(missing_ok=True)
            link_record(stem).write_text(str(ours.fileno()))
            process = JailedProcess.start(
                stem,
                jail + machine_jail(launch),
                machine_command(launch),
                [ours.fileno()],
                blueprint.limits,
                stdin=theirs.fileno(),
            )
            unless_started.pop_all()
        return self._machine(files, process, ours)

    def _machine(self, files: GvisorFolder, process: JailedProcess, link: socket.socket) -> GvisorMachine:
        parts = self._trees, self._held, self._guard, self._end_in_background
        return GvisorMachine(files, process, link, *parts)

    async def adopt(self, folder: Path) -> Machine | None:
        if reader := await JailedProcess.find(folder / _READER):
            await reader.kill()
        process = await JailedProcess.find(folder / _MAIN)
        if not process:
            return None
        # With a seal, the process either had finished saving or had not yet been woken.
        if not self.is_saved(folder) and process.pid:
            with contextlib.suppress(OSError):
                return self._machine(GvisorFolder(folder), process, take_link(folder / _MAIN, process.pid))
        await process.kill()
        return None

    async def sync_disk(self, folder: Path) -> None:
        files = GvisorFolder(folder)
        if files.packed_disk.exists():
            await asyncio.to_thread(fsync, files.packed_disk)
        else:
            await self._trees.sync(files.read_description()[0], files.disk)
        await asyncio.to_thread(fsync, files.description, folder, folder.parent)

    def ctime_in_base(self, base: str, path: bytes) -> int | None:
        return self._trees.ctime_in_base(base, path)

    async def measure(self, folder: Path) -> int:
        return await measure_with(await self._namespaces.as_root(None), folder)

    async def _delete(self, folder: Path) -> None:
        home = self._home
        is_a_workspaces = folder.parent in (home.machines, home.checkpoints, home.trash)
        await (self._trash.take if is_a_workspaces else self._trees.remove)(folder)

    async def close(self) -> None:
        await super().close()
        await self._trash.wait_until_empty()
        descriptions = self._home.machines.glob("*/machine.json")
        await self._trees.remove_bases({self.blueprint_of(one.parent).base for one in descriptions})
        self._guard.close()
        self._namespaces.close()


def _prepare_write_guard(launch: Launch, *, is_patched: bool) -> list[str]:
    """Make the files that go with a running machine, and return what to put before its jail."""
    files = launch.files
    blueprint = launch.blueprint
    files.disk_usage.touch()
    if is_patched:
        files.unpatched_mark.unlink(missing_ok=True)
    else:
        files.unpatched_mark.touch()
    settings = None
    if blueprint.shares_folders:
        settings = binds.guard_settings(launch.shares, "runsc", ROOT_IN_GOFER + SHARES, blueprint.owner)
        shares = enumerate(launch.shares.folders)
        fixed = [
            number for number, share in shares if share.is_own and share.read_only and not share.full_mark
        ]
        files.fixed_shares.write_text(json.dumps(fixed))
    return write_guard_command(files, epoch_address(launch.runsc) if is_patched else 0, settings)


def _explain_failed_restore(log: str) -> Exception:
    """Return the error for this log. Only a failure to load condemns the image, since others may pass."""
    if "no such file or directory" in log and "restor" in log:
        return CannotRestoreError("open_files_gone")
    if "restoring container" in log or "panic" in log or not log:
        return CannotRestoreError("memory_image_damaged")
    return MachineError(f"gVisor did not start: {log}")
