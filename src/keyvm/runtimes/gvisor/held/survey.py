"""Comparing the dentries in a new image with the descriptors of the kernel's process, which is paused."""

import contextlib
import os
import stat

from keyvm.protocol.held import files_to_copy
from keyvm.runtimes.gvisor.held.dentries import Dentries, Dentry
from keyvm.runtimes.gvisor.held.records import Record, generation_of
from keyvm.runtimes.gvisor.held.stand_ins import StandIns
from keyvm.runtimes.gvisor.paths import ROOT_IN_GOFER, SHARES


class TooMuchHeldError(Exception):
    """Copies of the deleted files would be larger than the machine's disk."""


def stand_in_name(dentry: Dentry) -> str:
    """Return a plain name for a dentry's stand-in. An earlier save may have given it a name with slashes."""
    name = os.path.basename(dentry.name)
    return "folder" if name in ("", ".", "..") else name


class Survey:
    def __init__(self, dentries: Dentries, kernel_pid: int, fixed_shares: list[int]) -> None:
        self._dentries = dentries
        self._descriptors = f"/proc/{kernel_pid}/fd"
        self._fixed = tuple(f"{SHARES}/{number}/" for number in fixed_shares)
        roots = {one.mount_point: one for one in dentries.all.values() if not one.parent}
        self.root = self._source(roots["/"])
        self._written = dentries.open_for_writing()

    def _source(self, dentry: Dentry) -> str:
        return f"{self._descriptors}/{dentry.descriptor}"

    def _leads_to(self, path: str, dentry: Dentry) -> bool:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return os.path.samestat(os.lstat(path), os.stat(self._source(dentry)))
        return False

    def _has_its_name(self, dentry: Dentry, parent: Dentry) -> bool:
        is_in_tree = parent.has_child(dentry) and not dentry.is_dead
        return is_in_tree and self._leads_to(f"{self._source(parent)}/{dentry.name}", dentry)

    def _moved_to(self, dentry: Dentry) -> str | None:
        """Return the file's new path, if the host has renamed it or a folder above it within its share."""
        with contextlib.suppress(OSError):
            path = os.readlink(self._source(dentry)).removeprefix(ROOT_IN_GOFER)
            if path.startswith(SHARES + "/") and self._leads_to(self.root + path, dentry):
                return path
        return None

    def _record(self, dentry: Dentry, path: str | None, has_its_name: bool) -> Record:
        record = Record(dentry.id, path, has_its_name, dentry.mode, False, self._dentries.is_in_use(dentry))
        if stat.S_ISREG(record.mode):
            status = os.stat(self._source(dentry))
            record.is_writable = dentry.id in self._written
            record.name = stand_in_name(dentry)
            record.inode = status.st_ino
            record.size = status.st_size
            record.mtime_ns = status.st_mtime_ns
            if path and record.is_in_use:
                record.generation = generation_of(self._source(dentry))
        return record

    def records(self) -> list[Record]:
        """List the dentries that have lost their name, and those in host folders, which may yet lose it."""
        records = []
        paths: dict[int, str] = {}
        for dentry in self._dentries.parents_first():
            if not dentry.parent:
                paths[dentry.id] = dentry.mount_point.rstrip("/")
                continue
            parent = self._dentries.all[dentry.parent]
            path = f"{paths.get(parent.id)}/{dentry.name}"
            # A restore always has a folder for a share, even if the host's is gone.
            if paths.get(parent.id) == SHARES and parent.has_child(dentry):
                paths[dentry.id] = path
            elif parent.id in paths and self._has_its_name(dentry, parent):
                paths[dentry.id] = path
                if path.startswith(SHARES + "/") and not path.startswith(self._fixed):
                    records.append(self._record(dentry, path, has_its_name=True))
            else:
                records.append(self._record(dentry, self._moved_to(dentry), has_its_name=False))
        return records

    def keep_contents(self, records: list[Record], stand_ins: StandIns, most_bytes: int) -> None:
        """Make stand-ins with the content of the files in use. Raises TooMuchHeldError."""
        files = [one for one in records if one.is_in_use and stat.S_ISREG(one.mode)]
        backed_up = files_to_copy({one.inode: one.size for one in files if one.path})
        copied = set()
        for record in files:
            dentry = self._dentries.all[record.dentry]
            source = self._source(dentry)
            record.has_content = not record.path or record.inode in backed_up
            if not record.has_content:
                continue
            if record.path or not stand_ins.link(source, dentry.id, stand_in_name(dentry)):
                if not record.path and record.inode not in copied:
                    copied.add(record.inode)
                    most_bytes -= os.stat(source).st_blocks * 512
                if most_bytes < 0:
                    raise TooMuchHeldError(f"With {dentry.name!r}, the deleted files exceed disk_gib.")
                stand_ins.copy(source, dentry.id, stand_in_name(dentry))
