"""The files and settings that point git at another folder, and the addresses that are paths.

All repositories in a protected mount are judged, so a pointer may lead to any of them, and nowhere else.
"""

import os
import re
from collections.abc import Mapping

from keyvm.runtimes.sharing import host_files
from keyvm.runtimes.sharing.git import work_trees
from keyvm.runtimes.sharing.git.history import History
from keyvm.runtimes.sharing.git.layout import is_top
from keyvm.runtimes.sharing.places import Place, Places
from keyvm.runtimes.sharing.refusals import BadContentError
from keyvm.runtimes.sharing.rules import Paths, fold, is_within

# Wherever such a file is moved, it leads to a submodule's git folder.
_TO_A_SUBMODULE = re.compile(r"(\.\./)+\.git/(worktrees/[^/]+/)?modules/.+")
_GIT_FILE_PREFIX = "gitdir: "
# This is what the `commondir` of a linked worktree says.
OWN_REPOSITORY = b"../.."


class Pointers:
    def __init__(
        self, places: Places, history: History, hidden: Paths, guest_paths: Mapping[str, str]
    ) -> None:
        """`guest_paths` has each protected mount's folder on the host, by its path in the guest."""
        self._places = places
        self._history = history
        self._hidden = hidden
        self._guest_paths = guest_paths

    def is_safe_address(self, path: str) -> bool:
        """Tell whether a path may be a remote. Git runs its hooks, so keyvm's home may not be one."""
        real = os.path.realpath(os.path.expanduser(path))
        is_special = any(is_within(form, "/proc") for form in (os.path.normpath(path), real))
        return not is_special and not self._hidden.cover(real)

    def _resolve(self, text: str, base: str) -> str:
        """Return the folder of a protected mount that the text names, with no link on the way."""
        if not text.isprintable() or ".." in re.sub(r"\A(\.\./)*(\.\.\Z)?", "", text).split("/"):
            raise BadContentError(f"points to {text!r}, which is not a plain path")
        path = os.path.normpath(os.path.join(base, text))
        for guest, host in self._guest_paths.items() if os.path.isabs(text) else ():
            if is_within(path, guest) and (os.path.realpath(guest) == host or not host_files.exists(guest)):
                path = host + path[len(guest) :]
                break
        if not self._places.root_of(path) or os.path.realpath(path) != path:
            raise BadContentError(f"points git to {text}, which is outside the mounted folders")
        return path

    def check_git_file(self, place: Place, before: bytes, after: bytes) -> None:
        if after == before:
            return
        text = os.fsdecode(after).rstrip("\r\n")
        work_tree = os.path.dirname(place.path)
        named = text.removeprefix(_GIT_FILE_PREFIX)
        if named == text or not (os.path.isabs(named) or _TO_A_SUBMODULE.fullmatch(named)):
            raise BadContentError("does not point to a submodule's git folder, or by an absolute path")
        if before and work_tree == place.root:
            raise BadContentError("says which repository the mounted folder belongs to")
        target = self._resolve(named, work_tree)
        if not is_top(target, self._places.root_of(target) or place.root):
            raise BadContentError(f"points git to {named}, which is not a git folder")
        if not before or target != work_trees.git_folder_of(work_tree):
            check_no_programs_yet(work_tree, target)
        self._history.pin([target] if os.path.isabs(named) else [])

    def check_work_tree(self, git_folder: str, named: str | None) -> None:
        """Check a new value of `core.worktree`."""
        if work_trees.runs_files_of_its_tree(git_folder):
            raise BadContentError("changes core.worktree in a repository whose hooks are in its work tree")
        if named is None:
            return
        target = self._resolve(named, git_folder)
        owner = git_folder[: fold(git_folder + "/").find("/.git/")]
        is_relative = not os.path.isabs(named)
        if (is_relative and not is_within(os.path.dirname(target), owner)) or self._is_guarded(target):
            raise BadContentError(f"sets core.worktree to {named}, which is not a submodule's folder")
        self._history.pin([target])

    def _is_guarded(self, folder: str) -> bool:
        """Tell whether a work tree here would overlap protected files, which its index could reach."""
        place = self._places.find(f"{folder}/any")
        return not place or folder == place.root or bool(place.git) or place.is_protected

    def check_commondir(self, place: Place, content: bytes) -> None:
        assert place.git
        above, nest = os.path.split(os.path.dirname(place.git.folder))
        if content.rstrip(b"\r\n") != OWN_REPOSITORY or nest != "worktrees" or not is_top(above, place.root):
            raise BadContentError("points git to other settings than those of the worktree's repository")

    def check_alternates(self, place: Place, before: bytes, after: bytes) -> None:
        """Check new alternates, from which the host's `git repack` would copy objects for the guest."""
        added = set(os.fsdecode(after).split("\n")) - {"", *os.fsdecode(before).split("\n")}
        if added and place.programs:
            raise BadContentError("borrows objects that were not verified, which could replace a hook")
        if relative := [line for line in added if not os.path.isabs(line)]:
            raise BadContentError(f"names the objects in {relative[0]!r} by a relative path")
        self._history.pin([self._resolve(line, "/") for line in added])


def check_no_programs_yet(work_tree: str, git_folder: str) -> None:
    """Refuse to make a folder a work tree if it holds programs, which the guest may have written."""
    for path in work_trees.named_paths(work_tree, git_folder):
        if is_within(path, work_tree) and host_files.exists(path):
            raise BadContentError(f"would make the host's git run {path}, which the sandbox may have written")
