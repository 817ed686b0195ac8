"""Judging the new content of a file that git takes instructions from."""

import os
import re
from typing import assert_never

from keyvm.runtimes.sharing import host_files
from keyvm.runtimes.sharing.git import config, index, sequencer, settings
from keyvm.runtimes.sharing.git.history import History, algorithm_of
from keyvm.runtimes.sharing.git.layout import Role
from keyvm.runtimes.sharing.git.objects import Version, object_id
from keyvm.runtimes.sharing.git.pointers import Pointers
from keyvm.runtimes.sharing.git.remotes import Remotes
from keyvm.runtimes.sharing.git.revisions import Revisions
from keyvm.runtimes.sharing.git.work_trees import common_folder_of
from keyvm.runtimes.sharing.places import Place, Places
from keyvm.runtimes.sharing.refusals import BadContentError
from keyvm.runtimes.sharing.versions import Versions, repository_of

_SUBMODULE = 0o160000


class Contents:
    def __init__(self, places: Places, history: History, versions: Versions, pointers: Pointers) -> None:
        self._places = places
        self._history = history
        self._versions = versions
        self._pointers = pointers
        self._remotes = Remotes(history)
        self._revisions = Revisions(places, history, versions)

    def accept(self, place: Place, before: bytes, after: bytes) -> bytes:
        """Return what to store in place of `after`, which is mostly the same. Raises BadContentError."""
        folder = place.git.folder if place.git else ""
        match place.role:
            case Role.CONFIG:
                self._check_config(place, folder, config.parse(before), config.parse(after))
            case Role.INDEX:
                self._check_index(place, folder, before, after)
                if place.programs:
                    after = index.without_tree_cache(after, algorithm_of(folder))
                return index.without_shortcuts(after, algorithm_of(folder))
            case Role.PSEUDO_REF:
                self._revisions.check(place, before, after)
            case Role.REF:
                self._revisions.check(place, before, after)
                self._remotes.note_ref_change(common_folder_of(folder), place)
                repositories = dict.fromkeys([common_folder_of(folder), repository_of(place.root)])
                self._history.before_ref_change(repositories, after)
            case Role.GIT_FILE:
                self._pointers.check_git_file(place, before, after)
            case Role.COMMONDIR:
                if after:
                    self._pointers.check_commondir(place, after)
            case Role.ALTERNATES:
                self._pointers.check_alternates(place, before, after)
            case Role.TODO:
                return sequencer.confine_commands(after)
            case Role.STRATEGY:
                sequencer.check_strategy(os.fsdecode(after))
            case Role.SEQUENCER_OPTIONS:
                sequencer.check_options(after)
            case Role.APPLY_OPTIONS:
                sequencer.check_apply_options(after)
            case Role.RERERE:
                # It lists paths that git later copies and rewrites, through any link. Git does without it.
                return b""
            case Role.DATA | Role.LOCK | Role.SEALED | Role.SAMPLE | Role.OBJECT:
                raise BadContentError("is not a file whose content can be judged")
            case _:
                assert_never(place.role)
        return after

    def _check_config(
        self, place: Place, folder: str, before: config.Settings, after: config.Settings
    ) -> None:
        settings.check_edit(before, after, self._pointers.is_safe_address)

        def changes(name: str) -> bool:
            return config.last_value(before, name) != config.last_value(after, name)

        if changes("core.worktree"):
            self._pointers.check_work_tree(folder, config.last_value(after, "core.worktree"))
        has_index = any(host_files.exists(f"{folder}/{name}") for name in ("index", "worktrees"))
        if changes("extensions.objectformat") and after and has_index:
            raise BadContentError("changes extensions.objectformat, by which the index was read")
        if (
            place.programs
            and (changes("extensions.refstorage") or changes("extensions.objectformat"))
            and before
        ):
            raise BadContentError("changes the format in which refs and objects were judged")
        repository = common_folder_of(folder)
        # A repository inside the mount can be deleted whole, and its remotes with it.
        if after or repository in map(repository_of, self._places.roots):
            self._remotes.check_edit(folder, before, after, has_programs=bool(place.programs))
        self._history.distrust(repository, _newly_fetched_refs(before, after))

    def _check_index(self, index_file: Place, folder: str, before: bytes, after: bytes) -> None:
        algorithm = algorithm_of(folder)
        work_tree = self._places.work_tree_of(folder)
        old = index.parse_if_whole(before, algorithm)
        if work_tree in self._places.roots:
            self._versions.remember_staged(work_tree)
        new = index.parse(after, algorithm)
        if new.is_split and not old.is_split:
            raise BadContentError("is a split index, which only the host may start")
        # Each side's git rewrites the times and inode numbers of all entries.
        known = {one.identity for one in old.entries - new.entries}
        added = [one for one in new.entries - old.entries if one.identity not in known]
        for entry in added:
            index.check_path(entry)
            if index_file.programs and entry.path.endswith(b"/"):
                self._revisions.check_folder(index_file.programs, os.fsdecode(entry.path), entry.object_id)
        # The host's `git checkout .` or `git stash` would write out what is staged.
        for place, entry in self._places.protected_among(work_tree, added) if work_tree else ():
            is_empty = entry.object_id == object_id(b"", algorithm)
            is_submodule = entry.mode == _SUBMODULE and not place.is_protected
            version = Version(entry.mode, entry.object_id)
            if not is_empty and not is_submodule and not self._versions.has_version(place, {version}):
                raise BadContentError(
                    f"stages a version of {place.path} that none of the host's own commits holds"
                )


def _newly_fetched_refs(before: config.Settings, after: config.Settings) -> set[str]:
    """Return the prefixes of the refs that would be fetched from an address of the guest's choice."""
    changed = {
        one.subsection
        for one in set(after) - set(before)
        if one.pattern in ("remote.*.url", "remote.*.fetch")
    }
    refspecs = [
        one.value or "" for one in after if one.pattern == "remote.*.fetch" and one.subsection in changed
    ]
    targets = [refspec.partition(":")[2] for refspec in refspecs if ":" in refspec]
    # Git completes a short name, which can then be any branch.
    return {match[0] if (match := re.match(r"refs/[^*]*", target)) else "refs/" for target in targets}
