"""QEMU processes on standby, which have loaded the machines that were saved last and wait for a restore."""

from pathlib import Path

from keyvm.runtimes.folder import Seal
from keyvm.runtimes.qemu.folder import QemuFolder
from keyvm.runtimes.qemu.machine import QemuMachine


class Standby:
    """Callers hold the machine's folder. A guest on standby has not run, so killing it loses nothing."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._machines: dict[Path, tuple[QemuMachine, Seal | None]] = {}

    def keep(self, machine: QemuMachine) -> None:
        self._machines[machine.folder.path] = machine, machine.folder.read_seal()
        if len(self._machines) > self.most:
            self._machines.pop(next(iter(self._machines)))[0].end()

    async def take(self, files: QemuFolder) -> QemuMachine | None:
        machine, seal = self._machines.get(files.path, (None, None))
        if machine and machine.is_alive and seal == files.read_seal():
            return self._machines.pop(files.path)[0]
        await self.dismiss(files.path)
        return None

    async def dismiss(self, folder: Path) -> None:
        if waiting := self._machines.pop(folder, None):
            await waiting[0].kill()

    async def close(self) -> None:
        for folder in list(self._machines):
            await self.dismiss(folder)
