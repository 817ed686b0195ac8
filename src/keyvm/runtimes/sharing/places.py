"""What kind of path a guest is about to change in a protected mount."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from keyvm.protocol.protection import PROTECTED_ANYWHERE, PROTECTED_AT_THE_TOP, SET_UP_SIGNS
from keyvm.runtimes.sharing import host_files
from keyvm.runtimes.sharing.git.index import Entry
from keyvm.runtimes.sharing.git.layout import GitPath, Role, locate, role_beside_programs
from keyvm.runtimes.sharing.git.work_trees import (
    ANY_TREE,
    WorkTree,
    WorkTrees,
    common_folder_of,
    git_folder_of,
    named_paths,
    with_link_targets,
    work_tree_of,
)
from keyvm.runtimes.sharing.rules import Paths, fold, is_within

_STATE_OF_A_TREE = re.compile(
    r"head|index|config\.worktree|(rebase-merge|rebase-apply|sequencer)/.+", re.DOTALL
)


@dataclass(frozen=True)
class Programs:
    """The hooks, scripts and included settings that a repository's git takes from its work tree."""

    # The common git folder.
    repository: str
    work_trees: tuple[str, ...]
    # Their paths in a work tree, each with a slash in front.
    names: Paths


@dataclass(frozen=True)
class Place:
    path: str
    # The mounted folder.
    root: str
    git: GitPath | None
    role: Role
    # The innermost work tree that holds it.
    tree: WorkTree | None
    # The host runs or obeys the file, so it may only ever be a version that the host has had.
    is_protected: bool
    holds_protected: bool
    # Deleting it would not loosen anything in the mounted folder's own tree.
    is_removable: bool
    # This is set for a file of git's, if its repository has programs in its work tree.
    programs: Programs | None

    @property
    def is_guarded(self) -> bool:
        """Tell whether the guest must never have a descriptor that can write to it."""
        return self.is_protected or self.role.is_judged or self.role in (Role.SEALED, Role.OBJECT)

    @property
    def is_generated(self) -> bool:
        """husky writes these files again at each `npm install`."""
        return self.is_protected and os.path.dirname(self.path).endswith("/.husky/_")

    @property
    def set_up_sign(self) -> bytes | None:
        """What this file holds if `keyvm init` has written to it."""
        return SET_UP_SIGNS.get(fold(self.path).removeprefix(fold(self.root) + "/"))


class Places:
    def __init__(self, roots: Sequence[str]) -> None:
        self.roots = sorted(roots, key=len, reverse=True)
        self.work_trees = WorkTrees()
        at_the_top = [f"{root}/{name}" for root in roots for name in PROTECTED_AT_THE_TOP]
        self._at_the_top = Paths(with_link_targets(at_the_top))

    def root_of(self, path: str) -> str | None:
        folded = fold(path)
        return next((root for root in self.roots if is_within(folded, fold(root))), None)

    def work_tree_of(self, git_folder: str) -> str | None:
        """Return a git folder's work tree: a mounted folder, or else the one that git has noted."""
        own = (root for root in self.roots if git_folder_of(root) == git_folder)
        return next(own, None) or work_tree_of(git_folder)

    def _programs_of(self, repository: str) -> Programs | None:
        roots = (root for root in self.roots if common_folder_of(git_folder_of(root)) == repository)
        trees = tuple(dict.fromkeys(filter(None, (*roots, work_tree_of(repository)))))
        named = {tree: self.work_trees.get(tree).protected.paths for tree in trees}
        names = {
            path.removeprefix(tree)
            for tree, paths in (named or {ANY_TREE: tuple(named_paths(ANY_TREE, repository))}).items()
            for path in paths
            if path.startswith(f"{tree}/") and not is_within(path, f"{tree}/.git")
        }
        return Programs(repository, trees, Paths(names)) if names else None

    def _programs_around(self, folder: str) -> Programs | None:
        """Find the programs of the repository that a git folder, or a subfolder of one, belongs to."""
        while self.root_of(folder):
            if host_files.exists(f"{folder}/config") and (programs := self._programs_of(folder)):
                return programs
            folder, name = os.path.split(folder)
            if name.endswith(".git") or folder.endswith("/modules"):
                break
        return None

    def _steers_unmounted_tree(self, git: GitPath) -> bool:
        """Tell whether the file says what the host's git checks out in a folder that is not mounted."""
        if not _STATE_OF_A_TREE.fullmatch(git.inside):
            return False
        if not (tree := self.work_tree_of(git.folder)):
            # Without its HEAD, a mounted bare repository would no longer be judged as one.
            return git.inside == "head" and git.folder in self.roots
        return not self.root_of(tree) and git_folder_of(tree) == git.folder

    def holds_root(self, path: str) -> bool:
        return self._at_the_top.lie_below(path) and not self.root_of(os.path.dirname(path))

    def find(self, path: str) -> Place | None:
        """Classify a path, or return None if it is outside the protected mounts."""
        if not (root := self.root_of(os.path.dirname(path))):
            return None
        name = fold(os.path.basename(path))
        git = locate(path, root)
        role = git.role if git else Role.GIT_FILE if name == ".git" else Role.DATA
        programs = self._programs_around(git.folder) if git and role is not Role.LOCK else None
        if programs and role is Role.DATA:
            role = role_beside_programs(fold(path[len(programs.repository) + 1 :]))
        if name.startswith(host_files.DRAFT_PREFIX) or (git and self._steers_unmounted_tree(git)):
            role = Role.SEALED
        trees = self.work_trees.around(path)
        outer = [self._at_the_top, *(tree.protected for tree in trees if is_within(root, tree.path))]
        every = [self._at_the_top, *(tree.protected for tree in trees)]
        is_protected = any(paths.cover(path) for paths in every) or (not git and name in PROTECTED_ANYWHERE)
        return Place(
            path,
            root,
            git,
            role,
            trees[0] if trees and not git else None,
            is_protected and role in (Role.DATA, Role.SAMPLE),
            any(paths.lie_below(path) for paths in every),
            not any(paths.cover(path) for paths in outer) or path.endswith("/.husky/_/husky.sh"),
            programs,
        )

    def protected_among(self, work_tree: str, entries: Iterable[Entry]) -> Iterator[tuple[Place, Entry]]:
        """Yield the entries of an index that are protected, or would take the place of a folder that is."""
        trees = self.work_trees.around(f"{work_tree}/any")
        paths = Paths([*self._at_the_top.paths, *(path for tree in trees for path in tree.protected.paths)])
        top = fold(work_tree) + "/"
        first_names = {fold(path).removeprefix(top).partition("/")[0] for path in paths.paths}
        is_all_protected = paths.cover(work_tree)
        for entry in entries:
            name = os.fsdecode(entry.path)
            folded = fold(name)
            # This first test keeps the cost of an index of 100,000 files low.
            is_suspect = folded.partition("/")[0] in first_names or folded.endswith(PROTECTED_ANYWHERE)
            if (is_suspect or is_all_protected) and name[-1:] not in "/":
                place = self.find(f"{work_tree}/{name}")
                if place and (place.is_protected or place.holds_protected):
                    yield place, entry
