"""Undoing a checkout that ran into a refusal.

Git finds out that it cannot write a file only when it gets to that file, and by then it has changed others.
It does all of that while it holds the index's lock, and it replaces a file by deleting it and creating a new
one. So for as long as a guest holds that lock, the guard keeps each deleted file open, and can put it back.
"""

import contextlib
import os
import stat
from collections.abc import Callable, Collection
from typing import NamedTuple

from keyvm.runtimes.sharing import host_files
from keyvm.runtimes.sharing.host_files import Creator
from keyvm.runtimes.sharing.places import Place


class _Earlier(NamedTuple):
    status: os.stat_result | None
    # A file's descriptor or bytes, or a link's target.
    content: int | bytes | str | None
    was_protected: bool


class Checkout:
    def __init__(self, git_folder: str, work_tree: str, most_files: int) -> None:
        self.git_folder = git_folder
        self.work_tree = work_tree
        self.refused: set[str] = set()
        # These files hold keyvm's set-up. Git believes that it has deleted or replaced them.
        self.kept: set[str] = set()
        # Those of them that it has not created again, and must not find.
        self.masked: set[str] = set()
        self._earlier: dict[str, _Earlier] = {}
        self._spare_descriptors = most_files

    def note(self, place: Place) -> None:
        """Save what is at the path, before git deletes or creates it."""
        if place.path in self._earlier:
            return
        status = host_files.status(place.path)
        content: int | bytes | str | None = None
        with contextlib.suppress(OSError):
            if status and stat.S_ISLNK(status.st_mode):
                content = host_files.read_link(place.path)
            elif status and stat.S_ISREG(status.st_mode):
                if place.is_protected:
                    # The guard may rewrite this one in place.
                    content = host_files.read(place.path)
                elif self._spare_descriptors > 0:
                    content = host_files.open_file(place.path)
                    self._spare_descriptors -= 1
        self._earlier[place.path] = _Earlier(status, content, place.is_protected)

    def has_noted(self, path: str) -> bool:
        return path in self._earlier

    @property
    def new_paths(self) -> list[str]:
        return [path for path, earlier in self._earlier.items() if not earlier.status]

    def undo(self, paths: Collection[str], creator: Creator, is_free: Callable[[str, int], bool]) -> bool:
        """Put back these of git's paths and the folders above them, and return whether all went well.

        Other programs may have changed files meanwhile, and those stay as they are.
        """
        wanted = set(paths)
        for path in paths:
            while (path := os.path.dirname(path)) not in wanted and len(path) > len(self.work_tree):
                wanted.add(path)
        noted = sorted(wanted & self._earlier.keys())
        is_whole = True
        for path in reversed(noted):
            with contextlib.suppress(OSError):
                self._clear(path, self._earlier[path])
        for path in noted:
            earlier = self._earlier[path]
            try:
                # The guest may have made the path a guarded one since it wrote the file that was there.
                if earlier.status and (earlier.was_protected or is_free(path, earlier.status.st_mode)):
                    self._restore(path, earlier.status, earlier.content, creator)
            except OSError:
                is_whole = False
        return is_whole

    def _clear(self, path: str, earlier: _Earlier) -> None:
        if not (now := host_files.status(path)):
            return
        was = stat.S_IFMT(earlier.status.st_mode) if earlier.status else 0
        if stat.S_IFMT(now.st_mode) != was or stat.S_ISLNK(now.st_mode):
            host_files.remove(path, is_folder=stat.S_ISDIR(now.st_mode))

    def _restore(
        self, path: str, status: os.stat_result, content: int | bytes | str | None, creator: Creator
    ) -> None:
        if stat.S_ISDIR(status.st_mode):
            creator.folder(path, status.st_mode)
        elif content is None:
            raise FileNotFoundError(path)
        elif isinstance(content, str):
            creator.link(path, content)
        else:
            creator.replace(path, content, status.st_mode, host_files.times_of(status))

    def close(self) -> None:
        for earlier in self._earlier.values():
            if isinstance(earlier.content, int):
                os.close(earlier.content)
        self._earlier.clear()
