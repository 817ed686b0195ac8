"""The files of a QEMU machine.

*Private memory* is all in the file `memory`. *Copy-on-write memory* maps `base`, which other machines may
share, and its changed pages are in the process or in a file. Only the seal says which of these files count.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from keyvm.runtimes import compression, pages
from keyvm.runtimes.folder import COMPRESSED, Folder, Seal, new_stamp
from keyvm.runtimes.host.files import copy_sparse, link_or_copy
from keyvm.runtimes.host.usage import allocated_bytes
from keyvm.runtimes.qemu.disk import STAMP_OFFSET, Disk

# Copy-on-write memory pays only for few changes, since each save writes them and each restore reads them.
_FEW_CHANGES_BYTES = 128 << 20
_FEW_CHANGES_SHARE = 0.25
_CONFIGURATION_SECTION = b"\x07"


class QemuFolder(Folder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.disk = Disk(path)
        self.disk_stamp = self.disk.top, STAMP_OFFSET
        self.memory = path / "memory"
        self.base = path / "base"
        self.changes = path / "changes"
        self.delta = path / "thinned"
        self.state = path / "state"
        # This holds memory that is plugged in later, and has holes wherever there is none.
        self.growth = path / "growth"
        # A reader gets this copy of `growth`, since QEMU punches holes in it and so must be able to write.
        self.reader_growth = path / "borrower.growth"

    @property
    def ram_bytes(self) -> int:
        return self.read_description()[0].memory_mib << 20

    @property
    def few_changes_bytes(self) -> float:
        return max(_FEW_CHANGES_BYTES, allocated_bytes(self.base) * _FEW_CHANGES_SHARE)

    @property
    def devices(self) -> list[Path]:
        return [self.state, *([self.growth] if self.growth.exists() else [])]

    def base_of(self, path: Path) -> Path | None:
        return self.base if path == self.memory and self.base.exists() else None

    def state_names_its_machine(self) -> bool:
        with self.state.open("rb") as state:
            return state.read(9).endswith(_CONFIGURATION_SECTION)

    def stamp_memory(self, image: list[Path]) -> None:
        """Write a stamp past the end of the guest's memory, by which the seal tells saves apart."""
        blueprint, _ = self.read_description()
        for path, mib in ((self.memory, blueprint.memory_mib), (self.growth, blueprint.growth_mib)):
            if path in image:
                with path.open("r+b") as file:
                    file.seek(mib << 20)
                    file.write(new_stamp().ljust(pages.PAGE))

    def keep_changes(self, runs: Iterable[pages.Run], are_few: bool) -> list[Path]:
        """Store the changed pages of copy-on-write memory, and return the files that now hold the memory."""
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
        """Tell whether private memory is near enough to its base to be stored as a delta.

        virtiofsd must see the guest's memory, so a machine with shared folders would have to copy it back.
        """
        if self.memory.name not in seal.files or not self.base.exists():
            return False
        has_grown = allocated_bytes(self.memory) - allocated_bytes(self.base) > self.few_changes_bytes
        return not has_grown and not self.read_description()[0].shares_folders

    def write_delta(self, is_wanted: Callable[[], bool]) -> list[Path]:
        """Write the delta to a file of its own, since a resumed machine may be writing `changes`."""
        size = self.ram_bytes
        most = self.few_changes_bytes
        self.delta.unlink(missing_ok=True)
        with self.delta.open("wb") as delta:
            runs = pages.differences(self.memory, self.base, size)
            pages.write(
                delta, size, compression.while_wanted(runs, lambda: is_wanted() and delta.tell() < most)
            )
        return [self.base, self.delta, *self.devices]

    def turn_memory_into_base(self, seal: Seal) -> None:
        """Make the saved private memory a base that copies can share. No data is copied."""
        self.base.unlink(missing_ok=True)
        os.link(self.memory, self.base)
        self.reseal(seal, [self.base, *self.devices])

    def take_disk_of(self, source: "QemuFolder") -> None:
        copy_sparse(source.description, self.description)
        self.disk.take_from(source.disk)

    def take_image_of(self, source: "QemuFolder", image: list[Path]) -> list[Path]:
        """Copy another machine's image, and return the copies. Files that never change are shared."""
        for path in image:
            is_fixed = path in (source.base, source.changes, source.delta) or path.suffix == COMPRESSED
            (link_or_copy if is_fixed else copy_sparse)(path, self.path / path.name)
        if source.base.exists() and not self.base.exists():
            link_or_copy(source.base, self.base)
        return [self.path / path.name for path in image]

    def drop_used_files(self, *, is_copy_on_write: bool) -> None:
        """Delete the files that the machine no longer needs once its image is used up."""
        # An interrupted `turn_memory_into_base` leaves the memory under both names.
        if not is_copy_on_write and self.base.exists() and self.base.samefile(self.memory):
            self.base.unlink()
        self.disk.drop_unused()
        used = [self.disk.merge_draft, self.changes, self.delta, *([self.memory] if is_copy_on_write else [])]
        for path in itertools.chain(used, self.path.glob(f"*{COMPRESSED}")):
            path.unlink(missing_ok=True)
