"""Choosing the files of a COPY or an ADD from archives, and making the archive that puts them in place.

Nothing is unpacked on the host, so the names in a guest's archive can harm only another guest.
All of this blocks.
"""

import bz2
import copy
import gzip
import hashlib
import lzma
import posixpath
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from keyvm.features.builds.archives import read_members
from keyvm.features.builds.dockerfiles.stages import Copy
from keyvm.models.dockerfiles import find_in_context, refuse_line
from keyvm.models.recipes import MAX_UPLOAD_BYTES

_CHUNK_BYTES = 256 * 1024
_MAX_LINKS = 40
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


@dataclass(frozen=True)
class _Entry:
    member: tarfile.TarInfo
    archive: Path

    def chunks(self) -> Iterator[bytes]:
        with self.archive.open("rb") as file:
            file.seek(self.member.offset_data)
            for at in range(0, self.member.size, _CHUNK_BYTES):
                yield file.read(min(self.member.size - at, _CHUNK_BYTES))


Tree = dict[str, _Entry]


def read_tree(archive: Path) -> Tree:
    return {
        posixpath.normpath(f"/{one.name}").lstrip("/"): _Entry(one, archive) for one in read_members(archive)
    }


def _below(tree: Tree, folder: str) -> Tree:
    """Return a folder's content, with its hard links still leading to the right names."""
    prefix = f"{folder}/" if folder else ""
    found = {}
    for name, entry in tree.items():
        if name and name.startswith(prefix):
            if entry.member.islnk():
                entry = _Entry(copy.copy(entry.member), entry.archive)
                entry.member.linkname = posixpath.normpath(entry.member.linkname).removeprefix(prefix)
            found[name.removeprefix(prefix)] = entry
    return found


@dataclass
class Selection:
    """These files go into the target folder. A lone file may instead take the target's name."""

    entries: Tree = field(default_factory=dict)
    lone_file: str | None = None
    mode: int | None = None

    def chunks(self, rename: str | None = None) -> Iterator[bytes]:
        for name, entry in self.entries.items():
            member = entry.member
            header = tarfile.TarInfo(rename or name)
            for attribute in ("type", "linkname", "uid", "gid", "mtime", "devmajor", "devminor"):
                setattr(header, attribute, getattr(member, attribute))
            header.mode = member.mode if self.mode is None else self.mode
            header.size = member.size if member.isreg() else 0
            yield header.tobuf()
            if header.size:
                yield from entry.chunks()
                yield bytes(-header.size % tarfile.BLOCKSIZE)
        yield bytes(2 * tarfile.BLOCKSIZE)

    def digest(self) -> str:
        digest = hashlib.sha256(repr(self.lone_file).encode())
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()


def _followed(tree: Tree, name: str) -> str:
    for _ in range(_MAX_LINKS):
        if name not in tree or not tree[name].member.issym():
            break
        name = posixpath.normpath(posixpath.join("/", posixpath.dirname(name), tree[name].member.linkname))[
            1:
        ]
    return name


def _unpacked(wanted: Copy, entry: _Entry, scratch: Path) -> Tree | None:
    """Return the content of a file that is a tar archive, compressed or not, which is what ADD copies."""
    with (
        tempfile.TemporaryFile(dir=scratch) as packed,
        tempfile.NamedTemporaryFile(dir=scratch, delete=False) as plain,
    ):
        packed.writelines(entry.chunks())
        packed.seek(0)
        start = packed.read(8)
        packed.seek(0)
        reader = next(
            (read(packed) for magic, read in _DECOMPRESSORS.items() if start.startswith(magic)), packed
        )
        try:
            tarfile.TarInfo.frombuf(chunk := reader.read(tarfile.BLOCKSIZE), "utf-8", "surrogateescape")
        except (tarfile.TarError, OSError, EOFError, lzma.LZMAError):
            return None
        try:
            while chunk and plain.tell() <= MAX_UPLOAD_BYTES:
                plain.write(chunk)
                chunk = reader.read(_CHUNK_BYTES)
        except (gzip.BadGzipFile, EOFError, lzma.LZMAError) as error:
            raise refuse_line(wanted.instruction, f"its archive is damaged ({error})") from None
        if chunk:
            raise refuse_line(wanted.instruction, f"it unpacks to more than {MAX_UPLOAD_BYTES >> 30} GiB")
    content = _below(read_tree(Path(plain.name)), "")
    if any(entry.member.issparse() for entry in content.values()):
        raise refuse_line(
            wanted.instruction, "its archive has sparse files", "COPY it, and unpack it in a RUN."
        )
    return content


def _tops_in_context(wanted: Copy, context: Tree) -> Iterator[str]:
    for pattern in wanted.patterns:
        yield from find_in_context(wanted.instruction, pattern, context)


def select(wanted: Copy, tree: Tree, scratch: Path) -> Selection:
    """Choose from the context, or from the archive in which a stage has sent the matches."""
    selection = Selection(mode=wanted.mode)
    files = []
    tops = (
        [name for name in tree if name.count("/") == 1]
        if wanted.stage
        else list(_tops_in_context(wanted, tree))
    )
    for top in tops:
        name = _followed(tree, top)
        if name and name not in tree:
            raise refuse_line(wanted.instruction, f"the link {top[:200]} leads to nothing in the context")
        if not name or tree[name].member.isdir():
            selection.entries |= _below(tree, name)
        elif (
            wanted.instruction.name == "ADD"
            and (content := _unpacked(wanted, tree[name], scratch)) is not None
        ):
            selection.entries |= content
        else:
            files.append(posixpath.basename(top))
            selection.entries[files[-1]] = tree[name]
    for name, text in wanted.heredocs:
        with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file:
            member = tarfile.TarInfo(name)
            member.size = file.write(text.encode(errors="replace"))
        files.append(name)
        selection.entries[name] = _Entry(member, Path(file.name))
    if len(files) == 1 == len(tops) + len(wanted.heredocs):
        selection.lone_file = files[0]
    return selection
