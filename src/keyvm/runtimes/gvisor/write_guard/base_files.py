"""The first change to a file of the base, which makes the overlay copy it into the machine's own layer.

An overlay without privileges copies one name only, and so would part a file from its hard links.
"""

import collections
import contextlib
import functools
import os
import stat

from keyvm.runtimes.gvisor.paths import BASE_IN_JAIL, ROOT_IN_GOFER, ROOT_IN_JAIL, UPPER_IN_JAIL
from keyvm.runtimes.gvisor.write_guard.kernel import Kernel
from keyvm.runtimes.gvisor.write_guard.quota import Quota
from keyvm.runtimes.gvisor.write_guard.usage import find

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class BaseFiles:
    def __init__(self, kernel: Kernel, quota: Quota) -> None:
        self._jail = kernel.jail
        self._quota = quota

    @functools.cached_property
    def _names(self) -> dict[int, list[str]]:
        """Return the paths of each file of the base that has several, by its inode number."""
        names = collections.defaultdict(list)
        for entry in find(self._jail + BASE_IN_JAIL, "-type", "f", "-links", "+1", "-printf", r"%i /%P\0"):
            inode, _, path = entry.partition(b" ")
            names[int(inode)].append(os.fsdecode(path))
        return names

    def before_change(self, reference: str, status: os.stat_result, *, keeps_content: bool = True) -> int:
        """Count the copy, and link the file's other names to it. Return an errno, or 0 to allow the change.

        `reference` is the path of one of the kernel's descriptors, or of a name in such a folder.
        """
        is_linked = status.st_nlink > 1
        if not stat.S_ISREG(status.st_mode) or not (is_linked or (keeps_content and status.st_blocks)):
            return 0
        if not (path := self._path_in_base(reference, status)):
            return 0
        if refusal := self._quota.take(status.st_blocks * 512):
            return refusal
        for other in self._names.get(status.st_ino, ()) if is_linked else ():
            # The guest may have deleted or replaced the other name.
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if other != path and self._is_unchanged(other, status):
                    self._link(path, other)
        return 0

    def _path_in_base(self, reference: str, status: os.stat_result) -> str | None:
        name = reference.split("/")[5:]
        with contextlib.suppress(OSError):
            start = os.readlink(reference.removesuffix("/" + name[0]) if name else reference)
            path = "/".join([start.removeprefix(ROOT_IN_GOFER), *name])
            return path if self._is_unchanged(path, status) else None
        return None

    def _is_unchanged(self, path: str, status: os.stat_result) -> bool:
        if os.access(self._jail + UPPER_IN_JAIL + path, os.F_OK, follow_symlinks=False):
            return False
        return os.lstat(self._jail + ROOT_IN_JAIL + path).st_ino == status.st_ino

    def _open_parent(self, path: str, descriptors: contextlib.ExitStack) -> int:
        """Open a path's folder without following the guest's links, since the guard is outside the jail."""
        folder = os.open(self._jail + ROOT_IN_JAIL, _FOLDER)
        descriptors.callback(os.close, folder)
        for name in path.split("/")[1:-1]:
            folder = os.open(name, _FOLDER, dir_fd=folder)
            descriptors.callback(os.close, folder)
        return folder

    def _link(self, path: str, other: str) -> None:
        with contextlib.ExitStack() as descriptors:
            source = self._open_parent(path, descriptors)
            target = self._open_parent(other, descriptors)
            times = os.fstat(target)
            draft = f".keyvm-{os.urandom(8).hex()}"
            os.link(
                os.path.basename(path), draft, src_dir_fd=source, dst_dir_fd=target, follow_symlinks=False
            )
            os.rename(draft, os.path.basename(other), src_dir_fd=target, dst_dir_fd=target)
            os.utime(target, ns=(times.st_atime_ns, times.st_mtime_ns))
