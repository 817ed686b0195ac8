"""Protecting what was written in a workspace between a burst's failed apply and the call that finishes it.

Each entry of a burst's layer has a fingerprint of what was at its path before the command ran. If something
else is there now, it stays, and the entry is applied under another name beside it.
"""

import collections
import contextlib
import filecmp
import hashlib
import os
import stat
import tarfile
import time
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from keyvm.protocol import layers, methods

# A name can have 255 bytes, and the suffix must fit.
_LONGEST_STEM = 200


class Facts(NamedTuple):
    """This has what a copy of the disk keeps of a file, which its inode number and its ctime are not."""

    mode: int
    uid: int
    gid: int
    size: int
    mtime_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Facts":
        return cls(status.st_mode, status.st_uid, status.st_gid, status.st_size, status.st_mtime_ns)


def _fingerprint(path: str, facts: Facts) -> int:
    # The apply itself changes a folder's size and time.
    known = facts[:3] if stat.S_ISDIR(facts.mode) else facts[:]
    return int.from_bytes(hashlib.blake2b(ascii((path, known)).encode(), digest_size=8).digest())


def fingerprints(before: Mapping[str, Facts], folders: Collection[str]) -> dict[str, int]:
    """Return the fingerprints of these changed paths. One that is no longer a folder covers its content."""
    found = collections.defaultdict[str, int](int)
    for path, facts in before.items():
        entry = path
        while os.path.dirname(entry) not in folders:
            entry = os.path.dirname(entry)
        found[entry] ^= _fingerprint(path, facts)
    return found


def _tree(path: str) -> Iterator[str]:
    for folder, folders, files in os.walk(path):
        yield from (os.path.join(folder, name) for name in folders + files)


def _is_applied(status: os.stat_result, member: tarfile.TarInfo) -> bool:
    """Tell whether this is the entry's own file. An interrupted apply does not say how far it got."""
    if (stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid) != (member.mode, member.uid, member.gid):
        return False
    if member.isdir() or stat.S_ISDIR(status.st_mode):
        return member.isdir() and stat.S_ISDIR(status.st_mode)
    return status.st_mtime_ns == layers.time_of(member) and (
        not member.isreg() or status.st_size == member.size
    )


class Conflicts:
    """This finds none at the first attempt, since nothing has run in the workspace before that."""

    def __init__(self, resumed: methods.ResumedApply | None) -> None:
        self._suffix = resumed["suffix"] if resumed else ""
        # What this attempt does to a file's other names moves its ctime too, and is no change.
        self._meanwhile = range(resumed["since_ns"], time.time_ns()) if resumed else range(0)
        self._diverted: dict[str, str] = {}
        # These paths have kept their newer content.
        self.paths: list[str] = []

    @property
    def is_resumed(self) -> bool:
        return bool(self._suffix)

    def _is_touched(self, status: os.stat_result) -> bool:
        """A program can restore a file's size and mtime after it has rewritten it, but not its ctime."""
        return stat.S_ISREG(status.st_mode) and status.st_ctime_ns in self._meanwhile

    def _is_as_before(self, path: str, status: os.stat_result, member: tarfile.TarInfo) -> bool:
        inside = _tree(path) if stat.S_ISDIR(status.st_mode) and not member.isdir() else ()
        fingerprint = 0
        for name in (path, *inside):
            if self._is_touched(found := os.lstat(name)):
                return False
            if not stat.S_ISSOCK(found.st_mode):
                fingerprint ^= _fingerprint(name, Facts.of(found))
        return member.pax_headers.get(layers.BEFORE) == str(fingerprint)

    def is_changed(self, path: str, member: tarfile.TarInfo) -> bool:
        if self.is_resumed:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                status = os.lstat(path)
                return not self._is_as_before(path, status, member) and not _is_applied(status, member)
        return False

    def is_rewritten(self, path: str, draft: str) -> bool:
        """Tell whether a file that looks like its entry, which is in the draft, has other content."""
        if self.is_resumed and os.path.lexists(path) and self._is_touched(os.lstat(path)):
            return not filecmp.cmp(path, draft, shallow=False)
        return False

    def place_of(self, path: str) -> str:
        """Return where an entry goes, given the entries before it that were diverted."""
        outer = path
        while self._diverted and outer != "/":
            if outer in self._diverted:
                return self._diverted[outer] + path.removeprefix(outer)
            outer = os.path.dirname(outer)
        return path

    def _beside(self, path: str) -> str:
        folder, name = os.path.split(path)
        if len(whole := os.fsencode(name)) > _LONGEST_STEM:
            # Names that begin alike must stay apart.
            name = os.fsdecode(whole[:_LONGEST_STEM]) + hashlib.sha256(whole).hexdigest()[:16]
        return os.path.join(folder, name + self._suffix)

    def divert(self, path: str) -> str:
        """Leave the path as it is, and return the name under which its entry is applied."""
        if path not in self._diverted:
            self.paths.append(path)
        return self._diverted.setdefault(path, self._beside(path))

    def recall(self, path: str) -> None:
        """Take over an earlier attempt's decision, if that attempt diverted the entry."""
        if self.is_resumed and os.path.lexists(self._beside(path)):
            self.divert(path)
