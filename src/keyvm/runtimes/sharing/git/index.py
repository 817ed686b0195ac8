"""Reading git's index (gitformat-index(5)).

Git checks a path when it adds an entry, and never again. A forged entry for `.git/hooks/post-checkout` would
be written out by the host's next `git checkout .`.
"""

import functools
import hashlib
import re
import struct
from typing import NamedTuple

from keyvm.runtimes.sharing.refusals import BadContentError

_STAT_BYTES = 40
_EXTENDED = 0x4000
_LONG_NAME = 0xFFF
_END_OF_ENTRIES_BYTES = 44
_FOLDER = 0o040000
# The last form is the name that `.git` also has on Windows' file systems.
_UNSAFE = re.compile(rb"/(\.\.?|(\.git|git~1)[. ]*)?/", re.IGNORECASE)


class Entry(NamedTuple):
    path: bytes
    # The times, size, mode, object id and flags, as they are stored.
    data: bytes

    @property
    def mode(self) -> int:
        return int.from_bytes(self.data[24:28])

    @property
    def identity(self) -> tuple[bytes, bytes, bytes]:
        """All but what git notes about the file in the work tree."""
        return self.path, self.data[24:28], self.data[_STAT_BYTES:]

    @property
    def object_id(self) -> str:
        return self.data[_STAT_BYTES:-2].hex()


class Index(NamedTuple):
    entries: frozenset[Entry] = frozenset()
    # Some of its entries are in a second file.
    is_split: bool = False
    # The offsets of the extensions that cache the ids of its folders' trees.
    tree_caches: tuple[int, ...] = ()


# The index that was last written is mostly the next one to be replaced.
@functools.lru_cache(maxsize=2)
def parse(content: bytes, algorithm: str) -> Index:
    """Parse an index, or raise BadContentError. An empty file has no entries."""
    try:
        return _parse(content, hashlib.new(algorithm).digest_size) if content else Index()
    except (struct.error, ValueError, IndexError):
        raise BadContentError("is not a whole index") from None


def parse_if_whole(content: bytes, algorithm: str) -> Index:
    try:
        return parse(content, algorithm)
    except BadContentError:
        return Index()


def _parse(content: bytes, id_bytes: int) -> Index:
    signature, version, count = struct.unpack_from(">4sII", content)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError
    entries = []
    path = b""
    at = 12
    for _ in range(count):
        name_at = at + _STAT_BYTES + id_bytes + 2
        data = content[at:name_at]
        flags = content[name_at - 2] << 8 | content[name_at - 1]
        name_at += 2 if flags & _EXTENDED else 0
        kept = b""
        if version == 4:
            dropped, name_at = _number(content, name_at)
            kept = path[: max(0, len(path) - dropped)]
        end = content.index(b"\0", name_at)
        path = kept + content[name_at:end]
        if min(len(path), _LONG_NAME) != flags & _LONG_NAME:
            raise ValueError
        entries.append(Entry(path, data))
        at = end + 1 if version == 4 else at + ((end - at + 8) & ~7)
    extensions = {}
    while at < len(content) - id_bytes:
        name, size = struct.unpack_from(">4sI", content, at)
        extensions[at] = name
        at += 8 + size
    if at != len(content) - id_bytes:
        raise ValueError
    tree_caches = tuple(at for at, name in extensions.items() if name == b"TREE")
    return Index(frozenset(entries), b"link" in extensions.values(), tree_caches)


def _number(content: bytes, at: int) -> tuple[int, int]:
    value = content[at] & 0x7F
    while content[at] & 0x80:
        at += 1
        value = (value + 1) << 7 | content[at] & 0x7F
        if value >> 32:
            raise ValueError
    return value, at + 1


def check_path(entry: Entry) -> None:
    # A sparse index has entries for whole folders, and a split one has entries without a name.
    path = entry.path.removesuffix(b"/") if entry.mode == _FOLDER else entry.path
    if entry.path and _UNSAFE.search(b"/%s/" % path):
        raise BadContentError(f"has an entry for {entry.path!r}, which is not a path in the work tree")


def without_tree_cache(content: bytes, algorithm: str) -> bytes:
    """Remove the cached ids of trees, which the host's next commit would use in place of the entries."""
    if not (offsets := parse(content, algorithm).tree_caches):
        return content
    body = bytearray(content[: -hashlib.new(algorithm).digest_size])
    for at in reversed(offsets):
        del body[at : at + 8 + int.from_bytes(body[at + 4 : at + 8])]
    return bytes(body) + hashlib.new(algorithm, body).digest()


def without_shortcuts(content: bytes, algorithm: str) -> bytes:
    """Void the table by which git's threads jump to entries, which could lead to ones that we never saw."""
    id_bytes = hashlib.new(algorithm).digest_size
    at = max(0, len(content) - id_bytes - _END_OF_ENTRIES_BYTES)
    end = content[at:-id_bytes]
    if b"EOIE\0\0\0" not in end:
        return content
    # Git ignores an extension that it does not know, if the name starts with a capital.
    body = content[:at] + end.replace(b"EOIE\0\0\0", b"VOID\0\0\0")
    return body + hashlib.new(algorithm, body).digest()
