"""The files of a QEMU machine.

It *owns* its RAM if that is in `memory`. Otherwise it *borrows* `base`, which others may share, and what it
has changed is in its process or in `changes`. Only the seal says which of these files count.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from keyvm.runtimes import compression, pages
from keyvm.runtimes.folder import COMPRESSED, STAMP_BYTES, Folder, Seal, new_stamp
from keyvm.runtimes.host.files import copy_sparse, link_or_copy

# The header of a qcow2 file has its first cluster to itself, and uses only the start.
_STAMP_IN_DISK = 65536 - STAMP_BYTES
# A borrower writes its changes at every save, and reads them at every restore.
_FEW_CHANGES_BYTES = 128 << 20
_FEW_CHANGES_SHARE = 0.25
_CONFIGURATION_SECTION = b"\x07"


def _allocated(path: Path) -> int:
    return path.stat().st_blocks * 512


class QemuFolder(Folder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.disk = path / "disk.qcow2"
        self.disk_stamp = self.disk, _STAMP_IN_DISK
        self.memory = path / "memory"
        self.base = path / "base"
        self.changes = path / "changes"
        self.delta = path / "thinned"
        self.state = path / "state"
        # Memory that is plugged in later. It is a hole wherever there is none.
        self.growth = path / "growth"
        # A reader's copy of it. QEMU punches holes in that file, so it cannot be given read-only.
        self.reader_growth = path / "borrower.growth"

    @property
    def ram_bytes(self) -> int:
        return self.read_description()[0].memory_mib << 20

    @property
    def few_changes_bytes(self) -> float:
        return max(_FEW_CHANGES_BYTES, _allocated(self.base) * _FEW_CHANGES_SHARE)

    @property
    def devices(self) -> list[Path]:
        return [self.state, *([self.growth] if self.growth.exists() else [])]

    def base_of(self, path: Path) -> Path | None:
        return self.base if path == self.memory and self.base.exists() else None

    def state_names_its_machine(self) -> bool:
        with self.state.open("rb") as state:
            return state.read(9).endswith(_CONFIGURATION_SECTION)

    def stamp_memory(self, image: list[Path]) -> None:
        """Past the end of what the guest has, so that the seal can tell each save's files from another's."""
        blueprint, _ = self.read_description()
        for path, mib in ((self.memory, blueprint.memory_mib), (self.growth, blueprint.growth_mib)):
            if path in image:
                with path.open("r+b") as file:
                    file.seek(mib << 20)
                    file.write(new_stamp().ljust(pages.PAGE))

    def keep_changes(self, runs: Iterable[pages.Run], are_few: bool) -> list[Path]:
        """Those of a borrower. Returns the files that hold its memory."""
        if not are_few:
            pages.rebuild(self.memory, self.base, self.ram_bytes, runs)
            return [self.memory]
        self.changes.unlink(missing_ok=True)
        with self.changes.open("wb") as changes:
            pages.write(changes, self.ram_bytes, runs)
        return [self.base, self.changes]

    def changes_of(self, seal: Seal) -> Iterator[pages.Run]:
        for path in (self.changes, self.delta):
            if seal.has(path.name):
                with path.open("rb") as changes:
                    yield from pages.read(changes)[1]

    def suits_delta(self, seal: Seal) -> bool:
        """virtiofsd must see the guest's memory, so a machine with folders would have to copy it back."""
        if self.memory.name not in seal.files or not self.base.exists():
            return False
        has_grown = _allocated(self.memory) - _allocated(self.base) > self.few_changes_bytes
        return not has_grown and not self.read_description()[0].shares_folders

    def write_delta(self, is_wanted: Callable[[], bool]) -> list[Path]:
        """Not into `changes`, which a machine that has been resumed meanwhile may be writing."""
        size, most = self.ram_bytes, self.few_changes_bytes
        self.delta.unlink(missing_ok=True)
        with self.delta.open("wb") as delta:
            runs = pages.differences(self.memory, self.base, size)
            pages.write(
                delta, size, compression.while_wanted(runs, lambda: is_wanted() and delta.tell() < most)
            )
        return [self.base, self.delta, *self.devices]

    def turn_memory_into_base(self, seal: Seal) -> None:
        """Its memory becomes a base, without a copy."""
        self.base.unlink(missing_ok=True)
        os.link(self.memory, self.base)
        self.reseal(seal, [self.base, *self.devices])

    def take_disk_of(self, source: "QemuFolder") -> None:
        for path in (source.description, source.disk):
            copy_sparse(path, self.path / path.name)

    def take_image_of(self, source: "QemuFolder", image: list[Path]) -> list[Path]:
        """Shares the files that are never written again."""
        for path in image:
            is_fixed = path in (source.base, source.changes, source.delta) or path.suffix == COMPRESSED
            (link_or_copy if is_fixed else copy_sparse)(path, self.path / path.name)
        if source.base.exists() and not self.base.exists():
            link_or_copy(source.base, self.base)
        return [self.path / path.name for path in image]

    def drop_used_files(self, *, is_copy_on_write: bool) -> None:
        """Once the image is used up."""
        # An interrupted `lend` leaves the memory under both names.
        if not is_copy_on_write and self.base.exists() and self.base.samefile(self.memory):
            self.base.unlink()
        used = [self.changes, self.delta, *([self.memory] if is_copy_on_write else [])]
        for path in itertools.chain(used, self.path.glob(f"*{COMPRESSED}")):
            path.unlink(missing_ok=True)
