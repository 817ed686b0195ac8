"""The microsandbox runtime."""

import asyncio
import logging
import platform
import shutil
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from microsandbox import (
    HostPermissions,
    Image,
    MountConfig,
    Network,
    NetworkPolicy,
    Patch,
    PullPolicy,
    Sandbox,
    SandboxStatus,
    Snapshot,
    SnapshotScope,
    StatVirtualization,
    Volume,
)

from keyvm.protocol import VSOCK_PORT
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
from keyvm.runtimes.folder import Hardware
from keyvm.runtimes.host import cgroups
from keyvm.runtimes.host.files import fsync, remove_tree
from keyvm.runtimes.host.windows import has_hypervisor_platform
from keyvm.runtimes.images.bases import Base
from keyvm.runtimes.images.store import ImageStore, Report
from keyvm.runtimes.microsandbox import sdk
from keyvm.runtimes.microsandbox.folder import SandboxFolder
from keyvm.runtimes.microsandbox.images import SandboxImages
from keyvm.runtimes.microsandbox.machine import (
    SandboxMachine,
    find_process,
    identify,
    link_address,
    take_snapshot,
)

_SHARES = "/.keyvm/shares"
_HYPERVISORS = {"linux": "kvm", "darwin": "hvf", "win32": "whp"}
_log = logging.getLogger(__name__)


class MicrosandboxRuntime(BaseRuntime):
    name = "microsandbox"

    def __init__(self, store: ImageStore, home: Path) -> None:
        super().__init__()
        self.images = SandboxImages(store)
        self._store = store
        self._sdk_home = sdk.use_home(home)

    async def probe(self, report: Report) -> Accelerator:
        if sys.platform == "linux":
            from keyvm.runtimes.host.requirements import check_kvm

            if problem := check_kvm().problem:
                raise MachineError(f"microsandbox needs KVM. {problem}")
        if sys.platform == "win32" and not has_hypervisor_platform():
            raise MachineError(
                "Windows Hypervisor Platform is off. As an administrator, run `dism /online /enable-feature "
                "/featurename:HypervisorPlatform /all`, and restart Windows."
            )
        return Accelerator(
            _HYPERVISORS[sys.platform], f"microsandbox {version('microsandbox')} is installed."
        )

    async def blueprint(self, base: Base, shape: Shape, report: Report) -> Blueprint:
        await self.images.reference_of(base.folder, report)
        return plan(base, shape, "", (await self.images.agent(report)).name, base.folder.name)

    async def _renewed(self, blueprint: Blueprint, report: Report) -> Blueprint:
        """Change nothing, since the agent is on the workspace's own disk and stays there."""
        return blueprint

    async def _hardware(self, blueprint: Blueprint) -> Hardware:
        return {"microsandbox": version("microsandbox"), "cpu_features": platform.machine()}

    async def keep_as_template(self, folder: Path) -> None:
        files = SandboxFolder(folder)
        if files.read_description()[0].shares_folders:
            # Each folder is a device, and a restored machine cannot gain one.
            await asyncio.to_thread(files.seal_snapshot, "runtime_changed")
        await self.make_durable(folder)

    async def settle(self, folder: Path) -> None:
        """Move the disk, if there is one yet, from the sandbox into the folder's snapshot."""
        files = SandboxFolder(folder)
        await self._wait_until_ended(files.path)
        if not files.snapshot.exists() and await sdk.find(files.name):
            await take_snapshot(files.name, files, with_memory=False)
        await sdk.destroy(files.name)

    async def clone(self, source: Path, folder: Path) -> None:
        original = SandboxFolder(source)
        copy = SandboxFolder(folder)
        await self.settle(source)
        shutil.copy(original.description, copy.description)
        await asyncio.to_thread(copy.link_snapshot, original)
        if seal := await self._intact_seal(source):
            await asyncio.to_thread(copy.seal_snapshot, seal.loss)

    def _volumes(self, files: SandboxFolder, shares: Shares) -> dict[str, MountConfig]:
        """Return the mounts. A restore refuses changed flags, so the agent covers a missing folder."""
        owner = files.read_description()[0].owner
        missing = files.path / "missing"
        if not all(share.is_present for share in shares.folders):
            remove_tree(missing)
            missing.mkdir(0o555)
        return {
            f"{_SHARES}/{number}": Volume.bind(
                str(share.path if share.is_present else missing),
                readonly=share.read_only,
                stat_virtualization=StatVirtualization.RELAXED,
                host_permissions=HostPermissions.MIRROR,
                uid=owner[0],
                gid=owner[1],
            )
            for number, share in enumerate(shares.folders)
        }

    def _connections(self, files: SandboxFolder, shares: Shares) -> dict[str, Any]:
        files.served.write_text(identify(shares))
        vsock = {link_address(self._sdk_home, files.name): VSOCK_PORT}
        return {"vsock": vsock, "volumes": self._volumes(files, shares)}

    async def _first_boot(self, files: SandboxFolder, shares: Shares) -> Sandbox:
        blueprint, _ = files.read_description()
        agent = self._store.folder / blueprint.boot
        # The files are copied one by one, since a Windows host has no modes to copy.
        patches = [
            Patch.copy_file(str(path), f"{sdk.AGENT}/{path.relative_to(agent).as_posix()}", mode=0o755)
            for path in await asyncio.to_thread(lambda: list(filter(Path.is_file, agent.rglob("*"))))
        ]
        reference = await self.images.reference_of(self._store.folder / blueprint.base)
        create = partial(
            Sandbox.create,
            files.name,
            image=Image.oci(reference, root_disk=blueprint.disk_gib << 10),
            pull_policy=PullPolicy.NEVER,
            cpus=blueprint.cpus,
            memory=blueprint.memory_mib,
            patches=patches,
            network=Network.none(),
            detached=True,
            **await asyncio.to_thread(self._connections, files, shares),
        )
        return await sdk.started(files.name, create)

    async def _from_snapshot(self, files: SandboxFolder, shares: Shares, **options: Any) -> Sandbox:
        options |= await asyncio.to_thread(self._connections, files, shares)
        options["network_policy"] = NetworkPolicy.none()
        return await sdk.started(
            files.name, partial(Sandbox.restore, files.snapshot, name=files.name, **options)
        )

    async def boot(self, folder: Path, shares: Shares = NO_SHARES) -> Machine:
        files = SandboxFolder(folder)
        await self.settle(folder)
        blueprint = await self._prepare_boot(folder)
        is_first = not files.snapshot.exists()
        with sdk.failures_explained():
            if is_first:
                sandbox = await self._first_boot(files, shares)
            else:
                size = {"cpus": blueprint.cpus, "memory": blueprint.memory_mib}
                has_memory = (await Snapshot.open(str(files.snapshot))).scope == SnapshotScope.FULL
                sandbox = await self._from_snapshot(files, shares, disk_only=has_memory, **size)
        machine = await self._take_over(files, sandbox)
        try:
            if is_first:
                await self.images.finish_disk(sandbox, self._store.folder / blueprint.base)
            await sdk.run_agents_python(sandbox, "-m", "keyvm.guest", "microsandbox")
        except BaseException:
            await machine.kill()
            raise
        return machine

    async def restore(self, folder: Path, shares: Shares = NO_SHARES) -> Machine:
        files = SandboxFolder(folder)
        await self._wait_until_ended(folder)
        await asyncio.to_thread(files.check_image)
        blueprint, hardware = files.read_description()
        if hardware != await self._hardware(blueprint):
            raise CannotRestoreError("runtime_changed")
        await sdk.destroy(files.name)
        try:
            with sdk.failures_explained():
                # A file that vanished meanwhile fails alone, not the whole restore.
                sandbox = await self._from_snapshot(files, shares, external_mount_policy="relaxed")
        except MachineError as error:
            _log.warning("a restore failed: %s", error)
            raise CannotRestoreError("memory_image_damaged") from error
        return await self._take_over(files, sandbox)

    async def _take_over(self, files: SandboxFolder, sandbox: Sandbox) -> SandboxMachine:
        """Use up the snapshot of a sandbox that has started. From here on, the disk is in the sandbox."""
        if not (process := await asyncio.to_thread(find_process, files.name)):
            raise MachineError("The sandbox ended as soon as it had started.")
        blueprint, _ = files.read_description()
        cgroups.confine(process.pid, blueprint.limits)
        await self._consume(files.path)
        await asyncio.to_thread(files.drop_snapshot)
        return SandboxMachine(
            files, sandbox, process, self._sdk_home, self._end_in_background, is_frozen=False
        )

    async def compress(self, folder: Path) -> None:
        """Do nothing, since a snapshot holds the disk too, and microsandbox must be able to read it."""

    async def start_reader(self, folder: Path) -> Machine:
        raise CannotRestoreError("offline_reads")

    async def adopt(self, folder: Path) -> Machine | None:
        files = SandboxFolder(folder)
        if files.snapshot.exists():
            await sdk.destroy(files.name)
        elif (handle := await sdk.find(files.name)) and (
            process := await asyncio.to_thread(find_process, files.name)
        ):
            with sdk.failures_explained():
                sandbox = await handle.connect()
                is_frozen = handle.status == SandboxStatus.PAUSED
            return SandboxMachine(
                files, sandbox, process, self._sdk_home, self._end_in_background, is_frozen=is_frozen
            )
        return None

    async def sync_disk(self, folder: Path) -> None:
        files = SandboxFolder(folder)
        await asyncio.to_thread(
            lambda: fsync(*files.snapshot.rglob("*"), files.description, folder, folder.parent)
        )

    async def _delete(self, folder: Path) -> None:
        await sdk.destroy(SandboxFolder(folder).name)
        await asyncio.to_thread(remove_tree, folder)
