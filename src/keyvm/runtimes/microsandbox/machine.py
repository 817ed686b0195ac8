"""One running sandbox."""

import asyncio
import contextlib
import hashlib
import json
import logging
import os
import shutil
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path

import psutil
from microsandbox import GuestFlush, MicrosandboxError, Sandbox, Snapshot

from keyvm.runtimes import abilities
from keyvm.runtimes.contract import MachineError, Shares
from keyvm.runtimes.host import cgroups, processes
from keyvm.runtimes.host.files import remove_tree
from keyvm.runtimes.microsandbox import sdk
from keyvm.runtimes.microsandbox.folder import SandboxFolder

_EXIT_POLL_SECONDS = 0.1
# Each snapshot adds a layer to the disk, and the SDK refuses more than 256. A merge reads even empty space.
_MAX_LAYERS = int(os.environ.get("KEYVM_TEST_MAX_LAYERS", "60"))
# The SDK gives a snapshot about 30 s. On a slow host, several at once would all overrun at every attempt.
_ONE_SNAPSHOT = asyncio.Lock()
_log = logging.getLogger(__name__)


def link_address(sdk_home: Path, name: str) -> str:
    unique = hashlib.sha256(f"{sdk_home}/{name}".encode()).hexdigest()[:24]
    return rf"\\.\pipe\keyvm-{unique}" if sys.platform == "win32" else str(sdk_home / f"{unique}.link")


def identify(shares: Shares) -> str:
    found = (share.path.stat() if share.is_present else None for share in shares.folders)
    return (
        json.dumps([status and (status.st_dev, status.st_ino) for status in found]) + shares.digest_of_rules
    )


def find_process(name: str) -> psutil.Process | None:
    """Search for a sandbox's process, since the SDK does not say which it is."""
    for process in psutil.process_iter(["name"]):
        with contextlib.suppress(psutil.Error):
            if process.info["name"].startswith(("msb", "libkrun")) and name in process.cmdline():
                return process
    return None


async def take_snapshot(name: str, target: SandboxFolder, *, with_memory: bool) -> None:
    async def attempt() -> Snapshot:
        await asyncio.to_thread(remove_tree, target.scratch)
        return await Snapshot.create("saved", from_sandbox=name, full=with_memory, dest_dir=target.scratch)

    async with _ONE_SNAPSHOT:
        with sdk.failures_explained():
            made = await sdk.repeated_if_late(attempt)
    await asyncio.to_thread(target.take_snapshot, Path(made.reference))


class SandboxMachine:
    def __init__(
        self,
        files: SandboxFolder,
        sandbox: Sandbox,
        process: psutil.Process,
        sdk_home: Path,
        end_in_background: Callable[[Path, Coroutine[None, None, None]], None],
        *,
        is_frozen: bool,
    ) -> None:
        self._files = files
        self._sandbox = sandbox
        self._process = process
        self._sdk_home = sdk_home
        self._end_in_background = end_in_background
        self._is_frozen = is_frozen
        self._group = cgroups.group_of(process.pid)

    @property
    def pid(self) -> int | None:
        return self._process.pid

    async def connect(self, protocol: asyncio.BaseProtocol) -> None:
        """Listen until the agent, which keeps dialling, has got through once."""
        loop = asyncio.get_running_loop()
        address = link_address(self._sdk_home, self._files.name)
        answered = asyncio.Event()

        def answer() -> asyncio.BaseProtocol:
            is_first = not answered.is_set()
            answered.set()
            return protocol if is_first else _HangUp()

        if sys.platform == "win32":
            assert isinstance(loop, asyncio.ProactorEventLoop)
            (server,) = await loop.start_serving_pipe(answer, address)  # type: ignore[arg-type]
        else:
            server = await loop.create_unix_server(answer, address)
        waits = [asyncio.create_task(answered.wait()), asyncio.create_task(self.wait_for_exit())]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            server.close()
            for wait in waits:
                wait.cancel()
        if not answered.is_set():
            raise MachineError("The sandbox has ended.")

    def serves(self, shares: Shares) -> bool:
        with contextlib.suppress(OSError):
            return self._files.served.read_text() == identify(shares)
        return True

    async def freeze(self) -> None:
        if not self._is_frozen:
            with sdk.failures_explained():
                await self._sandbox.pause(guest_flush=GuestFlush.SKIP)
            self._is_frozen = True

    async def thaw(self) -> None:
        if self._is_frozen:
            with sdk.failures_explained():
                await self._sandbox.resume()
            self._is_frozen = False

    async def _merge_layers(self) -> None:
        """Merge the disk's layers. A save still works if this fails.

        A paused sandbox refuses to merge, so it is thawed. The agent keeps the user's processes still.
        """
        await self.thaw()
        try:
            await sdk.compact(self._sandbox)
        except (MicrosandboxError, TimeoutError):
            _log.exception("merging a disk's layers failed")

    async def _save_to(self, target: SandboxFolder) -> None:
        if len(list((self._sdk_home / "sandboxes" / self._files.name).glob("*.qcow2"))) > _MAX_LAYERS:
            await self._merge_layers()
        await self.freeze()
        await take_snapshot(self._files.name, target, with_memory=True)
        await asyncio.to_thread(target.seal_snapshot)

    async def save(self, *, or_disk_alone: bool = False) -> str | None:
        await self._save_to(self._files)
        self._end_in_background(self._files.path, self.kill())
        return None

    async def copy_to(self, folder: Path) -> tuple[()]:
        copy = SandboxFolder(folder)
        shutil.copy(self._files.description, copy.description)
        await self._save_to(copy)
        return ()

    async def is_quicker_saved(self) -> bool:
        return False

    def held_mib(self) -> int:
        return processes.held_mib(self._process.pid or 0)

    async def set_memory(self, mib: int) -> int:
        raise abilities.missing("microsandbox", "live_memory")

    async def grow_disk(self, gib: int) -> None:
        raise abilities.missing("microsandbox", "disk_growth")

    def _is_alive(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE
        return False

    async def kill(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.kill()
        await self.wait_for_exit()
        if self._files.snapshot.exists():
            await sdk.destroy(self._files.name)

    async def wait_for_exit(self) -> None:
        while self._is_alive():
            await asyncio.sleep(_EXIT_POLL_SECONDS)
        await cgroups.remove_group(self._group)

    async def detach(self) -> None:
        """Do nothing, since a sandbox that was started detached runs on by itself."""

    async def diagnose(self) -> str:
        logs = (self._sdk_home / "sandboxes" / self._files.name / "logs").glob("*.log")
        return " ".join(log.read_text(errors="replace")[-1000:] for log in logs)


class _HangUp(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()
