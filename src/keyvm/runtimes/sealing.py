"""What all runtimes do alike: use up images, make them durable, and end saved machines in the background."""

import abc
import asyncio
import contextlib
import weakref
from collections.abc import Coroutine
from dataclasses import replace
from pathlib import Path

from keyvm.host.usage import measure_plainly
from keyvm.images.shelf import Report
from keyvm.runtimes.contract import Blueprint, CannotRestoreError, MachineError, Shape
from keyvm.runtimes.folder import Folder, Seal


class SealingRuntime(abc.ABC):
    def __init__(self) -> None:
        self._ending: dict[Path, asyncio.Task[None]] = {}
        self._seal_locks: weakref.WeakValueDictionary[Path, asyncio.Lock] = weakref.WeakValueDictionary()

    @abc.abstractmethod
    async def sync_disk(self, folder: Path) -> None: ...

    @abc.abstractmethod
    async def _delete(self, folder: Path) -> None: ...

    @abc.abstractmethod
    async def _renewed(self, blueprint: Blueprint, report: Report) -> Blueprint: ...

    def blueprint_of(self, folder: Path) -> Blueprint:
        return Folder(folder).read_description()[0]

    def reshape(self, folder: Path, shape: Shape) -> None:
        blueprint, hardware = Folder(folder).read_description()
        reshaped = replace(
            blueprint,
            cpus=shape.cpus,
            memory_mib=shape.memory_mib,
            most_mib=0,
            shares_folders=shape.shares_folders,
        )
        if reshaped != blueprint:
            Folder(folder).consume()
            Folder(folder).describe(reshaped, hardware, durable=True)

    async def upgrade(self, folder: Path, report: Report) -> None:
        files = Folder(folder)
        blueprint, hardware = files.read_description()
        files.describe(await self._renewed(blueprint, report), hardware, durable=True)
        self.drop_memory(folder, "upgraded")

    def drop_memory(self, folder: Path, why: str) -> None:
        Folder(folder).seal([], loss=why)

    async def measure(self, folder: Path) -> int:
        return await asyncio.to_thread(measure_plainly, folder)

    async def settle(self, folder: Path) -> None:
        await self._wait_until_ended(folder)

    def is_saved(self, folder: Path) -> bool:
        return Folder(folder).read_seal() is not None

    def _intact_seal(self, folder: Path) -> Seal | None:
        with contextlib.suppress(CannotRestoreError):
            return Folder(folder).check_seal()
        return None

    def _seal_lock(self, folder: Path) -> asyncio.Lock:
        return self._seal_locks.setdefault(folder, asyncio.Lock())

    async def _consume(self, folder: Path) -> None:
        async with self._seal_lock(folder):
            await asyncio.to_thread(Folder(folder).consume)

    async def make_durable(self, folder: Path) -> bool:
        files, seal = Folder(folder), self._intact_seal(folder)
        if seal is None or files.is_durable(seal):
            return seal is not None
        await self._wait_until_ended(folder)
        try:
            await self.sync_disk(folder)
        except MachineError:
            # A machine that has been resumed changes the files under the sync.
            if files.read_seal() == seal:
                raise
        await asyncio.to_thread(files.sync_image, seal)
        async with self._seal_lock(folder):
            if files.read_seal() != seal:
                return False
            await asyncio.to_thread(files.mark_durable, seal)
        return True

    async def keep_as_template(self, folder: Path) -> None:
        await self.make_durable(folder)

    async def remove(self, folder: Path) -> None:
        await self._wait_until_ended(folder)
        async with self._seal_lock(folder):
            await self._delete(folder)

    async def close(self) -> None:
        await asyncio.gather(*self._ending.values())

    def _end_in_background(self, folder: Path, ending: Coroutine[None, None, None]) -> None:
        task = self._ending[folder] = asyncio.create_task(ending)
        task.add_done_callback(lambda _: self._ending.get(folder) is task and self._ending.pop(folder))

    async def _wait_until_ended(self, folder: Path) -> None:
        if ending := self._ending.get(folder):
            await asyncio.shield(ending)
