"""The rules for mounted folders that go by name alone.

Read-only mounts over single files would not do: they vanish when the host replaces the file, as editors and
git do, and cannot cover a file that does not exist yet.
"""

import errno
import unicodedata
from collections.abc import Iterable

from keyvm.runtimes.sharing.refusals import RefusedError


def fold(path: str) -> str:
    """Normalize letter case and Unicode form, since some file systems ignore them."""
    return unicodedata.normalize("NFD", path).casefold()


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


class Paths:
    """A set of absolute paths, each of which stands for all that is below it too."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self.paths = tuple(paths)
        self._prefixes = tuple(fold(path).rstrip("/") + "/" for path in self.paths)

    def cover(self, path: str) -> bool:
        return bool(self._prefixes) and (fold(path) + "/").startswith(self._prefixes)

    def lie_below(self, path: str) -> bool:
        """Tell whether moving the path, or making it a link, would change what one of these means."""
        folder = fold(path) + "/"
        return any(prefix.startswith(folder) for prefix in self._prefixes)


class Rules:
    """Paths are the host's. Each method raises OSError unless the guest may go ahead."""

    def __init__(self, hidden: Iterable[str], private: Iterable[str]) -> None:
        self.hidden = Paths(hidden)
        self._private = Paths(private)

    def check_read(self, path: str) -> None:
        if self.hidden.cover(path):
            raise PermissionError(errno.EACCES, "hidden")

    def check_change(self, path: str) -> None:
        """Check that the guest may create, write or delete the path, or set its mode."""
        if self.hidden.cover(path):
            raise RefusedError(f"{path} is hidden from the sandbox, which cannot change it.", errno.EACCES)
        if self._private.cover(path.rpartition("/")[0]):
            # The guest gets here when the host has replaced the folder under the guest's mount.
            raise RefusedError(
                f"{path} is in the host's copy of a private folder. The sandbox's own copy is back in its "
                "place with the next command."
            )

    def check_redirect(self, path: str) -> None:
        """Check that the guest may move a folder from or to the path, or put a link there."""
        self.check_change(path)
        if self.hidden.lie_below(path):
            raise RefusedError(
                f"{path} holds a hidden path, so it cannot be moved or replaced.", errno.EACCES
            )
        if self._private.cover(path):
            raise RefusedError(f"{path} is a private folder, so it cannot be moved or replaced.")
