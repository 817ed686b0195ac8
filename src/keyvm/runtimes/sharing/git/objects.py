"""Reading a repository's objects through the host's git, with no trust in what the repository holds."""

import contextlib
import hashlib
import os
import re
import resource
import subprocess
import threading
from collections.abc import Iterator
from typing import NamedTuple

from keyvm.runtimes.sharing import host_files
from keyvm.runtimes.sharing.host_files import Creator

_MAX_OBJECT_BYTES = 64 << 20
_MAX_MEMORY_BYTES = 1 << 30
SECONDS = 20


class Version(NamedTuple):
    """A file as a tree holds it."""

    mode: int
    object_id: str


class MissingObjectError(Exception):
    """The object is not there, or does not have the content that its id stands for."""


def object_id(content: bytes, algorithm: str, kind: bytes = b"blob") -> str:
    return hashlib.new(algorithm, b"%s %d\0%s" % (kind, len(content), content)).hexdigest()


class Objects:
    """A guest can overwrite an object's file and git would not notice, so each object is hashed again."""

    def __init__(self, git: subprocess.Popen[bytes], algorithm: str) -> None:
        self._git = git
        self._algorithm = algorithm
        self._entry = re.compile(
            rb"([0-7]+) ([^\0]+)\0(.{%d})" % hashlib.new(algorithm).digest_size, re.DOTALL
        )
        self._found: dict[tuple[str, bytes], Version | None] = {}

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

    def commit(self, wanted: str) -> tuple[str, list[str]]:
        """Return the tree and the parents of a commit, or of the one that a tag names."""
        kind, content = self._read(wanted)
        header = content.partition(b"\n\n")[0].decode(errors="replace")
        ids = re.findall(r"^(?:tree|parent|object) ([0-9a-f]+)$", header, re.MULTILINE)
        if kind not in (b"commit", b"tag") or not ids:
            raise MissingObjectError
        return self.commit(ids[0]) if kind == b"tag" else (ids[0], ids[1:])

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


@contextlib.contextmanager
def open_objects(git_folder: str, algorithm: str, state: str, creator: Creator) -> Iterator[Objects]:
    """Raises OSError if the host has no git, or once that has failed or run out of time.

    Git runs in an empty repository of ours that borrows the objects, so it reads no setting, graft or
    replacement of the real one.
    """
    empty = f"{state}/empty-{algorithm}"
    if not host_files.exists(f"{empty}/HEAD"):
        creator.folder(f"{empty}/refs")
        settings = f"[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = {algorithm}\n"
        for name, text in (("config", settings), ("HEAD", "ref: refs/heads/none\n")):
            creator.replace(f"{empty}/{name}", text.encode(), 0o600)
    env = {
        "PATH": os.environ.get("PATH", os.defpath),
        "GIT_DIR": empty,
        "GIT_OBJECT_DIRECTORY": f"{git_folder}/objects",
        "GIT_CONFIG_NOSYSTEM": "1",
    }
    pipe = subprocess.PIPE
    git = subprocess.Popen(
        ["git", "cat-file", "--batch"], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=env
    )
    timer = threading.Timer(SECONDS, git.kill)
    timer.start()
    with contextlib.suppress(BrokenPipeError), git:
        try:
            resource.prlimit(git.pid, resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
            yield Objects(git, algorithm)
        finally:
            timer.cancel()
            git.kill()
