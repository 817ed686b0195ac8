"""What a guest may change in a protected mount. docs/protection.md explains the rules.

The guest never gets a descriptor that can write to a guarded file. It gets a read-only one, and the guard
judges and performs each write. When it renames a file to a guarded name, the guard stores a judged copy.
"""

import contextlib
import errno
import os
import re
import stat
from collections import deque
from collections.abc import Callable, Iterator, Mapping

from keyvm.runtimes.sharing import host_files
from keyvm.runtimes.sharing.git import layout, work_trees
from keyvm.runtimes.sharing.git.config import last_value, parse
from keyvm.runtimes.sharing.git.contents import Contents
from keyvm.runtimes.sharing.git.history import History
from keyvm.runtimes.sharing.git.layout import Role
from keyvm.runtimes.sharing.git.locks import Locks, Opener
from keyvm.runtimes.sharing.git.object_store import ObjectStore
from keyvm.runtimes.sharing.git.pointers import OWN_REPOSITORY, Pointers, check_no_programs_yet
from keyvm.runtimes.sharing.git.undo import Checkouts
from keyvm.runtimes.sharing.guarded_files import GuardedFiles, content_judged, refuse_protected
from keyvm.runtimes.sharing.host_files import Creator
from keyvm.runtimes.sharing.places import Place, Places
from keyvm.runtimes.sharing.refusals import ON_THE_HOST, RefusedError
from keyvm.runtimes.sharing.rules import Paths, fold, is_within
from keyvm.runtimes.sharing.seccomp import PRETEND, Opened, Verdict
from keyvm.runtimes.sharing.versions import Versions, repository_of

_NO_REPLACE = 1
_HOW = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
_INDEX_LOCK = re.compile(r"index(\.stash\.\d+)?\.lock")
# `git init` makes this link to see whether the file system has links.
_PROBE = re.compile(r"t\w{6}")
_REMEMBERED_ORIGINALS = 256


class Protection:
    """Each method takes paths of the host, and returns a verdict on the call or raises OSError."""

    def __init__(
        self,
        guest_paths: Mapping[str, str],
        hidden: Paths,
        state: str,
        creator: Creator,
        remark: Callable[[str], None],
        cache_seconds: float,
    ) -> None:
        self._creator = creator
        self._places = Places(list(guest_paths.values()))
        self._history = History(state, creator)
        self._versions = Versions(self._places, self._history)
        self._locks = Locks(creator)
        self._objects = ObjectStore(self._history, creator)
        pointers = Pointers(self._places, self._history, hidden, guest_paths)
        contents = Contents(self._places, self._history, self._versions, pointers)
        self._checkouts = Checkouts(self._places, self._history, creator, remark, cache_seconds)
        self._contents = contents
        # The inodes that copies have replaced, which the guest's kernel may still take for those files.
        self._originals: deque[int] = deque(maxlen=_REMEMBERED_ORIGINALS)
        self._files = GuardedFiles(contents, self._versions, self._checkouts, creator, remark, cache_seconds)
        for root in self._places.roots:
            self._history.meet(repository_of(root))

    def was_replaced(self, status: os.stat_result) -> bool:
        return not status.st_nlink and status.st_ino in self._originals

    def is_masked(self, path: str) -> bool:
        return self._checkouts.masks(path)

    def note_refusal(self, path: str) -> None:
        if (place := self._places.find(path)) and (checkout := self._checkouts.at(place)):
            checkout.refused.add(path)

    def _before_creating(self, place: Place) -> None:
        name = os.path.basename(place.path)
        if place.role is Role.SEALED:
            raise _refuse_sealed(place)
        if place.role is Role.COMMONDIR:
            # Git cannot open a repository in which this file is empty, as a refused write would leave it.
            self._files.judge(place, OWN_REPOSITORY)
        is_odd_git = fold(name) == ".git" and (name != ".git" or place.git)
        if is_odd_git or layout.would_make_repository(place.path, place.root):
            raise RefusedError(
                f"{place.path} would make git take its folder for a repository. The sandbox can make one in "
                "a mounted folder only as `.git` or, if it is bare, under a name that ends in `.git`."
            )
        if checkout := self._checkouts.at(place):
            checkout.note(place)

    def _require_checkout(self, place: Place) -> None:
        if place.is_protected and not place.is_generated and not self._checkouts.at(place):
            raise refuse_protected(place)

    def open(self, path: str, flags: int, mode: int, opener: Opener) -> Verdict:
        """Judge an `open` whose flags ask for a change."""
        if not (place := self._places.find(path)):
            return 0
        creates = bool(flags & os.O_CREAT) and (not host_files.exists(path) or self.is_masked(path))
        if flags & os.O_EXCL and not creates:
            return errno.EEXIST
        if (place.is_guarded or place.role is Role.SAMPLE) and flags & _HOW == os.O_RDWR:
            # gVisor asks for this when a guest reads a file that it has written. The writes are still judged.
            return _read_only(path, opener)
        self._require_checkout(place)
        if place.role is Role.OBJECT:
            raise _refuse_object(place)
        if creates:
            self._before_creating(place)
        elif place.role in (Role.SEALED, Role.SAMPLE):
            raise _refuse_sealed(place)
        if place.role is Role.LOCK:
            return self._open_lock(place, flags, mode, opener)
        if not place.is_guarded:
            return 0
        self._files.open(place, mode if creates else None, truncates=bool(flags & os.O_TRUNC))
        return _read_only(path, opener)

    def _open_lock(self, place: Place, flags: int, mode: int, opener: Opener) -> Verdict:
        if not flags & os.O_CREAT:
            return Opened(self._locks.reopen(place.path, flags, opener))
        descriptor = self._locks.create(place.path, flags, mode, opener)
        if place.git and _INDEX_LOCK.fullmatch(place.git.inside):
            self._checkouts.begin(place.path)
        return Opened(descriptor)

    def write(self, path: str, offset: int | None, data: bytes, *, ends: bool = False) -> None:
        """Write through a descriptor that `open` gave out. No offset means the end, and `ends` cuts there."""
        place = self._places.find(path)
        if place and place.role in (Role.SEALED, Role.SAMPLE):
            raise _refuse_sealed(place)
        if place and place.role is Role.OBJECT:
            raise _refuse_object(place)
        if not place or not place.is_guarded:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        self._files.write(place, offset, data, ends=ends)
        if place.role is Role.GIT_FILE:
            self._places.work_trees.forget()

    def make_folder(self, path: str) -> Verdict:
        if place := self._places.find(path):
            self._require_checkout(place)
            if place.role is Role.LOCK:
                self._require_plain(place, "a folder")
            self._before_creating(place)
            if place.role is Role.GIT_FILE:
                with content_judged(place):
                    check_no_programs_yet(os.path.dirname(path), path)
        return 0

    def make_node(self, path: str) -> Verdict:
        """Judge the creation of a pipe, a socket or an empty file."""
        if place := self._places.find(path):
            self._require_plain(place, "a special file")
            self._before_creating(place)
        return 0

    def _require_plain(self, place: Place, what: str) -> None:
        if place.is_protected:
            raise refuse_protected(place)
        if place.git or place.role is not Role.DATA:
            raise RefusedError(
                f"{place.path} belongs to git, so it cannot be {what}. {ON_THE_HOST}", errno.EPERM
            )

    def _check_redirect(self, path: str, place: Place | None) -> None:
        """Refuse a link or a moved folder that would change what the protected paths below it mean."""
        if place.holds_protected if place else self._places.holds_root(path):
            raise RefusedError(
                f"{path} holds protected files, so it cannot be moved or replaced. {ON_THE_HOST}"
            )

    def _check_link(self, path: str, place: Place | None) -> None:
        self._check_redirect(path, place)
        if self._history.pins.lie_below(path):
            raise RefusedError(f"git has been pointed at {path}, so it cannot become a link. {ON_THE_HOST}")

    def make_link(self, path: str, target: str) -> Verdict:
        place = self._places.find(path)
        if place and place.git and _PROBE.fullmatch(place.git.inside) and target == "testing":
            return 0
        if place and place.tree and (place.is_protected or place.holds_protected):
            self._files.check_link(place, target)
        else:
            self._check_link(path, place)
            if place:
                self._require_plain(place, "a link")
        if place:
            self._before_creating(place)
        return 0

    def make_hard_link(self, source: str, target: str, is_plain: bool) -> Verdict:
        origin = self._places.find(source)
        place = self._places.find(target)
        if any(one and one.role is Role.OBJECT for one in (origin, place)):
            # This needs no remark, since git then renames or copies the file.
            return errno.EPERM
        if origin and origin.role is not Role.DATA:
            raise RefusedError(f"{source} belongs to git, so it cannot have a second name.", errno.EPERM)
        if origin and origin.is_protected:
            raise refuse_protected(origin)
        if not is_plain:
            self._check_link(target, place)
        if place:
            # Git links its objects into place.
            if place.role is not Role.DATA or place.is_protected or not is_plain:
                self._require_plain(place, "a link")
            self._before_creating(place)
        return 0

    def remove(self, path: str) -> Verdict:
        if not (place := self._places.find(path)):
            return 0
        if not (status := host_files.status(path)):
            # Otherwise the call could find a lock that the host's git makes just now.
            return errno.ENOENT
        if place.role is Role.LOCK:
            self._locks.require_own(path, status)
            self._files.abandon_drafts()
            self._checkouts.undo_if_refused(path, None)
            self._checkouts.end(path)
            self._locks.forget(path)
            return 0
        self._spare_unseen_worktree(place)
        if checkout := self._checkouts.at(place):
            checkout.note(place)
        elif place.is_protected and not place.is_removable:
            raise refuse_protected(place)
        if stat.S_ISDIR(status.st_mode):
            return 0
        if checkout and self._files.holds_set_up(place):
            checkout.kept.add(path)
            checkout.masked.add(path)
            return PRETEND
        self._before_removing(place)
        return 0

    def _spare_unseen_worktree(self, place: Place) -> None:
        """Keep the state of a worktree that is not mounted, which the guest's git would prune."""
        if not place.git or not os.path.dirname(place.git.folder).endswith("/worktrees"):
            return
        tree = work_trees.work_tree_of(place.git.folder)
        if tree and not self._places.root_of(tree) and work_trees.git_folder_of(tree) == place.git.folder:
            raise RefusedError(
                f"{place.git.folder} was kept, because the host's worktree {tree} still uses it. The sandbox "
                f"cannot see that folder. {ON_THE_HOST}"
            )

    def _before_removing(self, place: Place) -> None:
        if place.role is Role.SEALED:
            raise _refuse_sealed(place)
        if place.is_protected:
            self._versions.remember(place)
        elif place.role is Role.GIT_FILE:
            folder = os.path.dirname(place.path)
            target = work_trees.git_folder_of(folder)
            # The host's `git submodule update` would put the file back, and run the hooks that it then finds.
            if folder == place.root or ("/modules/" in target and work_trees.runs_files_of_its_tree(target)):
                raise RefusedError(f"{place.path} ties its folder to a repository. {ON_THE_HOST}")
        elif place.path == f"{place.root}/.git/config" or (
            place.git and place.path == f"{place.root}/config"
        ):
            raise RefusedError(
                f"{place.path} holds the host's settings, and cannot be deleted. {ON_THE_HOST}"
            )
        elif place.role in (Role.CONFIG, Role.REF):
            with content_judged(place):
                self._contents.accept(place, host_files.read(place.path), b"")

    def set_mode(self, path: str, mode: int) -> Verdict:
        if not (place := self._places.find(path)):
            return 0
        if place.role is Role.LOCK:
            self._locks.set_mode(path, mode)
            return PRETEND
        if not (status := host_files.status(path)):
            return 0
        added = mode & ~status.st_mode
        if stat.S_IMODE(mode) == stat.S_IMODE(status.st_mode):
            return 0
        closes_hooks = place.git and place.git.inside == "hooks" and status.st_mode & ~mode & 0o700
        if place.role in (Role.SEALED, Role.SAMPLE) or closes_hooks:
            raise _refuse_sealed(place)
        if place.is_protected and not (place.is_generated and not added & 0o7022):
            raise refuse_protected(place)
        if (place.git or place.role is Role.GIT_FILE) and added & stat.S_IWOTH:
            raise RefusedError(f"{path} belongs to git, so other users may not write to it.", errno.EPERM)
        return 0

    def rename(self, source: str, target: str, flags: int) -> Verdict:
        origin = self._places.find(source)
        place = self._places.find(target)
        if not (status := host_files.status(source)):
            return errno.ENOENT
        if flags & ~_NO_REPLACE:
            for path, one in ((source, origin), (target, place)):
                self._check_link(path, one)
                if one:
                    self._require_plain(one, "exchanged")
                    self._before_creating(one)
            return 0
        if stat.S_ISDIR(status.st_mode):
            return self._move_folder(source, origin, target, place)
        for one in filter(None, (origin, place)):
            if one.is_protected:
                raise refuse_protected(one)
        if not stat.S_ISREG(status.st_mode):
            self._check_link(target, place)
            for one in filter(None, (origin, place)):
                self._require_plain(one, "a link")
        if place and place.role in (Role.LOCK, Role.SAMPLE):
            raise RefusedError(f"{target} belongs to git, which creates it in place.", errno.EPERM)
        if place and (place.role is Role.SEALED or not host_files.exists(target)):
            self._before_creating(place)
        elif flags and host_files.exists(target):
            return errno.EEXIST
        if origin and (checkout := self._checkouts.at(origin)):
            # Undoing a `git mv` removes the new name, so the old one has to come back.
            checkout.note(origin)
        if all(one.role is Role.DATA for one in filter(None, (origin, place))):
            return 0
        self._move_by_copy(source, origin, target, place, status)
        return PRETEND

    def _move_by_copy(
        self, source: str, origin: Place | None, target: str, place: Place | None, status: os.stat_result
    ) -> None:
        if origin and origin.role is Role.LOCK:
            self._locks.require_own(source, status)
        elif origin:
            self._before_removing(origin)
        if place and place.programs and place.role is Role.OBJECT:
            with content_judged(place):
                self._objects.add(place.programs.repository, source, target)
        else:
            self._store_copy(source, target, place, status)
        host_files.remove(source)
        self._originals.append(status.st_ino)
        self._locks.forget(source)
        self._checkouts.end(source)
        if place and place.role is Role.GIT_FILE:
            self._places.work_trees.forget()

    def _store_copy(self, source: str, target: str, place: Place | None, status: os.stat_result) -> None:
        content = host_files.read(source)
        if place and place.role.is_judged:
            with self._ending_checkout(source, content):
                content = self._files.judge(place, content)
        # Git compares a file's time with the index's own, to see whether it may have changed since.
        times = host_files.times_of(status)
        is_config = bool(place and place.role is Role.CONFIG)
        self._creator.replace(target, content, status.st_mode & ~stat.S_IWOTH, times, sync=is_config)

    @contextlib.contextmanager
    def _ending_checkout(self, lock: str, new_index: bytes) -> Iterator[None]:
        """Refuse a new index if a file of its checkout was refused, and undo that checkout."""
        self._files.abandon_drafts()
        if self._checkouts.undo_if_refused(lock, new_index):
            self._checkouts.end(lock)
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        try:
            yield
        except RefusedError:
            self._checkouts.undo_if_refused(lock, new_index, is_refused=True)
            self._checkouts.end(lock)
            raise

    def _move_folder(self, source: str, origin: Place | None, target: str, place: Place | None) -> Verdict:
        for path, one in ((source, origin), (target, place)):
            self._check_redirect(path, one)
            if one and one.is_protected:
                raise refuse_protected(one)
        if place and not origin:
            # Nothing in the folder has been judged. `mv` answers this by copying it file by file.
            return errno.EXDEV
        if any(one and (one.git or layout.is_top(one.path, one.root)) for one in (origin, place)):
            self._check_moved_repository(source, origin, place)
            # The index was judged for another work tree.
            if place and place.role is Role.GIT_FILE and (index := self._places.find(f"{target}/index")):
                self._files.judge(index, host_files.read(f"{source}/index"))
        for pin in self._history.pins.paths:
            moved = source + pin[len(target) :]
            if is_within(fold(pin), fold(target)) and os.path.realpath(moved) != moved:
                raise RefusedError(
                    f"git has been pointed at {pin}, so it cannot become a link. {ON_THE_HOST}"
                )
        if place:
            self._before_creating(place)
        self._history.move_pins(source, target)
        self._places.work_trees.forget()
        return 0

    def _check_moved_repository(self, source: str, origin: Place | None, place: Place | None) -> None:
        """Let a git folder move only as a whole, and only if nothing in it depends on its place."""
        with contextlib.suppress(ValueError):
            if (
                origin
                and layout.is_top(source, origin.root)
                and source != f"{origin.root}/.git"
                and (not place or not place.git or layout.is_top(place.path, place.root))
                and not any(host_files.exists(f"{source}/{name}") for name in ("commondir", "modules"))
                and not last_value(parse(host_files.read(f"{source}/config")), "core.worktree")
                and not work_trees.runs_files_of_its_tree(source)
            ):
                return
        raise RefusedError(f"{source} cannot be moved into, out of or within a git folder. {ON_THE_HOST}")


def _read_only(path: str, opener: Opener) -> Verdict:
    descriptor = opener(os.O_RDONLY)
    if (status := host_files.status(path)) and os.path.samestat(status, os.fstat(descriptor)):
        return Opened(descriptor)
    os.close(descriptor)
    return errno.ESTALE


def _refuse_object(place: Place) -> RefusedError:
    return RefusedError(
        f"{place.path} cannot be written in place, because the host's git runs hooks from this repository's "
        "commits. Let git add the objects, with `git fetch` or `git clone --no-local`."
    )


def _refuse_sealed(place: Place) -> RefusedError:
    return RefusedError(
        f"{place.path} is read-only, because the host's git runs or obeys that folder. {ON_THE_HOST}"
    )
