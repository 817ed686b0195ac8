"""The files of a gVisor machine."""

import os
from pathlib import Path

from keyvm.host.files import link_or_copy
from keyvm.runtimes.folder import Folder, Seal, new_stamp


class GvisorFolder(Folder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # Holds the overlay's upper layer. At rest it may be an archive, which its owner can copy and delete.
        self.disk = path / "disk"
        self.packed_disk = path / "disk.tar"
        self.disk_stamp = self.disk / "stamp", 0
        self.image_folder = path / "image"
        self.image = [self.image_folder / name for name in ("checkpoint.img", "pages_meta.img", "pages.img")]

    def drop_image(self) -> None:
        for path in self.image_folder.glob("*"):
            path.unlink(missing_ok=True)

    def new_image(self) -> list[int]:
        """Descriptors to write it to."""
        self.drop_image()
        self.image_folder.mkdir(exist_ok=True)
        return [os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600) for path in self.image]

    def stamp_image(self) -> None:
        """After what runsc reads, so that the seal can tell each save's pages from another's."""
        with self.image[-1].open("ab") as pages:
            pages.write(new_stamp())

    def take_image_of(self, source: "GvisorFolder", seal: Seal) -> list[Path]:
        """An image never changes, so copies share its files."""
        self.image_folder.mkdir()
        for theirs, ours in zip(source.image_of(seal), self.image_of(seal), strict=True):
            link_or_copy(theirs, ours)
        return self.image_of(seal)
