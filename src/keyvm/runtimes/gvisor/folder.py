"""The files of a gVisor machine."""

import contextlib
import os
import zlib
from pathlib import Path

from keyvm.runtimes.folder import Folder, Seal, new_stamp
from keyvm.runtimes.gvisor.patches import EPOCHS
from keyvm.runtimes.host.files import link_or_copy

_STAMP = "user.keyvm.stamp"
# The guest's main user is the host's user. If the host's programs could enter the disk, a link in a mounted
# project could lead the host's git to a repository of the guest's, and make it run that one's hooks.
_CLOSED = 0o600


class GvisorFolder(Folder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # This has the overlay's upper layer. At rest it may be an archive, which the user can copy or delete.
        self.disk = path / "disk"
        self.upper = self.disk / "upper"
        self.disk_usage = path / "disk.usage"
        self.disk_birth = path / "disk.birth"
        self.packed_disk = path / "disk.tar"
        # This is where earlier releases put the stamp.
        self.disk_stamp = self.disk / "stamp", 0
        # This lists the numbers of the running machine's shares whose files never change.
        self.fixed_shares = path / "runsc.fixed"
        # This file exists if the patches do not fit the running machine's runsc.
        self.unpatched_mark = path / "runsc.unpatched"
        self.image_folder = path / "image"
        self.state = self.image_folder / "checkpoint.img"
        self._from_runsc = [self.state, self.image_folder / "pages_meta.img", self.image_folder / "pages.img"]
        # An image has these two only if its processes hold deleted files, or files in host folders.
        self.changed_state = self.image_folder / "changed.img"
        self.held_records = self.image_folder / "held.json"
        # These two are made for one restore.
        self.repaired_state = self.image_folder / "repaired.img"
        self.lost_dentries = self.image_folder / "lost.json"

    @property
    def image(self) -> list[Path]:
        return [*self._from_runsc, *filter(Path.exists, (self.changed_state, self.held_records))]

    def counted_bytes(self) -> int:
        """Return the write guard's count, which is at least what the disk's files take, or else 0."""
        with contextlib.suppress(FileNotFoundError):
            return int.from_bytes(self.disk_usage.read_bytes()[:8], "little")
        return 0

    def epoch(self) -> int:
        """Return a number that differs for each copy of the disk.

        A copy's files have other inode numbers on the host, but those that are open keep the numbers that
        the guest knows. The epoch is part of each new number, so that the two kinds cannot meet.
        """
        if not self.disk_birth.exists():
            self.disk_birth.touch()
        return zlib.crc32(b"%d" % self.disk_birth.stat().st_ctime_ns) % EPOCHS

    def _stamp_disk(self, stamp: bytes) -> None:
        if self.disk.exists():
            os.setxattr(self.disk, _STAMP, stamp)
            self.close_disk()

    def close_disk(self) -> None:
        self.disk.chmod(_CLOSED)

    def _disk_fits(self, seal: Seal) -> bool:
        if not self.disk.exists():
            return True
        if _STAMP in os.listxattr(self.disk):
            return os.getxattr(self.disk, _STAMP) == seal.generation.encode()
        # A copy of the home may have lost the attribute.
        with contextlib.suppress(PermissionError):
            return super()._disk_fits(seal)
        return True

    @property
    def has_stand_ins(self) -> bool:
        """Tell whether the save of this image left stand-ins for held files on the disk."""
        return self.changed_state.exists() or self.held_records.exists()

    def drop_image(self) -> None:
        for path in self.image_folder.glob("*"):
            path.unlink(missing_ok=True)

    def new_image(self) -> list[int]:
        """Replace the image with empty files, and return descriptors for runsc to write to."""
        self.drop_image()
        self.image_folder.mkdir(exist_ok=True)
        return [os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600) for path in self._from_runsc]

    def stamp_image(self) -> None:
        """Append a stamp, which runsc does not read, so that the seal can tell each save's pages apart."""
        with self._from_runsc[-1].open("ab") as pages:
            pages.write(new_stamp())

    def take_image_of(self, source: "GvisorFolder", seal: Seal) -> list[Path]:
        """Share another machine's image through hard links, which is safe because it never changes."""
        self.image_folder.mkdir()
        for theirs, ours in zip(source.image_of(seal), self.image_of(seal), strict=True):
            link_or_copy(theirs, ours)
        return self.image_of(seal)
