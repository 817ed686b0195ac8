"""Telling the host's own commits from the guests', and finding the versions of a file that they hold.

A guest can write any object and move any branch, so being on a branch proves nothing. But every value that
a guest gives a ref passes through a guard, which records it first. A value that turns up in a ref with no
such record is therefore the host's.
"""

import contextlib
import hashlib
import os
import re
import subprocess
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from keyvm.runtimes.sharing import host_files
from keyvm.runtimes.sharing.git import config
from keyvm.runtimes.sharing.git.ledger import Ledger
from keyvm.runtimes.sharing.git.objects import (
    SECONDS,
    MissingObjectError,
    Objects,
    Version,
    index_pack,
    open_objects,
)
from keyvm.runtimes.sharing.git.work_trees import common_folder_of
from keyvm.runtimes.sharing.host_files import Creator
from keyvm.runtimes.sharing.rules import Paths, is_within

MAX_COMMITS = 20_000
_ID = re.compile(rb"^([0-9a-f]{40,64})(?: (.*))?", re.MULTILINE | re.IGNORECASE)
_SHORTEST_ID = 40
# The time of the tips that a repository had before any guest saw it. Later times count the guests' commits.
_BEFORE_GUESTS = -1
_SHARE_OF_TIME_FOR_SCANS = 0.1


def algorithm_of(git_folder: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        settings = config.parse(host_files.read(f"{common_folder_of(git_folder)}/config"))
        if config.last_value(settings, "extensions.objectformat") == "sha256":
            return "sha256"
    return "sha1"


def read_refs(git_folder: str) -> Iterator[tuple[str, str]]:
    """Yield each ref's name and value."""
    names = ["packed-refs", "HEAD"]
    for folder, _, files in os.walk(f"{git_folder}/refs"):
        names += [f"{folder[len(git_folder) + 1 :]}/{name}" for name in files if not name.endswith(".lock")]
    for name in names:
        with contextlib.suppress(OSError):
            for value, packed_name in _ID.findall(host_files.read(f"{git_folder}/{name}")):
                yield os.fsdecode(packed_name) if name == "packed-refs" else name, value.decode().lower()


def _read_reftable(git_folder: str) -> list[str]:
    """Return the tips of a reftable. Its changes cannot be followed, so it is read only once."""
    command = ["git", f"--git-dir={git_folder}", "rev-parse", "--all"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if host_files.exists(f"{git_folder}/reftable"):
            return subprocess.check_output(command, text=True, timeout=SECONDS).split()
    return []


@dataclass
class _Search:
    """How far the commits have been searched for the versions of one path."""

    tips_taken: int = 0
    waiting: deque[tuple[str, int]] = field(default_factory=deque)
    seen: set[tuple[str, bool]] = field(default_factory=set)
    found: set[Version | None] = field(default_factory=set)


@dataclass
class _Repository:
    ledger: Ledger
    # The host's tips, in the order in which they were found, each with the time of that.
    tips: dict[str, int] = field(default_factory=dict)
    # Versions that were in the work tree, whether or not they were ever committed.
    seen_versions: set[tuple[str, Version]] = field(default_factory=set)
    # Refs that the host's `git fetch` fills from an address that a guest chose.
    distrusted: tuple[str, ...] = ("refs/tags/",)
    searches: dict[str, _Search] = field(default_factory=dict)
    # What is known about the owners of remotes and branches.
    notes: dict[str, str] = field(default_factory=dict)
    next_scan: float = 0

    def catch_up(self) -> None:
        for kind, *fact in self.ledger.news():
            if kind == "tip":
                self.tips.setdefault(*fact)
            elif kind == "version":
                self.seen_versions.add((fact[0], Version(*fact[1:])))
            elif kind == "distrusted":
                self.distrusted += (fact[0],)
            elif kind == "note":
                self.notes[fact[0]] = fact[1]


class History:
    """The record of the host's commits. A repository is named by its common git folder."""

    def __init__(self, state: str, creator: Creator) -> None:
        self._state = state
        self._creator = creator
        self._guests = Ledger(f"{state}/guests", creator)
        self._guest_commits: dict[str, int] = {}
        self._pins = Paths()
        self._repositories: dict[str, _Repository] = {}

    def _catch_up(self) -> None:
        pins = []
        for kind, value in self._guests.news():
            if kind == "commit":
                self._guest_commits.setdefault(value, len(self._guest_commits))
            elif kind == "pin":
                pins.append(value)
        if pins:
            self._pins = Paths([*self._pins.paths, *pins])

    def _repository(self, git_folder: str) -> _Repository:
        if git_folder not in self._repositories:
            name = hashlib.sha256(os.fsencode(git_folder)).hexdigest()[:32]
            ledger = Ledger(f"{self._state}/repositories/{name}", self._creator)
            self._repositories[git_folder] = _Repository(ledger)
        return self._repositories[git_folder]

    def _is_guests(self, commit: str, before: float = float("inf")) -> bool:
        return self._guest_commits.get(commit[:_SHORTEST_ID], before) < before

    def meet(self, git_folder: str) -> None:
        """Record the tips of a mounted folder's own repository, before any guest runs."""
        if not (ledger := self._repository(git_folder).ledger).exists:
            tips = [*_read_reftable(git_folder), *(value for _, value in read_refs(git_folder))]
            self._catch_up()
            ledger.add(
                ("tip", tip, _BEFORE_GUESTS) for tip in dict.fromkeys(tips) if not self._is_guests(tip)
            )

    def _scan(self, git_folder: str) -> _Repository:
        repository = self._repository(git_folder)
        started = time.monotonic()
        refs = list(read_refs(git_folder))
        # Another guard records a value before it shows, so the ledgers are read after the refs.
        self._catch_up()
        repository.catch_up()
        new = {
            tip: None
            for name, tip in refs
            if tip not in repository.tips
            and not self._is_guests(tip)
            and not name.startswith(repository.distrusted)
        }
        if new:
            repository.ledger.add(("tip", tip, len(self._guest_commits)) for tip in new)
            repository.catch_up()
        repository.next_scan = started + (time.monotonic() - started) / _SHARE_OF_TIME_FOR_SCANS
        return repository

    def before_ref_change(self, git_folders: Iterable[str], content: bytes) -> None:
        """Note the host's tips, which the change may overwrite, and then the values that the guest writes."""
        values = {value.decode().lower() for value, _ in _ID.findall(content)}
        for git_folder in git_folders:
            # A fetch writes thousands of refs. A tip that is missed meanwhile is merely not trusted.
            if time.monotonic() >= self._repository(git_folder).next_scan:
                self._scan(git_folder)
            values -= self._repository(git_folder).tips.keys()
        self._catch_up()
        if new := [value[:_SHORTEST_ID] for value in values if not self._is_guests(value)]:
            self._guests.add(("commit", value) for value in new)

    def distrust(self, git_folder: str, prefixes: set[str]) -> None:
        if prefixes:
            repository = self._scan(git_folder)
            repository.ledger.add(("distrusted", one) for one in prefixes - {*repository.distrusted})

    def remember(self, git_folder: str, path: str, version: Version) -> None:
        repository = self._repository(git_folder)
        repository.catch_up()
        if (path, version) not in repository.seen_versions:
            repository.ledger.add([("version", path, *version)])

    def objects(self, git_folder: str) -> contextlib.AbstractContextManager[Objects]:
        return open_objects(git_folder, algorithm_of(git_folder), self._state, self._creator)

    def index_pack(self, git_folder: str, pack: str) -> bytes:
        return index_pack(pack, git_folder, algorithm_of(git_folder), self._state, self._creator)

    def notes(self, git_folder: str) -> Mapping[str, str]:
        repository = self._repository(git_folder)
        repository.catch_up()
        return repository.notes

    def add_notes(self, git_folder: str, notes: Mapping[str, str]) -> None:
        if new := notes.items() - self.notes(git_folder).items():
            self._repository(git_folder).ledger.add(("note", *note) for note in new)

    def holds(self, git_folder: str, path: str, versions: set[Version]) -> bool:
        """Tell whether the host has had one of the versions at this path of its work tree or its commits."""
        repository = self._repository(git_folder)
        repository.catch_up()
        search = repository.searches.setdefault(path, _Search())
        if search.found & versions or any((path, one) in repository.seen_versions for one in versions):
            return True
        self._scan(git_folder)
        search.waiting.extendleft(list(repository.tips.items())[search.tips_taken :])
        search.tips_taken = len(repository.tips)
        with contextlib.suppress(OSError), self.objects(git_folder) as objects:
            for _ in range(MAX_COMMITS):
                if not search.waiting or search.found & versions:
                    break
                with contextlib.suppress(MissingObjectError):
                    self._visit(objects, search, path)
        return bool(search.found & versions)

    def _visit(self, objects: Objects, search: _Search, path: str) -> None:
        commit, found_at = search.waiting.popleft()
        if (key := (commit, found_at == _BEFORE_GUESTS)) in search.seen:
            return
        search.seen.add(key)
        tree, parents = objects.commit(commit)
        version = objects.version(tree, path)
        if found_at == _BEFORE_GUESTS:
            search.waiting += [(parent, found_at) for parent in parents]
            search.found.add(version)
            return
        # The host may have built on a guest's commit, so only what a commit itself changes counts.
        if parents and not self._is_guests(parents[0], found_at):
            search.waiting.append((parents[0], found_at))
        if not parents or objects.version(objects.commit(parents[0])[0], path) != version:
            search.found.add(version)

    @property
    def pins(self) -> Paths:
        """The paths that a guest has pointed git at. A link on the way to one could lead git anywhere."""
        self._catch_up()
        return self._pins

    def pin(self, paths: Iterable[str]) -> None:
        if new := set(paths) - set(self.pins.paths):
            self._guests.add(("pin", path) for path in new)

    def move_pins(self, source: str, target: str) -> None:
        self.pin([target + pin[len(source) :] for pin in self.pins.paths if is_within(pin, source)])
