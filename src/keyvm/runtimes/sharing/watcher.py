"""Watches mounted folders on the host, and prints their changes, a batch to a line.

It reads its settings as one line of JSON, and ends when its input does. It is a program of its own because
watchfiles holds the interpreter's lock for as long as it takes to set up its watches.
"""

import contextlib
import json
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from watchfiles._rust_notify import RustNotify, WatchfilesRustInternalError

from keyvm.protocol.methods import HostChange, Kind
from keyvm.runtimes.sharing.rules import Paths

_BATCH = 50
_QUIET_MS = 20
_LONGEST_BURST_MS = 200
# A file system's clock can be this far behind.
_TICK_NS = 10_000_000
# An event may still be on its way while a batch is taken.
_ON_THE_WAY_NS = 500_000_000


class _Entry(NamedTuple):
    inode: int
    is_folder: bool


IsTouched = Callable[[os.DirEntry[str]], bool]


class Tree:
    """This is what a mounted folder held when it was last read. Paths are the host's."""

    def __init__(self, root: str, guest_path: str, skipped: Paths) -> None:
        self.root = root
        self.folders: dict[str, dict[str, _Entry]] = {}
        self._guest_path = guest_path
        self._skipped = skipped
        self._new_folders: list[str] = []

    def take_new_folders(self) -> list[str]:
        new, self._new_folders = self._new_folders, []
        return new

    def _change(self, kind: Kind, path: str, entry: _Entry) -> HostChange:
        in_guest = self._guest_path + path.removeprefix(self.root)
        return {"kind": kind, "path": in_guest, "is_folder": entry.is_folder, "inode": entry.inode}

    def _read(self, folder: str, is_touched: IsTouched) -> tuple[dict[str, _Entry], set[str]]:
        entries: dict[str, _Entry] = {}
        touched: set[str] = set()
        may_skip = self._skipped.lie_below(folder)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
            # The guest can put a link on the way, and must not learn the names in another folder.
            if os.readlink(f"/proc/self/fd/{descriptor}") != folder:
                return entries, touched
            for one in stack.enter_context(os.scandir(descriptor)):
                is_skipped = one.name == ".git" or (may_skip and self._skipped.cover(f"{folder}/{one.name}"))
                with contextlib.suppress(OSError, UnicodeError):
                    if not is_skipped and one.name.encode():
                        entries[one.name] = _Entry(one.inode(), one.is_dir(follow_symlinks=False))
                        if is_touched(one):
                            touched.add(one.name)
        return entries, touched

    def catch_up(self, since_ns: int) -> Iterator[HostChange]:
        """Read the tree for the first time. Of what has changed since then, only the presence is known."""
        waiting = [self.root]
        while waiting:
            folder = waiting.pop()
            self._new_folders.append(folder)
            self.folders[folder], touched = self._read(folder, _changed_since(since_ns))
            for name, entry in self.folders[folder].items():
                if entry.is_folder:
                    waiting.append(f"{folder}/{name}")
                if name in touched:
                    yield self._change("created", f"{folder}/{name}", entry)

    def compare(self, top: str, is_touched: IsTouched) -> Iterator[HostChange]:
        """Read a folder again, with all that is new below it."""
        waiting = [top] if top in self.folders else []
        while waiting:
            folder = waiting.pop()
            before = self.folders.get(folder, {})
            after, touched = self._read(folder, is_touched)
            for name, old in before.items():
                new = after.get(name)
                if not new or (new != old and (old.is_folder or new.is_folder)):
                    yield from self._forget(f"{folder}/{name}", old)
            self.folders[folder] = after
            for name, new in after.items():
                path = f"{folder}/{name}"
                was = before.get(name)
                if not was or (new != was and (was.is_folder or new.is_folder)):
                    yield self._change("created", path, new)
                    waiting += [path] * new.is_folder
                    self._new_folders += [path] * new.is_folder
                elif new != was:
                    yield self._change("replaced", path, was)
                elif name in touched and not new.is_folder:
                    yield self._change("modified", path, new)

    def _forget(self, top: str, entry: _Entry) -> Iterator[HostChange]:
        gone = [(top, entry)]
        for path, _ in gone:
            gone += [(f"{path}/{name}", one) for name, one in self.folders.pop(path, {}).items()]
        return (self._change("deleted", path, one) for path, one in reversed(gone))


def _changed_since(since_ns: int) -> IsTouched:
    return lambda entry: entry.stat(follow_symlinks=False).st_ctime_ns >= since_ns


def _watch(folders: set[str]) -> RustNotify:
    """Watch each folder by itself. A recursive watch would follow links, and enter the skipped folders."""
    try:
        return RustNotify(list(folders), False, False, 0, False, False)
    except (FileNotFoundError, PermissionError):
        return RustNotify(list(folders), False, False, 0, False, True)


def _print(changes: Iterator[HostChange], before_ns: int, now_ns: int) -> None:
    """Print the batches. Each says up to when all changes are known once it has been replayed."""
    batch = list(islice(changes, _BATCH))
    while batch:
        following = list(islice(changes, _BATCH))
        print(json.dumps({"changes": batch, "known_ns": before_ns if following else now_ns}), flush=True)
        batch = following


def _next_events(notify: RustNotify, timeout_ms: int) -> set[str] | None:
    """Return the paths that have had an event, or None if some events are lost."""
    try:
        events = notify.watch(_LONGEST_BURST_MS, _QUIET_MS, timeout_ms, None)
    except WatchfilesRustInternalError:
        # This is how watchfiles reports a name that is not UTF-8.
        return None
    return {path for _, path in events} if isinstance(events, set) else set()


def _changes_at(tree: Tree, paths: set[str], unwatched: set[str], since_ns: int) -> Iterator[HostChange]:
    names = defaultdict(set)
    for folder, name in map(os.path.split, paths):
        names[folder].add(name)
    for folder in sorted(names.keys() | unwatched):
        yield from tree.compare(
            folder, _changed_since(since_ns) if folder in unwatched else _among(names[folder])
        )


def _among(names: set[str]) -> IsTouched:
    return lambda entry: entry.name in names


def run(trees: list[Tree], since_ns: int) -> None:
    read_ns = time.time_ns() - _TICK_NS
    _print((change for tree in trees for change in tree.catch_up(since_ns)), since_ns, read_ns)
    notify: RustNotify | None = None
    while True:
        unwatched = {folder for tree in trees for folder in tree.take_new_folders()}
        if notify and not unwatched:
            paths = _next_events(notify, 0)
        else:
            # A watch cannot take more folders, so a new one starts before the old one ends.
            earlier, notify = notify, _watch({folder for tree in trees for folder in tree.folders})
            paths = _next_events(earlier, 1) if earlier else set()
            if earlier:
                earlier.close()
        if paths is None:
            notify.close()
            notify = _watch(unwatched := {folder for tree in trees for folder in tree.folders})
        before_ns, read_ns = read_ns, time.time_ns() - _TICK_NS
        changes = (one for tree in trees for one in _changes_at(tree, paths or set(), unwatched, before_ns))
        _print(changes, before_ns - _ON_THE_WAY_NS, read_ns - _ON_THE_WAY_NS)


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
    skipped = Paths(settings["skipped"])
    try:
        run(
            [Tree(root, guest_path, skipped) for root, guest_path in settings["folders"]],
            settings["since_ns"],
        )
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
