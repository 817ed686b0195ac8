"""Deleting machines' folders in the background, since a disk of many files takes seconds to remove."""

import asyncio
import logging
import shutil
import uuid
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.contract import MachineError
from keyvm.runtimes.gvisor.trees import Trees

# With less room than this, whoever deletes probably needs the space at once.
_AMPLE_BYTES = 8 << 30
_log = logging.getLogger(__name__)


class Trash:
    def __init__(self, folder: Path, trees: Trees) -> None:
        self._folder = folder
        self._trees = trees
        self._removals: set[asyncio.Task[None]] = set()
        self._one_at_a_time = asyncio.Lock()

    async def take(self, folder: Path) -> None:
        """Take a folder away at once. If the daemon dies, the next one passes what is left here again."""
        try:
            if shutil.disk_usage(folder).free < _AMPLE_BYTES:
                await self._trees.remove(folder)
                return
            self._folder.mkdir(exist_ok=True)
            moved = folder.rename(self._folder / uuid.uuid4().hex)
        except OSError:
            # It may be missing, or on another file system.
            await self._trees.remove(folder)
            return
        removal = asyncio.create_task(self._remove(moved))
        self._removals.add(removal)
        removal.add_done_callback(self._removals.discard)

    async def _remove(self, folder: Path) -> None:
        async with self._one_at_a_time:
            try:
                await self._trees.remove(folder)
            except (KeyvmError, MachineError, OSError) as error:
                _log.warning("a deleted machine's files stay until the next start: %s", error)

    async def wait_until_empty(self) -> None:
        while self._removals:
            await asyncio.wait(self._removals)
