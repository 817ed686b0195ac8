"""Storing a guest's objects in a repository that has programs in its work tree.

Git does not check that an object has the content that its id stands for. A guest could therefore put its own
hook under the id of the host's. Git writes each object and pack under a temporary name and then renames it,
so the mount guard stores a copy at that moment, and verifies the copy before git can find it.
"""

import contextlib
import hashlib
import os
import re
import zlib
from functools import partial
from typing import BinaryIO

from keyvm.runtimes.sharing import host_files
from keyvm.runtimes.sharing.git.history import History, algorithm_of
from keyvm.runtimes.sharing.host_files import Creator
from keyvm.runtimes.sharing.refusals import BadContentError

# Compressed data can grow a thousandfold, so it is read in small pieces.
_PIECE_BYTES = 1 << 14
_LOOSE = re.compile(r".*/([0-9a-f]{2})/([0-9a-f]+)")


class ObjectStore:
    def __init__(self, history: History, creator: Creator) -> None:
        self._history = history
        self._creator = creator

    def add(self, repository: str, source: str, target: str) -> None:
        """Copy a guest's file to a name in the store. Raise BadContentError if it is not what that says."""
        stem, extension = os.path.splitext(target)
        if loose := _LOOSE.fullmatch(target):
            check = partial(_check_loose, loose[1] + loose[2], algorithm_of(repository))
        elif extension == ".idx":
            check = partial(self._check_pack_index, repository, f"{stem}.pack")
        elif extension == ".pack":
            # A pack is named after its content, so one that is there already stays.
            if host_files.exists(target):
                return
            # Git reads a pack only through its index, which must be verified against this very pack.
            _discard(f"{stem}.idx")
            check = None
        else:
            # The rest are caches, such as the commit graph. Git trusts them blindly, and works without them.
            _discard(target)
            return
        with open(host_files.open_file(source), "rb") as file:
            # `git gc` prunes unreachable objects by their age.
            times = host_files.times_of(os.fstat(file.fileno()))
            self._creator.replace(target, file.fileno(), 0o444, times, sync=not loose, check=check)

    def _check_pack_index(self, repository: str, pack: str, file: BinaryIO) -> None:
        expected = self._history.index_pack(repository, pack)
        if not expected or file.read(len(expected) + 1) != expected:
            raise BadContentError("is not the index that the host's git computes for its pack")


def _check_loose(object_id: str, algorithm: str, file: BinaryIO) -> None:
    digest = hashlib.new(algorithm)
    stream = zlib.decompressobj()
    with contextlib.suppress(zlib.error):
        while not stream.eof and (piece := file.read(_PIECE_BYTES)):
            digest.update(stream.decompress(piece))
    if not stream.eof or digest.hexdigest() != object_id:
        raise BadContentError("does not have the content that its name stands for")


def _discard(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        host_files.remove(path)
