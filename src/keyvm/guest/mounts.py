"""Putting host folders, volumes and the private folders in them where the user wants them."""

import contextlib
import os

from keyvm.guest import libc
from keyvm.guest.users import User
from keyvm.protocol import methods

SHARES = "/run/keyvm/shares"
_PRIVATE = "/var/lib/keyvm/private"


class _PlacedMount(methods.Mount):
    source: str


class Mounts:
    """This class serves a kernel that has the folders in SHARES already, and caches nothing about them."""

    def __init__(self) -> None:
        self._mounts: list[_PlacedMount] = []
        self._owner: User | None = None

    @property
    def _paths(self) -> list[str]:
        return [mount["guest_path"] for mount in self._mounts]

    @property
    def roots(self) -> tuple[str, ...]:
        """Return the paths of the mounts whose files can change under the guest."""
        return tuple(mount["guest_path"] + "/" for mount in self._mounts if not mount.get("is_fixed"))

    @property
    def private_folders(self) -> list[str]:
        return [f"{mount['guest_path']}/{path}" for mount in self._mounts for path in mount["private"]]

    @property
    def protected_folders(self) -> list[str]:
        return [mount["guest_path"] for mount in self._mounts if mount.get("is_protected")]

    def configure(self, mounts: list[methods.Mount], owner: User, host_open_files: int) -> None:
        self._owner = owner
        wanted: list[_PlacedMount] = [
            {**mount, "source": self._source_of(mount, at)} for at, mount in enumerate(mounts)
        ]
        wanted.sort(key=lambda mount: mount["guest_path"])
        if wanted != self._mounts:
            # A newer folder for the same path covers the old one, in which processes may have files open.
            earlier = {*self._paths, *self.private_folders}
            self._mounts = wanted
            for path in sorted(earlier - {*self._paths, *self.private_folders}, reverse=True):
                with contextlib.suppress(OSError):
                    libc.unmount(path, libc.MNT_DETACH)
            for path in self._paths:
                self._make_way(os.path.dirname(path))
            self.refresh()

    def _make_way(self, folder: str) -> None:
        """Make the folders above a mount exist and be passable, even below /root or a user's home."""
        if folder == "/" or f"{folder}/".startswith(tuple(f"{path}/" for path in self._paths)):
            return
        self._make_way(above := os.path.dirname(folder))
        with contextlib.suppress(OSError):
            if not os.path.exists(folder):
                os.mkdir(folder)
                os.chown(folder, os.stat(above).st_uid, os.stat(above).st_gid)
            elif (
                self._owner
                and (status := os.stat(folder)).st_uid != self._owner.uid
                and not status.st_mode & 1
            ):
                os.chmod(folder, status.st_mode | 0o011)

    def _source_of(self, mount: methods.Mount, at: int) -> str:
        """Return where a mount's share is. A host folder's slot is its place in the list."""
        return f"{SHARES}/{mount.get('slot', at)}"

    def refresh(self) -> None:
        """Bind each mount again, since the kernel detaches one when the host replaces its folder."""
        for mount in self._mounts:
            self._bind(mount["source"], mount["guest_path"])
            for path in mount["private"]:
                target = f"{mount['guest_path']}/{path}"
                # Once the project has dropped the folder above, that is not made again.
                if os.path.isdir(os.path.dirname(target)) or not os.path.exists(_PRIVATE + target):
                    self._bind(_PRIVATE + target, target)

    def drop_unused(self) -> None:
        """Forget the names that no process uses."""

    def _bind(self, source: str, target: str) -> None:
        # The bind fails while the host folder is missing, or if the user has put a file there.
        with contextlib.suppress(OSError):
            if os.path.exists(target) and os.path.exists(source) and os.path.samefile(source, target):
                return
            if not os.path.exists(target):
                # A mount of a folder that has vanished stays, and answers everything with an error.
                with contextlib.suppress(OSError):
                    libc.unmount(target, libc.MNT_DETACH)
            os.makedirs(target, exist_ok=True)
            if not os.path.exists(source) and self._owner:
                os.makedirs(source)
                os.chown(source, self._owner.uid, self._owner.gid)
            libc.mount(source, target, flags=libc.MS_BIND)


def paths_in_use() -> set[str]:
    """Return the working folders and the open files of all processes."""
    paths = set()
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            for name in ("../cwd", *os.listdir(f"/proc/{pid}/fd")) if os.readlink(f"/proc/{pid}/exe") else ():
                with contextlib.suppress(OSError):
                    paths.add(os.readlink(f"/proc/{pid}/fd/{name}"))
    return paths
