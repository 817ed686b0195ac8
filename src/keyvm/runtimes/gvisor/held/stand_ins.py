"""The folder of stand-ins on a machine's disk. It has a folder for each dentry, named by its id."""

import contextlib
import os
import shutil
import stat

from keyvm.runtimes.gvisor.paths import STAND_INS

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_PARENT, _NAME = STAND_INS.strip("/").split("/")


def _open_folder(parent: int, name: str) -> int:
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, 0o755, dir_fd=parent)
    return os.open(name, _FOLDER, dir_fd=parent)


class StandIns:
    """Root in the guest can reach this folder, so no link in it is followed. The guest must be paused."""

    def __init__(self, root: str) -> None:
        self._parent = _open_folder(os.open(root, os.O_RDONLY | os.O_DIRECTORY), _PARENT)
        # Two names of one file must remain one file.
        self._copies: dict[tuple[int, int], str] = {}

    def clear(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISDIR(os.lstat(_NAME, dir_fd=self._parent).st_mode):
                shutil.rmtree(_NAME, dir_fd=self._parent)
            else:
                os.unlink(_NAME, dir_fd=self._parent)

    def folder(self, dentry: int) -> str:
        """Make a dentry's folder, and return a path to it that is valid for as long as this process lives."""
        held = _open_folder(self._parent, _NAME)
        os.close(_open_folder(held, str(dentry)))
        os.close(held)
        return f"/proc/self/fd/{self._parent}/{_NAME}/{dentry}"

    def link(self, source: str, dentry: int, name: str) -> bool:
        """Try a hard link as the stand-in, which works for a file on the disk that has another name."""
        folder = os.open(self.folder(dentry), _FOLDER)
        try:
            os.link(source, name, dst_dir_fd=folder, follow_symlinks=True)
        except OSError:
            return False
        finally:
            os.close(folder)
        return True

    def copy(self, source: str, dentry: int, name: str) -> None:
        # This imports psutil, for which a wake should not have to wait.
        from keyvm.runtimes.host.files import data_ranges

        status = os.stat(source)
        target = f"{self.folder(dentry)}/{name}"
        if first := self._copies.get((status.st_dev, status.st_ino)):
            os.link(first, target)
            return
        self._copies[status.st_dev, status.st_ino] = target
        with open(source, "rb", buffering=0) as original, open(target, "xb", buffering=0) as copy:
            for start, end in data_ranges(original.fileno()):
                copy.seek(start)
                while start < end and (
                    sent := os.sendfile(copy.fileno(), original.fileno(), start, end - start)
                ):
                    start += sent
            copy.truncate(status.st_size)
        os.chown(target, status.st_uid, status.st_gid)
        os.chmod(target, stat.S_IMODE(status.st_mode))
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))

    def make_empty(self, dentry: int, name: str, mode: int) -> None:
        """Make an empty stand-in for a folder, or for a file whose content nobody will ask for."""
        target = f"{self.folder(dentry)}/{name}"
        with contextlib.suppress(FileExistsError):
            if stat.S_ISDIR(mode):
                os.mkdir(target)
                os.chmod(target, 0o755)
            elif stat.S_ISLNK(mode):
                os.symlink(name, target)
            else:
                os.mknod(target, mode)
