"""Reading a repository's objects through the host's git, with no trust in what the repository holds."""

import contextlib
import hashlib
import os
import re
import resource
import stat
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from keyvm.runtimes.sharing import host_files
from keyvm.runtimes.sharing.host_files import Creator
from keyvm.runtimes.sharing.rules import Paths

_MAX_OBJECT_BYTES = 64 << 20
_MAX_MEMORY_BYTES = 1 << 30
SECONDS = 20
_PACK_SECONDS = 600
_COMMIT = re.compile(rb"tree [0-9a-fA-F]+\n(parent [0-9a-fA-F]+\n)*")
_TAG = re.compile(rb"object ([0-9a-fA-F]+)\n")


class Version(NamedTuple):
    """A file as a tree holds it."""

    mode: int
    object_id: str


class MissingObjectError(Exception):
    """The object is not there, or does not have the content that its id stands for."""


def object_id(content: bytes, algorithm: str, kind: bytes = b"blob") -> str:
    return hashlib.new(algorithm, b"%s %d\0%s" % (kind, len(content), content)).hexdigest()


class Objects:
    """A reader that hashes each object again, since git would not notice an overwritten one."""

    def __init__(self, git: subprocess.Popen[bytes], algorithm: str, env: dict[str, str]) -> None:
        self._git = git
        self._env = env
        self._algorithm = algorithm
        self._entry = re.compile(
            rb"([0-7]+) ([^\0]+)\0(.{%d})" % hashlib.new(algorithm).digest_size, re.DOTALL
        )
        self._found: dict[tuple[str, bytes], Version | None] = {}
        self._files: dict[tuple[str, Paths, str], frozenset[tuple[str, Version]]] = {}

    def _read(self, wanted: str) -> tuple[bytes, bytes]:
        assert self._git.stdin
        assert self._git.stdout
        with contextlib.suppress(BrokenPipeError):
            self._git.stdin.write(f"{wanted}\n".encode())
            self._git.stdin.flush()
        header = self._git.stdout.readline().split()
        if len(header) == 2:
            raise MissingObjectError
        if len(header) != 3 or int(header[2]) > _MAX_OBJECT_BYTES:
            raise ChildProcessError("git has ended, or an object is too large")
        content = self._git.stdout.read(int(header[2]) + 1)[:-1]
        if object_id(content, self._algorithm, header[1]) != wanted:
            raise MissingObjectError
        return header[1], content

    def has_blob(self, content: bytes) -> bool:
        try:
            self._read(object_id(content, self._algorithm))
        except MissingObjectError:
            return False
        return True

    def peel(self, wanted: str) -> tuple[bytes, str]:
        """Return the kind and the id of an object, or of the one that a tag names."""
        kind, content = self._read(wanted)
        if kind != b"tag":
            return kind, wanted
        if not (match := _TAG.match(content)):
            raise MissingObjectError
        return self.peel(match[1].decode().lower())

    def commit(self, wanted: str) -> tuple[str, list[str]]:
        """Return the tree and the parents of a commit, or of the one that a tag names."""
        kind, content = self._read(wanted)
        if kind == b"tag":
            kind, content = self._read(self.peel(wanted)[1])
        if kind != b"commit" or not (match := _COMMIT.match(content)):
            raise MissingObjectError
        tree, *parents = match[0].decode().lower().split()[1::2]
        return tree, parents

    def commits_between(self, old: Iterable[str], new: Iterable[str]) -> list[str]:
        """Return the commits that can be reached from the new ids and not from the old ones."""
        lines = "".join([*(f"{one}\n" for one in new), *(f"^{one}\n" for one in old)])
        with _run_git(["rev-list", "--ignore-missing", "--stdin"], self._env, SECONDS) as git:
            listed = git.communicate(lines.encode())[0]
        if git.returncode:
            raise MissingObjectError
        return listed.decode().split()

    def files(self, tree: str, names: Paths, prefix: str = "") -> frozenset[tuple[str, Version]]:
        """Return the tree's files that the names cover, or that take the place of a folder above them."""
        if (key := (tree, names, prefix)) not in self._files:
            found: set[tuple[str, Version]] = set()
            for mode, name, raw in self._entry.findall(self._read(tree)[1]):
                path = prefix + os.fsdecode(name)
                if not names.cover(f"/{path}") and not names.lie_below(f"/{path}"):
                    continue
                if stat.S_ISDIR(int(mode, 8) & 0o177777):
                    found |= self.files(raw.hex(), names, f"{path}/")
                else:
                    found.add((path, Version(int(mode, 8), raw.hex())))
            self._files[key] = frozenset(found)
        return self._files[key]

    def version(self, tree: str, path: str) -> Version | None:
        found: Version | None = Version(0o040000, tree)
        for name in os.fsencode(path).split(b"/"):
            if not found or found.mode != 0o040000:
                return None
            if (key := (found.object_id, name)) not in self._found:
                entries = self._entry.findall(self._read(found.object_id)[1])
                matches = (Version(int(mode, 8), raw.hex()) for mode, one, raw in entries if one == name)
                self._found[key] = next(matches, None)
            found = self._found[key]
        return found


def _environment(git_folder: str, algorithm: str, state: str, creator: Creator) -> dict[str, str]:
    """Return variables that run git in an empty repository of ours, which borrows the real one's objects.

    Git then reads no setting, graft or replacement of the real repository.
    """
    empty = f"{state}/empty-{algorithm}"
    if not host_files.exists(f"{empty}/HEAD"):
        creator.folder(f"{empty}/refs")
        settings = f"[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = {algorithm}\n"
        for name, text in (("config", settings), ("HEAD", "ref: refs/heads/none\n")):
            creator.replace(f"{empty}/{name}", text.encode(), 0o600)
    return {
        "PATH": os.environ.get("PATH", os.defpath),
        "GIT_DIR": empty,
        "GIT_OBJECT_DIRECTORY": f"{git_folder}/objects",
        "GIT_CONFIG_NOSYSTEM": "1",
    }


@contextlib.contextmanager
def _run_git(arguments: list[str], env: dict[str, str], seconds: float) -> Iterator[subprocess.Popen[bytes]]:
    """Run git with limits on its time and memory, since a guest chooses what it reads."""
    pipe = subprocess.PIPE
    git = subprocess.Popen(["git", *arguments], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=env)
    timer = threading.Timer(seconds, git.kill)
    timer.start()
    with contextlib.suppress(BrokenPipeError), git:
        try:
            resource.prlimit(git.pid, resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
            yield git
        finally:
            timer.cancel()
            git.kill()


@contextlib.contextmanager
def open_objects(git_folder: str, algorithm: str, state: str, creator: Creator) -> Iterator[Objects]:
    """Yield a reader of objects. Raise OSError if the host has no git, or git fails or runs out of time."""
    env = _environment(git_folder, algorithm, state, creator)
    with _run_git(["cat-file", "--batch"], env, SECONDS) as git:
        yield Objects(git, algorithm, env)


def index_pack(pack: str, git_folder: str, algorithm: str, state: str, creator: Creator) -> bytes:
    """Return the index that the host's git computes for a pack, or nothing if the pack is damaged."""
    env = _environment(git_folder, algorithm, state, creator)
    with tempfile.TemporaryDirectory(dir=env["GIT_DIR"]) as folder:
        index = f"{folder}/pack.idx"
        with _run_git(["index-pack", "--threads=2", "-o", index, pack], env, _PACK_SECONDS) as git:
            git.communicate()
        return b"" if git.returncode else host_files.read(os.path.realpath(index), _MAX_MEMORY_BYTES)
