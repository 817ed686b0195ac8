"""Changing a file so that it is whole and on disk when the call answers, or as it was."""

import contextlib
import errno
import os
import shutil
import stat

from keyvm.guest import paths
from keyvm.guest.mounts import SHARES
from keyvm.guest.root_disk import mount_points
from keyvm.guest.users import User
from keyvm.protocol.paths import holds_mount

# This folder has a link to each draft, so that the next boot finds those that a crash has left.
_NOTES = "/var/lib/keyvm/drafts"


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def remove_abandoned_drafts() -> None:
    with contextlib.suppress(OSError):
        os.makedirs(_NOTES, 0o700, exist_ok=True)
        for note in os.scandir(_NOTES):
            _remove(os.readlink(note))
            _remove(note.path)


def sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_no_mount(folder: str) -> None:
    """Refuse a folder that is, or is above, a mount point. Its path must have no links."""
    # Each host folder and volume is also in SHARES, where it need not be a mount of its own.
    if os.path.dirname(folder) == SHARES:
        raise holds_mount(folder, folder)
    for point in sorted(map(os.fsdecode, mount_points())):
        if f"{point}/".startswith(f"{folder}/"):
            raise holds_mount(folder, point)


def remove_tree(folder: str) -> None:
    """Delete a folder unless it holds a mount, which rmtree would empty before it failed."""
    require_no_mount(os.path.realpath(folder))
    shutil.rmtree(folder)


def make_folders(path: str, owner: User) -> None:
    missing = []
    while not os.path.lexists(path):
        missing.append(path)
        path = os.path.dirname(path)
    for folder in reversed(missing):
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)
            os.chown(folder, owner.uid, owner.gid)
            sync_folder(os.path.dirname(folder))


class Draft:
    """A draft is new content in a hidden file beside its target. A link is followed, and so stays a link."""

    def __init__(self, path: str, owner: User, create_parents: bool) -> None:
        self.target = os.path.realpath(path)
        self._owner = owner
        self._folder = os.path.dirname(self.target)
        self._existing()
        if create_parents:
            make_folders(self._folder, owner)
        name = f".keyvm-{os.urandom(8).hex()}"
        self._path = os.path.join(self._folder, name)
        self._note = os.path.join(_NOTES, name)
        with contextlib.suppress(OSError):
            os.symlink(self._path, self._note)
        try:
            self.file = open(os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+b")  # noqa: SIM115
        except OSError:
            _remove(self._note)
            raise

    def _existing(self) -> os.stat_result | None:
        try:
            status = os.stat(self.target)
        except FileNotFoundError:
            return None
        paths.require_regular(self.target, status)
        return status

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.file.close()
        _remove(self._path)
        _remove(self._note)

    def commit(self, mode: str | None, append: bool = False) -> None:
        existing = self._existing()
        self.file.flush()
        # A rename would part a file from its hard links.
        if existing and (append or existing.st_nlink > 1):
            self._copy_into_target(mode, append)
            return
        try:
            self._rename_over_target(existing, mode)
        except OSError as error:
            # A file that is itself a mount point cannot be renamed over.
            if error.errno != errno.EBUSY:
                raise
            self._copy_into_target(mode, append)

    def _rename_over_target(self, existing: os.stat_result | None, mode: str | None) -> None:
        descriptor = self.file.fileno()
        if existing:
            os.fchown(descriptor, existing.st_uid, existing.st_gid)
            with contextlib.suppress(OSError):
                for name in os.listxattr(self.target):
                    os.setxattr(descriptor, name, os.getxattr(self.target, name))
        else:
            os.fchown(descriptor, self._owner.uid, self._owner.gid)
        os.fchmod(descriptor, int(mode, 8) if mode else stat.S_IMODE(existing.st_mode) if existing else 0o644)
        os.fsync(descriptor)
        os.rename(self._path, self.target)
        sync_folder(self._folder)

    def _copy_into_target(self, mode: str | None, append: bool) -> None:
        size = self.file.tell()
        self.file.seek(0)
        with open(self.target, "ab" if append else "r+b") as target:
            if size:
                require_room(target.fileno(), target.tell() + size - os.fstat(target.fileno()).st_size)
            shutil.copyfileobj(self.file, target)
            target.flush()
            if not append:
                target.truncate()
            if mode:
                os.fchmod(target.fileno(), int(mode, 8))
            os.fsync(target.fileno())


def require_room(descriptor: int, size: int) -> None:
    """Fail before the first byte if the disk has no room for the last."""
    space = os.fstatvfs(descriptor)
    if size > space.f_bavail * space.f_frsize:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
