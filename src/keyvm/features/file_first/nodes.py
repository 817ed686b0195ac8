"""A tree as blobs: one for each file, and one for each folder, which lists its entries. Calls block."""

import errno
import functools
import json
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from keyvm.common.errors import KeyvmError, newer_format
from keyvm.models.trees import ROOT
from keyvm.protocol.paths import as_text
from keyvm.store.blobs import Batch, Blobs

MAX_ENTRIES = 500_000
MAX_DEPTH = 100
# This names the empty folder, which has no blob.
EMPTY = ""
_FORMAT = 1
_MAX_LINKS = 40
_ROOT_PARTS = ROOT.split("/")[1:]
Kind = Literal["file", "directory", "symlink"]
Change = Literal["added", "modified", "deleted"]


class Entry(NamedTuple):
    type: Kind
    mode: int
    # A folder's size and number of entries are those of all that is in it.
    size: int
    entries: int
    modified_ns: int
    # This is the name of a blob, or a link's target.
    content: str


Node = Mapping[str, Entry]


def os_error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def outside(path: str, *, reads: bool) -> KeyvmError:
    return KeyvmError(
        "not_found" if reads else "validation_failed",
        f"{as_text(path)} is outside {ROOT}, which is all that a file-first workspace keeps.",
        reason="outside_tree_root",
        hint=f"Use a path in {ROOT}.",
    )


def too_large(limit: str) -> KeyvmError:
    hint = "Keep less in it, or use a processful workspace."
    return KeyvmError(
        "workspace_disk_full", f"The tree would have more than {limit}.", reason="tree_too_large", hint=hint
    )


def require_fitting(size: int, count: int, most_gib: int) -> None:
    if size > most_gib << 30 or count > MAX_ENTRIES:
        raise too_large(
            f"{MAX_ENTRIES:,} entries" if count > MAX_ENTRIES else f"its disk_gib, {most_gib} GiB"
        )


def as_folder(node: Node, content: str, mode: int, modified_ns: int) -> Entry:
    size = sum(one.size for one in node.values())
    count = sum(one.entries + 1 for one in node.values())
    return Entry("directory", mode, size, count, modified_ns, content)


def write_node(batch: Batch, node: Node) -> str:
    document = {"format": _FORMAT, "entries": dict(sorted(node.items()))}
    return batch.add(json.dumps(document, separators=(",", ":")).encode()) if node else EMPTY


def read_node(blobs: Blobs, content: str) -> Node:
    if content == EMPTY:
        return {}
    document = json.loads(blobs.path(content).read_bytes())
    if document["format"] != _FORMAT:
        raise newer_format()
    return {name: Entry(*fields) for name, fields in document["entries"].items()}


class Trees:
    def __init__(self, blobs: Blobs) -> None:
        self.blobs = blobs
        self.node = functools.lru_cache(maxsize=32)(functools.partial(read_node, blobs))

    def top(self, root: str) -> Entry:
        return as_folder(self.node(root), root, 0o755, 0)

    def find(self, root: str, path: str, *, follow: bool, reads: bool) -> tuple[list[str], Entry | None]:
        """Resolve an absolute path. Return its parts below the root and its entry, or raise OSError."""
        place: list[tuple[str, Entry | None]] = []
        pending = path.split("/")[::-1]
        links = 0
        while pending:
            name = pending.pop()
            inside = place[-1][1] if place else None
            if inside and inside.type != "directory":
                raise os_error(errno.ENOTDIR)
            if name == "..":
                del place[-1:]
            elif name not in ("", "."):
                if len(name.encode(errors="replace")) > 255:
                    raise os_error(errno.ENAMETOOLONG)
                entry = self.node(inside.content).get(name) if inside else None
                if len(place) == len(_ROOT_PARTS) - 1 and [*(part for part, _ in place), name] == _ROOT_PARTS:
                    entry = self.top(root)
                if entry and entry.type == "symlink" and (follow or pending):
                    if (links := links + 1) > _MAX_LINKS:
                        raise os_error(errno.ELOOP)
                    pending += entry.content.split("/")[::-1]
                    place = [] if posixpath.isabs(entry.content) else place
                else:
                    place.append((name, entry))
        names = [name for name, _ in place]
        if names[: len(_ROOT_PARTS)] != _ROOT_PARTS:
            raise outside(path, reads=reads)
        return names[len(_ROOT_PARTS) :], place[-1][1]

    def with_entry(
        self,
        batch: Batch,
        folder: Entry,
        parts: Sequence[str],
        entry: Entry | None,
        create_parents: bool,
        at_ns: int,
    ) -> Entry:
        """Return the folder with one entry below it replaced or, for None, removed."""
        if len(parts) > MAX_DEPTH:
            raise too_large(f"{MAX_DEPTH} levels")
        node = dict(self.node(folder.content))
        name = parts[0]
        if len(parts) > 1:
            if name not in node and not create_parents:
                raise os_error(errno.ENOENT)
            inner = node.get(name) or as_folder({}, EMPTY, 0o755, at_ns)
            entry = self.with_entry(batch, inner, parts[1:], entry, create_parents, at_ns)
        if entry:
            node[name] = entry
        else:
            del node[name]
        return as_folder(node, write_node(batch, node), folder.mode, at_ns)

    def changes(self, old: str, new: str, prefix: str = ROOT) -> Iterator[tuple[str, Change, Kind]]:
        """Yield the differences between two trees, ignoring times. Equal folders are not read."""
        if old == new:
            return
        before = self.node(old)
        after = self.node(new)
        for name in sorted({name for name, _ in before.items() ^ after.items()}):
            was = before.get(name)
            now = after.get(name)
            path = f"{prefix}/{name}"
            if was and now:
                if (was.type, was.mode) != (now.type, now.mode) or (
                    now.type != "directory" and was.content != now.content
                ):
                    yield path, "modified", now.type
            elif one := now or was:
                yield path, "added" if now else "deleted", one.type
            yield from self.changes(_inside(was), _inside(now), path)


def _inside(entry: Entry | None) -> str:
    return entry.content if entry and entry.type == "directory" else EMPTY


def blobs_below(blobs: Blobs, roots: list[str]) -> set[str]:
    """Return every blob that these trees use. Folders that they share are read only once."""
    files = set[str]()
    folders = set[str]()
    pending = list(roots)
    while pending:
        if (content := pending.pop()) not in folders:
            folders.add(content)
            entries = read_node(blobs, content).values()
            files |= {one.content for one in entries if one.type == "file"}
            pending += (one.content for one in entries if one.type == "directory")
    return files | folders
