"""Host folders over virtiofs, and forgetting what the kernel has cached about them."""

import asyncio
import contextlib
import os

from keyvm.guest import libc
from keyvm.guest.mounts import SHARES, Mounts, paths_in_use
from keyvm.guest.process_groups import Supervisor
from keyvm.guest.users import User
from keyvm.protocol import methods

# This file is on another file system, so linking it into a share always fails.
_UNLINKABLE = "/run/keyvm/boot_id"
_NOTHING = "/run/keyvm/nothing"
_WATCH_SECONDS = 0.5


class VirtiofsMounts(Mounts):
    def __init__(self, supervisor: Supervisor, mounted: list[str]) -> None:
        """Take the shares that are `mounted` already. Without any, all come through one device."""
        super().__init__()
        self._file_systems = mounted
        self._supervisor = supervisor
        self._spare_names = 0
        self._names_when_dropped = 0
        self._watch: asyncio.TimerHandle | None = None

    def configure(self, mounts: list[methods.Mount], owner: User, host_open_files: int) -> None:
        self._spare_names = host_open_files // 3
        if mounts and not self._file_systems:
            os.mkdir(SHARES)
            libc.mount("shares", SHARES, "virtiofs")
            self._file_systems = [SHARES]
        super().configure(mounts, owner, host_open_files)

    def _source_of(self, mount: methods.Mount, at: int) -> str:
        """Give a missing folder an empty, read-only source. Its device would take writes to nowhere."""
        if not mount.get("is_missing"):
            return super()._source_of(mount, at)
        if not os.path.isdir(_NOTHING):
            os.mkdir(_NOTHING)
            libc.mount("tmpfs", _NOTHING, "tmpfs", libc.MS_RDONLY, "mode=755")
        return _NOTHING

    def refresh(self) -> None:
        """Make host changes visible now. The kernel would go on trusting its cache for a second."""
        if not self._mounts:
            return
        self.drop_unused()
        # A remount keeps the names that are in use.
        held = [*(paths_in_use() if self._supervisor.any_user_process() else ()), *self.private_folders]
        names = {above for path in held for above in _with_parents(path) if above.startswith(self.roots)}
        for name in (*sorted(names), *(mount["source"] for mount in self._mounts)):
            look_up_again(name)
        super().refresh()
        if not self._watch:
            self._watch = asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._limit_cached_names)

    def drop_unused(self) -> None:
        """Remount each share, which drops the cached names of that file system alone."""
        if self._mounts:
            for root in self._file_systems:
                with contextlib.suppress(OSError):
                    libc.mount("", root, flags=libc.MS_REMOUNT | self._flags_of(root))
            self._names_when_dropped = _count_cached_names()

    def _flags_of(self, root: str) -> int:
        return 0 if root == SHARES else os.statvfs(root).f_flag & libc.MS_RDONLY

    def _limit_cached_names(self) -> None:
        """Drop cached names when they grow many, since each costs the host one of its descriptors."""
        if _count_cached_names() > self._names_when_dropped + self._spare_names:
            self.drop_unused()
        self._watch = None
        if self._supervisor.any_user_process():
            self._watch = asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._limit_cached_names)


def look_up_again(path: str) -> None:
    """Make the kernel ask the host about a name, as it does before any link. The link then fails."""
    with contextlib.suppress(OSError):
        os.link(_UNLINKABLE, path)


def _count_cached_names() -> int:
    with open("/proc/sys/fs/dentry-state", "rb", buffering=0) as state:
        return int(state.read().split()[0])


def _with_parents(path: str) -> list[str]:
    return [path[:end] for end, character in enumerate(path + "/") if character == "/"]
