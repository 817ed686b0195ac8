"""Judging the commits that a guest points refs at, in a repository that has programs in its work tree.

The host's git runs a hook as soon as a checkout, merge or rebase has written it. So no commit that a guest
makes reachable may give such a program a version that the host has not had. Commits that were reachable
already are either the host's or have been judged, which leaves only the new ones to read.
"""

import os
import re
from collections.abc import Iterable

from keyvm.runtimes.sharing import host_files
from keyvm.runtimes.sharing.git.history import History, algorithm_of, read_refs
from keyvm.runtimes.sharing.git.objects import MissingObjectError, Objects, Version, object_id
from keyvm.runtimes.sharing.places import Place, Places, Programs
from keyvm.runtimes.sharing.refusals import BadContentError
from keyvm.runtimes.sharing.versions import Versions

# A line of a reflog starts with two ids, and a peeled tag in `packed-refs` with a caret.
_IDS = re.compile(rb"^\^?([0-9a-f]{40,64})(?: ([0-9a-f]{40,64}) )?", re.MULTILINE | re.IGNORECASE)
_LISTS = ("packed-refs", "fetch_head", "merge_head", "logs/refs/stash")
_PACKED_REPLACEMENT = re.compile(rb"^(\w+)\s(refs/replace/.*)", re.MULTILINE | re.IGNORECASE)
_SYMBOLIC_OUTSIDE_REFS = re.compile(rb"ref:\s*(?!refs/)\S")


def _ids_in(content: bytes) -> set[str]:
    return {one.decode().lower() for pair in _IDS.findall(content) for one in pair if one.strip(b"0")}


class Revisions:
    def __init__(self, places: Places, history: History, versions: Versions) -> None:
        self._places = places
        self._history = history
        self._versions = versions
        # For each repository, the ids that its refs have had.
        self._reachable: dict[str, set[str]] = {}

    def check(self, place: Place, before: bytes, after: bytes) -> None:
        """Raise BadContentError unless a ref, or a file that git can read as one, may have this content."""
        if not place.programs or not place.git or not after:
            return None
        repository = place.programs.repository
        if _SYMBOLIC_OUTSIDE_REFS.match(after):
            raise BadContentError("points to a name outside refs/")
        replacements = {
            (os.fsdecode(name), os.fsdecode(value)) for value, name in _PACKED_REPLACEMENT.findall(after)
        }
        if place.git.inside.startswith("refs/replace/") or (
            replacements and replacements - set(read_refs(repository))
        ):
            raise BadContentError("replaces an object, which could give the host another hook to run")
        ids = _ids_in(after if place.git.inside in _LISTS else after.partition(b"\n")[0])
        if place.git.inside in _LISTS:
            ids -= _ids_in(before)
        if repository in self._reachable:
            try:
                return self._check_ids(place.programs, ids)
            except BadContentError:
                # The host may have fetched these commits since its refs were read.
                pass
        reachable = self._reachable.setdefault(repository, set())
        reachable.update(value for _, value in read_refs(repository))
        reachable.update(_ids_in(host_files.read(f"{repository}/logs/refs/stash")))
        return self._check_ids(place.programs, ids)

    def _check_ids(self, programs: Programs, ids: set[str]) -> None:
        reachable = self._reachable[programs.repository]
        if not (new := ids - reachable):
            return
        try:
            with self._history.objects(programs.repository) as objects:
                peeled = {one: objects.peel(one) for one in new}
                for kind, tree in peeled.values():
                    if kind == b"tree":
                        self._check_files(programs, objects.files(tree, programs.names))
                for commit in objects.commits_between(reachable, new):
                    self._check_commit(programs, objects, commit)
        except (MissingObjectError, OSError):
            raise BadContentError(
                "leads to commits that cannot all be read, as after a shallow fetch, and may change a hook"
            ) from None
        reachable.update(new)

    def _check_commit(self, programs: Programs, objects: Objects, commit: str) -> None:
        tree, parents = objects.commit(commit)
        inherited = (objects.files(objects.commit(parent)[0], programs.names) for parent in parents)
        self._check_files(programs, objects.files(tree, programs.names).difference(*inherited))

    def check_folder(self, programs: Programs, path: str, tree: str) -> None:
        """Judge an entry of a sparse index, which stands for a whole folder. The path ends in a slash."""
        if programs.names.cover(f"/{path[:-1]}") or programs.names.lie_below(f"/{path[:-1]}"):
            try:
                with self._history.objects(programs.repository) as objects:
                    self._check_files(programs, objects.files(tree, programs.names, path))
            except MissingObjectError:
                raise BadContentError(f"stages a tree for {path} that cannot be read") from None

    def _check_files(self, programs: Programs, files: Iterable[tuple[str, Version]]) -> None:
        for name, version in files:
            places = (self._places.find(f"{tree}/{name}") for tree in programs.work_trees)
            if not (
                version.object_id == object_id(b"", algorithm_of(programs.repository))
                or any(place and self._versions.has_version(place, {version}) for place in places)
                or self._history.holds(programs.repository, name, {version})
            ):
                raise BadContentError(
                    f"leads to a version of {name} that the host has not had. The host's git would run that "
                    "file at its next checkout or merge"
                )
