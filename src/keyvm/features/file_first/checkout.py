"""A tree as a folder of the host, which an execution's machine mounts. Calls block.

It is kept for the next execution, so that only what has changed is ever copied or hashed. It is read only
after its machine has ended, and no link in it is followed.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from keyvm.features.file_first import nodes
from keyvm.features.file_first.nodes import EMPTY, Entry, Trees
from keyvm.store.blobs import Batch

Stamp = tuple[int, int, int]


def _stamp(status: os.stat_result) -> Stamp:
    """Return what shows that a file has changed. A guest can set every time except the ctime."""
    return status.st_ino, status.st_ctime_ns, status.st_size


@contextlib.contextmanager
def _opened_up(path: str, mode: int, needed: int) -> Iterator[None]:
    if mode & needed != needed:
        os.chmod(path, mode | needed)
    try:
        yield
    finally:
        if mode & needed != needed:
            os.chmod(path, mode)


class Checkout:
    def __init__(self, trees: Trees, folder: Path) -> None:
        self._trees = trees
        self.folder = folder
        # This is the tree that the folder holds. It is None if that is unknown, or no tree can hold it.
        self.root: str | None = None
        self._known: dict[str, tuple[Stamp, str]] = {}
        self._size = self._count = 0
        self._is_exact = True

    def check_out(self, root: str) -> None:
        """Make the folder hold this tree. If `self.root` is None, the folder must not exist yet."""
        had, self.root = self.root, None
        if had is None:
            self._known.clear()
            self.folder.mkdir(0o755, parents=True)
        self._update(str(self.folder), had or EMPTY, root)
        self.root = root

    def _update(self, folder: str, old: str, new: str) -> None:
        if old == new:
            return
        before = self._trees.node(old)
        after = self._trees.node(new)
        for name in {name for name, _ in before.items() ^ after.items()}:
            was = before.get(name)
            now = after.get(name)
            path = f"{folder}/{name}"
            if was and was.type == "directory":
                os.chmod(path, 0o700)
                stays = now and now.type == "directory"
                self._update(path, was.content, now.content if now and stays else EMPTY)
                if now and stays:
                    self._finish(path, now)
                    continue
                os.rmdir(path)
            elif was:
                os.unlink(path)
                self._known.pop(path, None)
            if now:
                self._create(path, now)

    def _create(self, path: str, entry: Entry) -> None:
        if entry.type == "symlink":
            os.symlink(entry.content, path)
            os.utime(path, ns=(entry.modified_ns, entry.modified_ns), follow_symlinks=False)
        elif entry.type == "directory":
            os.mkdir(path)
            self._update(path, EMPTY, entry.content)
            self._finish(path, entry)
        else:
            shutil.copyfile(self._trees.blobs.path(entry.content), path)
            self._finish(path, entry)
            self._known[path] = _stamp(os.lstat(path)), entry.content

    def _finish(self, path: str, entry: Entry) -> None:
        os.utime(path, ns=(entry.modified_ns, entry.modified_ns))
        os.chmod(path, entry.mode)

    def store_changes(self, most_gib: int) -> str:
        """Store the folder's content as blobs, and return its root. Raises KeyvmError or OSError."""
        self.root = None
        self._size = 0
        self._count = 0
        self._is_exact = True
        known, self._known = self._known, {}
        self.folder.chmod(0o755)
        with self._trees.blobs.batch() as batch:
            root = nodes.write_node(batch, self._scan(batch, str(self.folder), known, most_gib, 1))
            batch.commit()
        self.root = root if self._is_exact else None
        return root

    def _scan(
        self, batch: Batch, folder: str, known: dict[str, tuple[Stamp, str]], most_gib: int, depth: int
    ) -> dict[str, Entry]:
        node = {}
        for name in os.listdir(folder):
            path = f"{folder}/{name}"
            status = os.lstat(path)
            mode = stat.S_IMODE(status.st_mode)
            at = status.st_mtime_ns
            is_file = stat.S_ISREG(status.st_mode)
            self._size = self._size + status.st_size * is_file
            self._count = self._count + 1
            nodes.require_fitting(self._size, self._count, most_gib)
            if depth > nodes.MAX_DEPTH:
                raise nodes.too_large(f"{nodes.MAX_DEPTH} levels")
            if is_file:
                found = known.get(path)
                self._known[path] = (
                    found if found and found[0] == _stamp(status) else self._store(batch, path, mode)
                )
                node[name] = Entry("file", mode, status.st_size, 0, at, self._known[path][1])
                self._is_exact &= status.st_nlink == 1
            elif stat.S_ISLNK(status.st_mode):
                node[name] = Entry("symlink", 0o777, 0, 0, at, os.readlink(path))
            elif stat.S_ISDIR(status.st_mode):
                with _opened_up(path, mode, 0o500):
                    inner = self._scan(batch, path, known, most_gib, depth + 1)
                node[name] = nodes.as_folder(inner, nodes.write_node(batch, inner), mode, at)
            else:
                self._is_exact = False
        return node

    def _store(self, batch: Batch, path: str, mode: int) -> tuple[Stamp, str]:
        with (
            _opened_up(path, mode, 0o400),
            open(path, "rb") as file,
            contextlib.closing(batch.draft()) as draft,
        ):
            draft.copy_from(file)
        return _stamp(os.lstat(path)), draft.name
