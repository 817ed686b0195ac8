"""Templates' memory in the home, and a copy of it made ahead, so that a new machine waits for none."""

import asyncio
import contextlib
import shutil
import uuid
from pathlib import Path

from keyvm.runtimes.host.files import copy_sparse, fsync, link_or_copy
from keyvm.runtimes.qemu.folder import QemuFolder

_MOST_SPARES = 2
_LEAST_FREE_BYTES = 8 << 30
# The copy waits this long, so that it does not take a processor from the machine that has just started.
_DELAY_SECONDS = 1.5


class Spares:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "v1"
        self._ready: dict[Path, Path] = {}
        self._copying: dict[Path, asyncio.Task[None]] = {}
        self._linking = asyncio.Lock()
        self._is_swept = False

    async def give(self, template: QemuFolder, generation: str, machine: QemuFolder) -> None:
        """Give a new machine the template's memory as its base, and a copy of that as its private memory."""
        base = self._folder / f"{generation}.base"
        async with self._linking:
            if not self._is_swept or not base.exists():
                await asyncio.to_thread(self._link_into_home, template.memory, base)
            await asyncio.to_thread(link_or_copy, base, machine.base)
        if spare := self._ready.pop(base, None):
            spare.rename(machine.memory)
        else:
            await asyncio.to_thread(copy_sparse, machine.base, machine.memory)
        if base not in self._copying:
            self._copying[base] = asyncio.create_task(self._copy_ahead(base))

    def _link_into_home(self, memory: Path, base: Path) -> None:
        """Put a template's memory into the home, since machines cannot link to a cache on another disk."""
        self._folder.mkdir(parents=True, exist_ok=True)
        if not self._is_swept:
            self._sweep()
            self._is_swept = True
        if not base.exists():
            draft = base.with_suffix(".draft")
            draft.unlink(missing_ok=True)
            link_or_copy(memory, draft)
            fsync(draft)
            draft.rename(base)

    async def _copy_ahead(self, base: Path) -> None:
        spare = self._folder / f"{uuid.uuid4().hex}.spare"
        try:
            await asyncio.sleep(_DELAY_SECONDS)
            if shutil.disk_usage(self._folder).free > _LEAST_FREE_BYTES:
                await asyncio.to_thread(copy_sparse, base, spare)
                self._ready[base] = spare
                if len(self._ready) > _MOST_SPARES:
                    await asyncio.to_thread(self._ready.pop(next(iter(self._ready))).unlink)
        except OSError:
            spare.unlink(missing_ok=True)
        finally:
            del self._copying[base]

    def _sweep(self) -> None:
        """Delete unused bases and all spares. An earlier daemon's spare is unsynced, so it may be damaged."""
        for path in self._folder.glob("*"):
            with contextlib.suppress(FileNotFoundError):
                if path.suffix != ".base" or path.stat().st_nlink == 1:
                    path.unlink()

    async def close(self) -> None:
        for copying in self._copying.values():
            copying.cancel()
        self._ready.clear()
        await asyncio.to_thread(self._sweep)
