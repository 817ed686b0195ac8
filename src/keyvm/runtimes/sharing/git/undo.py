"""The checkouts that a guest has under way, and how each ends."""

import contextlib
import os
import resource
import stat
import time
from collections.abc import Callable

from keyvm.runtimes.sharing import host_files
from keyvm.runtimes.sharing.git.checkouts import Checkout
from keyvm.runtimes.sharing.git.history import History, algorithm_of
from keyvm.runtimes.sharing.git.index import Entry, parse_if_whole
from keyvm.runtimes.sharing.git.work_trees import common_folder_of
from keyvm.runtimes.sharing.host_files import Creator
from keyvm.runtimes.sharing.places import Place, Places
from keyvm.runtimes.sharing.rules import is_within

_MAX_AT_ONCE = 16
_RESERVED_DESCRIPTORS = 256


class Checkouts:
    def __init__(
        self,
        places: Places,
        history: History,
        creator: Creator,
        remark: Callable[[str], None],
        cache_seconds: float,
    ) -> None:
        """The guest goes on trusting what it knows of a file for `cache_seconds`."""
        self._places = places
        self._history = history
        self._creator = creator
        self._remark = remark
        self._cache_seconds = cache_seconds
        self._by_lock: dict[str, Checkout] = {}

    def begin(self, lock: str) -> None:
        """Start to track a checkout, now that the guest has taken this lock of an index."""
        self.end(lock)
        if len(self._by_lock) >= _MAX_AT_ONCE:
            self.end(next(iter(self._by_lock)))
        git_folder = os.path.dirname(lock)
        if work_tree := self._places.work_tree_of(git_folder):
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            self._by_lock[lock] = Checkout(git_folder, work_tree, most - _RESERVED_DESCRIPTORS)

    def around(self, path: str) -> Checkout | None:
        """Return the checkout of the innermost work tree that holds the path."""
        found = [(lock, one) for lock, one in self._by_lock.items() if is_within(path, one.work_tree)]
        for lock, checkout in sorted(found, key=lambda item: -len(item[1].work_tree)):
            if host_files.exists(lock):
                return checkout
            # The guest's git was killed, and the user has deleted its lock.
            self.end(lock)
        return None

    def at(self, place: Place) -> Checkout | None:
        checkout = self.around(place.path) if place.tree else None
        return checkout if checkout and place.tree and checkout.work_tree == place.tree.path else None

    def masks(self, path: str) -> bool:
        return any(path in checkout.masked for checkout in self._by_lock.values())

    def end(self, lock: str) -> None:
        if not (checkout := self._by_lock.pop(lock, None)):
            return
        checkout.close()
        for path in sorted(checkout.kept):
            self._remark(
                f"{path} was left as it is, because it holds the set-up that keeps commands off the host. "
                "git shows that as a local change, which must stay."
            )
            # The index has this file's times, so git would otherwise take it for the version that it wrote.
            with contextlib.suppress(OSError), host_files.folder_of(path) as (folder, name):
                later = time.time() + 1
                os.utime(name, (later, later), dir_fd=folder, follow_symlinks=False)

    def undo_if_refused(self, lock: str, new_index: bytes | None, *, is_refused: bool = False) -> bool:
        """Undo a refused checkout once git writes its index or gives up. Tell whether it was refused."""
        checkout = self._by_lock.get(lock)
        if not checkout or not (checkout.refused or is_refused):
            return False
        old = self._entries(checkout, host_files.read(f"{checkout.git_folder}/index"))
        if new_index is None:
            paths = self._paths(checkout, old) | self._new_from_objects(checkout) | checkout.refused
        else:
            paths = self._paths(checkout, old ^ self._entries(checkout, new_index))
            if not is_refused and not any(
                is_within(path, refused) for refused in checkout.refused for path in paths
            ):
                return False
        if not any(map(checkout.has_noted, paths)):
            return True
        is_whole = checkout.undo(paths | checkout.refused, self._creator, self._is_free)
        checkout.kept.clear()
        self._remark(
            "git was stopped for that reason, and the files that it had changed are back as they were. If it "
            "was in the middle of a rebase, cherry-pick or am, end that with --abort."
            if is_whole
            else "git was stopped for that reason, and some of its changes remain. See `git status`."
        )
        time.sleep(self._cache_seconds)
        return True

    def _entries(self, checkout: Checkout, content: bytes) -> frozenset[Entry]:
        return parse_if_whole(content, algorithm_of(checkout.git_folder)).entries

    def _paths(self, checkout: Checkout, entries: frozenset[Entry]) -> set[str]:
        return {f"{checkout.work_tree}/{os.fsdecode(entry.path)}" for entry in entries}

    def _new_from_objects(self, checkout: Checkout) -> set[str]:
        """Return the new files whose content is in the repository, which shows that git wrote them."""
        found = set()
        with (
            contextlib.suppress(OSError),
            self._history.objects(common_folder_of(checkout.git_folder)) as objects,
        ):
            for path in checkout.new_paths:
                with contextlib.suppress(OSError):
                    content = (
                        os.fsencode(host_files.read_link(path))
                        if os.path.islink(path)
                        else host_files.read(path)
                    )
                    if objects.has_blob(content) or objects.has_blob(content.replace(b"\r\n", b"\n")):
                        found.add(path)
        return found

    def _is_free(self, path: str, mode: int) -> bool:
        place = self._places.find(path)
        if not place or stat.S_ISDIR(mode):
            return True
        redirects = stat.S_ISLNK(mode) and (place.holds_protected or self._history.pins.lie_below(path))
        return not (place.is_guarded or place.git or redirects)
