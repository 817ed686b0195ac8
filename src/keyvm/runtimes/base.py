"""What all runtimes do alike: use up images, make them durable, and end saved machines in the background."""

import abc
import asyncio
import contextlib
import hashlib
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import replace
from functools import partial
from pathlib import Path

from keyvm.runtimes import compression
from keyvm.runtimes.contract import Blueprint, MachineError, MemoryLoss, Shape
from keyvm.runtimes.folder import Folder, Hardware, Seal
from keyvm.runtimes.host.usage import allocated_bytes, measure_plainly
from keyvm.runtimes.images.store import Report

# A rewrite stores an image in another form, for as long as that is wanted, and returns the new files.
Rewrite = Callable[[Callable[[], bool]], list[Path]]

# A runtime's own processes hold less than this, and so does a guest that has just booted.
_OVERHEAD_MIB = 128
_BOOTED_MIB = 384


class BaseRuntime(abc.ABC):
    name: str
    _files: Callable[[Path], Folder] = Folder

    def __init__(self) -> None:
        self._ending: dict[Path, asyncio.Task[None]] = {}
        self._seal_locks: weakref.WeakValueDictionary[Path, asyncio.Lock] = weakref.WeakValueDictionary()
        self._maintenance_locks: weakref.WeakValueDictionary[Path, asyncio.Lock] = (
            weakref.WeakValueDictionary()
        )
        self._draft_locks: weakref.WeakValueDictionary[Path, asyncio.Lock] = weakref.WeakValueDictionary()
        self._is_closing = False

    @abc.abstractmethod
    async def clone(self, source: Path, folder: Path) -> None: ...

    @abc.abstractmethod
    async def sync_disk(self, folder: Path) -> None: ...

    @abc.abstractmethod
    async def _delete(self, folder: Path) -> None: ...

    @abc.abstractmethod
    async def _renewed(self, blueprint: Blueprint, report: Report) -> Blueprint: ...

    async def _hardware(self, blueprint: Blueprint) -> Hardware:
        """Describe what such a machine would boot on now, as far as its memory image depends on that."""
        return {}

    async def fingerprint(self, blueprint: Blueprint) -> str:
        hardware = await self._hardware(blueprint)
        return hashlib.sha256(repr((self.name, blueprint, hardware)).encode()).hexdigest()[:24]

    async def create(self, folder: Path, blueprint: Blueprint) -> None:
        Folder(folder).describe(blueprint, await self._hardware(blueprint), durable=False)

    async def _prepare_boot(self, folder: Path) -> Blueprint:
        """Void the machine's image, and record the hardware that it is about to boot on."""
        await self._consume(folder)
        blueprint, previous = Folder(folder).read_description()
        if (hardware := await self._hardware(blueprint)) != previous:
            await self._describe(folder, blueprint, hardware)
        return blueprint

    def blueprint_of(self, folder: Path) -> Blueprint:
        return Folder(folder).read_description()[0]

    async def reshape(self, folder: Path, shape: Shape) -> None:
        blueprint, hardware = Folder(folder).read_description()
        reshaped = replace(
            blueprint,
            cpus=shape.cpus,
            memory_mib=shape.memory_mib,
            most_mib=0,
            shares_folders=shape.shares_folders,
        )
        if reshaped != blueprint:
            await asyncio.to_thread(self._files(folder).consume)
            await self._describe(folder, reshaped, hardware)

    async def _describe(self, folder: Path, blueprint: Blueprint, hardware: Hardware) -> None:
        await asyncio.to_thread(Folder(folder).describe, blueprint, hardware, durable=True)

    async def upgrade(self, folder: Path, report: Report) -> None:
        blueprint, hardware = Folder(folder).read_description()
        await self._describe(folder, await self._renewed(blueprint, report), hardware)
        self.drop_memory(folder, "upgraded")

    def drop_memory(self, folder: Path, why: str) -> None:
        self._files(folder).seal([], loss=why)

    def memory_loss(self, folder: Path) -> MemoryLoss | None:
        seal = Folder(folder).read_seal()
        return MemoryLoss(seal.loss, seal.held) if seal and seal.loss else None

    async def measure(self, folder: Path) -> int:
        return await asyncio.to_thread(measure_plainly, folder)

    def mib_to_start(self, folder: Path) -> int | None:
        seal = Folder(folder).read_seal()
        if not seal or seal.loss:
            return _BOOTED_MIB
        # The image may be taking another form just now.
        with contextlib.suppress(FileNotFoundError):
            if not compression.is_compressed(seal):
                return _OVERHEAD_MIB + (sum(map(allocated_bytes, Folder(folder).image_of(seal))) >> 20)
        return None

    def ctime_in_base(self, base: str, path: bytes) -> int | None:
        # A base's archive has no ctimes, so a disk image that is made from it has zeros.
        return 0

    async def settle(self, folder: Path) -> None:
        async with self._exclusive(folder):
            pass

    async def instantiate(self, template: Path, folder: Path) -> None:
        await self.clone(template, folder)

    async def share_files(self, folder: Path, earlier: Path) -> None:  # noqa: B027
        """Do nothing, since only a gvisor machine's disk is made of separate files."""

    def can_share_disk(self, folder: Path) -> bool:
        return False

    async def share_disk(self, folder: Path) -> None:  # noqa: B027
        """Do nothing, since only a qemu machine's disk can have layers."""

    async def tidy(self, folder: Path) -> None:  # noqa: B027
        """Do nothing, since only the layers of a qemu machine's disk hold data that is of no use."""

    async def stand_by(self, folder: Path) -> None:  # noqa: B027
        """Do nothing, since only qemu has a process that can wait without the guest's memory."""

    async def make_portable(self, folder: Path) -> None:
        await self.settle(folder)

    def is_saved(self, folder: Path) -> bool:
        return Folder(folder).read_seal() is not None

    def is_durable(self, folder: Path) -> bool:
        return bool((seal := Folder(folder).read_seal()) and Folder(folder).is_durable(seal))

    async def _intact_seal(self, folder: Path) -> Seal | None:
        return await asyncio.to_thread(self._files(folder).intact_seal)

    def _seal_lock(self, folder: Path) -> asyncio.Lock:
        return self._seal_locks.setdefault(folder, asyncio.Lock())

    def _maintenance_lock(self, folder: Path) -> asyncio.Lock:
        return self._maintenance_locks.setdefault(folder, asyncio.Lock())

    def _draft_lock(self, folder: Path) -> asyncio.Lock:
        return self._draft_locks.setdefault(folder, asyncio.Lock())

    @contextlib.asynccontextmanager
    async def _exclusive(self, folder: Path) -> AsyncIterator[None]:
        """Hold the folder: wait for its process to end, and keep others from changing its image."""
        await self._wait_until_ended(folder)
        async with self._seal_lock(folder):
            yield

    async def _consume(self, folder: Path) -> None:
        async with self._exclusive(folder):
            await asyncio.to_thread(self._files(folder).consume)

    async def _expanded(self, files: Folder) -> Seal:
        """Check the image of a folder that the caller holds, and expand it. Raises CannotRestoreError."""
        if compression.is_compressed(seal := await asyncio.to_thread(files.check_image)):
            await asyncio.to_thread(compression.expand, files, seal)
        return seal

    async def _rewrite(self, folder: Path, seal: Seal, rewrite: Rewrite, drafts: list[Path]) -> None:
        """Store the image in another form, giving way to all else. The caller holds the maintenance lock."""
        files = self._files(folder)
        lock = self._seal_lock(folder)

        def is_wanted() -> bool:
            return not lock.locked() and not self._is_closing and files.sealed_at() == sealed_at

        # A full disk leaves the image as it is, and so does a machine that takes its files away.
        with contextlib.suppress(compression.AbandonedError, OSError):
            async with self._draft_lock(folder):
                if files.read_seal() != seal:
                    raise compression.AbandonedError
                sealed_at = files.sealed_at()
                image = await asyncio.to_thread(rewrite, is_wanted)
            async with self._exclusive(folder):
                if files.read_seal() == seal:
                    await asyncio.to_thread(files.reseal, seal, image)
        async with lock:
            kept = files.image_of(current) if (current := files.read_seal()) else []
            for draft in set(drafts) - set(kept):
                await asyncio.to_thread(draft.unlink, missing_ok=True)

    async def _store_as_delta(self, folder: Path, seal: Seal) -> None:  # noqa: B027
        """Leave out of an image what its template has too, if the runtime can do that."""

    async def compress(self, folder: Path) -> None:
        async with self._maintenance_lock(folder):
            files = self._files(folder)
            seal = await self._intact_seal(folder)
            if seal and seal.files and files.is_durable(seal) and not compression.is_compressed(seal):
                drafts = list(map(compression.compressed_path, files.image_of(seal)))
                await self._rewrite(folder, seal, partial(compression.compress_image, files, seal), drafts)

    async def make_durable(self, folder: Path) -> bool:
        files = self._files(folder)
        seal = await self._intact_seal(folder)
        if seal is None or files.is_durable(seal):
            return seal is not None
        await self._wait_until_ended(folder)

        def current() -> Seal | None:
            now = files.read_seal()
            return now if now and now.generation == seal.generation else None

        async with self._maintenance_lock(folder):
            await self._store_as_delta(folder, seal)
            try:
                await self.sync_disk(folder)
            except MachineError:
                # A machine that has been resumed changes the files under the sync.
                if current():
                    raise
            # A fork may give the image another form meanwhile.
            while synced := current():
                await asyncio.to_thread(files.sync_image, synced)
                async with self._seal_lock(folder):
                    if files.read_seal() == synced:
                        await asyncio.to_thread(files.mark_durable, synced)
                        return True
        return False

    async def keep_as_template(self, folder: Path) -> None:
        await self.make_durable(folder)

    async def remove(self, folder: Path) -> None:
        """Delete the folder once any rewrite has ended, since that could still put a draft into it."""
        async with self._exclusive(folder), self._draft_lock(folder):
            await self._delete(folder)

    async def close(self) -> None:
        self._is_closing = True
        await asyncio.gather(*self._ending.values())

    def _end_in_background(self, folder: Path, ending: Coroutine[None, None, None]) -> None:
        task = self._ending[folder] = asyncio.create_task(ending)
        task.add_done_callback(lambda _: self._ending.get(folder) is task and self._ending.pop(folder))

    async def _wait_until_ended(self, folder: Path) -> None:
        if ending := self._ending.get(folder):
            await asyncio.shield(ending)
