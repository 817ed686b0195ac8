"""Which versions of a protected file are the host's own."""

import os
import stat

from keyvm.runtimes.sharing import host_files
from keyvm.runtimes.sharing.git import index
from keyvm.runtimes.sharing.git.history import History, algorithm_of
from keyvm.runtimes.sharing.git.objects import Version, object_id
from keyvm.runtimes.sharing.git.work_trees import common_folder_of, git_folder_of
from keyvm.runtimes.sharing.places import Place, Places


def repository_of(root: str) -> str:
    return common_folder_of(git_folder_of(root))


def _mode_in_git(mode: int) -> int:
    return stat.S_IFLNK if stat.S_ISLNK(mode) else 0o100755 if mode & stat.S_IXUSR else 0o100644


class Versions:
    def __init__(self, places: Places, history: History) -> None:
        self._places = places
        self._history = history
        self._staged_entries: dict[str, frozenset[index.Entry]] = {}

    def _repositories(self, place: Place) -> list[str]:
        """Return the file's repository and the project's, whose versions count for its clones too."""
        own = [place.tree.common_folder] if place.tree else []
        return list(dict.fromkeys([*own, repository_of(place.root)]))

    def _name(self, place: Place) -> str:
        return os.path.relpath(place.path, place.tree.path if place.tree else place.root)

    def _forms(self, place: Place, content: bytes, mode: int) -> set[Version]:
        """Return the versions that the content may be stored as, since git can convert line ends."""
        algorithm = algorithm_of(self._repositories(place)[0])
        forms = (content, content.replace(b"\r\n", b"\n"))
        return {Version(_mode_in_git(mode), object_id(form, algorithm)) for form in forms}

    def _present(self, place: Place) -> set[Version]:
        status = host_files.status(place.path)
        if status and stat.S_ISLNK(status.st_mode):
            return self._forms(place, os.fsencode(host_files.read_link(place.path)), status.st_mode)
        if status and stat.S_ISREG(status.st_mode):
            return self._forms(place, host_files.read(place.path), status.st_mode)
        return set()

    def remember(self, place: Place) -> None:
        """Record the file's present version as the host's, so that git may put it back later."""
        for version in self._present(place):
            self._history.remember(self._repositories(place)[0], self._name(place), version)

    def remember_staged(self, root: str) -> None:
        """Record the staged versions as the host's, since a guest can stage no others."""
        git_folder = git_folder_of(root)
        entries = index.parse_if_whole(
            host_files.read(f"{git_folder}/index"), algorithm_of(git_folder)
        ).entries
        for place, entry in self._places.protected_among(
            root, entries - self._staged_entries.get(root, set())
        ):
            version = Version(entry.mode, entry.object_id)
            self._history.remember(repository_of(root), os.path.relpath(place.path, root), version)
        self._staged_entries[root] = entries

    def has_version(self, place: Place, versions: set[Version]) -> bool:
        if versions & self._present(place):
            return True
        self.remember_staged(place.root)
        return any(
            self._history.holds(repository, self._name(place), versions)
            for repository in self._repositories(place)
        )

    def has_content(self, place: Place, content: bytes, mode: int) -> bool:
        return self.has_version(place, self._forms(place, content, mode))
