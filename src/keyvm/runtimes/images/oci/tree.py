"""An image's file system, in memory. Every path resolves inside its root, since there is nothing else."""

import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO

from keyvm.protocol.layers import Run
from keyvm.runtimes.images.oci import limits, refusals

MAX_PATH_BYTES = 4095
_MAX_NAME_BYTES = 255
_MAX_LINKS_FOLLOWED = 40


@dataclass(slots=True, frozen=True)
class Attributes:
    mode: int = 0o755
    uid: int = 0
    gid: int = 0
    mtime_ns: int = 0
    xattrs: tuple[tuple[str, bytes], ...] = ()


@dataclass(slots=True, frozen=True, eq=False)
class File:
    """A file is anything but a folder. Hard links are several names for one File."""

    kind: bytes
    attributes: Attributes
    # The content of the file's runs is at this offset in `source`, or else in the spool.
    offset: int = 0
    size: int = 0
    runs: tuple[Run, ...] = ()
    target: bytes = b""
    device: tuple[int, int] = (0, 0)
    source: IO[bytes] | None = None


@dataclass(slots=True, eq=False)
class Folder:
    attributes: Attributes = field(default_factory=Attributes)
    # Each name maps to its node and to the last layer that wrote it, or wrote below it.
    children: dict[bytes, tuple["File | Folder", int]] = field(default_factory=dict)
    emptied_in_layer: int = -1

    def get(self, name: bytes) -> "File | Folder | None":
        return self.children[name][0] if name in self.children else None


def split(path: bytes) -> list[bytes]:
    """Split a path into names. As in Docker, `..` is resolved before links are, and stops at the root."""
    if len(path) > MAX_PATH_BYTES or b"\0" in path:
        raise refusals.damaged(f"Linux cannot have the path {refusals.show(path)}")
    parts: list[bytes] = []
    for part in path.split(b"/"):
        if part == b"..":
            del parts[-1:]
        elif part not in (b"", b"."):
            parts.append(part)
    return parts


class Tree:
    def __init__(self) -> None:
        self.root = Folder()
        self.layer = 0
        self._entries = 0

    def count_entry(self) -> None:
        self._entries += 1
        if self._entries > limits.MAX_ENTRIES:
            raise refusals.too_large(f"more than {limits.MAX_ENTRIES:,} entries")

    def find(self, parts: Sequence[bytes]) -> File | Folder | None:
        """Return what is at a path, following every link, the last one too."""
        return self._resolve(parts, create=False)

    def make_folders(self, parts: Sequence[bytes]) -> Folder:
        """Make a folder and its parents, following links. A file that is in the way is replaced."""
        folder = self._resolve(parts, create=True)
        assert isinstance(folder, Folder)
        return folder

    def _resolve(self, parts: Sequence[bytes], *, create: bool) -> File | Folder | None:
        pending = list(reversed(parts))
        trail = [self.root]
        links = 0
        while pending:
            name = pending.pop()
            if name == b"..":
                del trail[max(len(trail) - 1, 1) :]
                continue
            node = trail[-1].get(name)
            if isinstance(node, File) and node.kind == tarfile.SYMTYPE:
                if (links := links + 1) > _MAX_LINKS_FOLLOWED:
                    if not create:
                        return None
                    raise refusals.damaged(f"the links in {refusals.show(b'/'.join(parts))} form a loop")
                if node.target.startswith(b"/"):
                    del trail[1:]
                pending += [part for part in reversed(node.target.split(b"/")) if part not in (b"", b".")]
                continue
            if not isinstance(node, Folder):
                if not create:
                    return None if pending else node
                self.count_entry()
                node = Folder()
            if create:
                self._name(trail[-1], name, node)
            trail.append(node)
        return trail[-1]

    def _name(self, folder: Folder, name: bytes, node: File | Folder) -> None:
        if len(name) > _MAX_NAME_BYTES:
            raise refusals.damaged(f"the name {refusals.show(name)} is longer than {_MAX_NAME_BYTES} bytes")
        folder.children[name] = node, self.layer

    def put(self, parts: Sequence[bytes], node: File | Folder) -> None:
        """Replace what is at a path. A folder that is put over a folder keeps the content of that one."""
        parent = self.make_folders(parts[:-1])
        existing = parent.get(parts[-1])
        if isinstance(node, Folder) and isinstance(existing, Folder):
            existing.attributes = node.attributes
            node = existing
        self._name(parent, parts[-1], node)

    def hide(self, parts: Sequence[bytes], name: bytes | None) -> None:
        """Remove what lower layers put in a folder: one name, or all. This layer's entries stay."""
        folder = self.find(parts)
        if not isinstance(folder, Folder):
            return
        pending = [(folder, name)]
        while pending:
            folder, name = pending.pop()
            # A folder is searched once in a layer, however many whiteouts cover it.
            if folder.emptied_in_layer == self.layer:
                continue
            if name is None:
                folder.emptied_in_layer = self.layer
            for hidden in list(folder.children) if name is None else folder.children.keys() & {name}:
                node, layer = folder.children[hidden]
                if layer < self.layer:
                    del folder.children[hidden]
                elif isinstance(node, Folder):
                    pending.append((node, None))

    def walk(self, top: Folder | None = None) -> Iterator[tuple[bytes, File | Folder]]:
        """Yield each folder just before its content, at whose end GNU tar sets the folder's times."""
        pending = [(b"", iter((top or self.root).children.items()))]
        while pending:
            prefix, children = pending[-1]
            for name, (node, _) in children:
                path = prefix + name
                if len(path) > MAX_PATH_BYTES:
                    raise refusals.damaged(f"Linux cannot have the path {refusals.show(path)}")
                yield path, node
                if isinstance(node, Folder):
                    pending.append((path + b"/", iter(node.children.items())))
                    break
            else:
                pending.pop()
