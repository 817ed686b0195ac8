"""Merging layers into one tar file. File contents wait in a layer or a spool, and all else in a tree."""

import io
import re
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, Literal, Self

from keyvm.protocol import layers
from keyvm.protocol.layers import raw
from keyvm.runtimes.images.oci import limits, refusals
from keyvm.runtimes.images.oci.tree import MAX_PATH_BYTES, Attributes, File, Folder, Tree, split

MAX_ID = 2**32 - 2
_WHITEOUT = layers.WHITEOUT.encode()
_OPAQUE = b".wh..wh..opq"
# Linux takes 255 bytes, and debugfs no line break.
_XATTR_NAME = re.compile(rb"(?=.{,255}\Z)(user|trusted|security|system)\.[^\0\r\n]+")


class _StrictHeader(tarfile.TarInfo):
    """By itself, tarfile takes a broken header for the end of the archive, and refuses an empty file."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        errors: Any = tarfile
        try:
            return super().fromtarfile(archive)
        except errors.EmptyHeaderError:
            raise errors.EOFHeaderError from None
        except (errors.InvalidHeaderError, errors.TruncatedHeaderError) as error:
            raise tarfile.ReadError(str(error)) from None


class Flattener:
    def __init__(self, spool: IO[bytes], *, from_guests: bool = False) -> None:
        """In an image's layers every name with `.wh.` is a whiteout. Guests mark theirs with a header."""
        self.tree = Tree()
        self._spool = spool
        self._from_guests = from_guests
        self._spooled = 0
        self._stored_bytes = 0
        self._in_place: IO[bytes] | None = None
        self._hole_bytes = 0

    def add_layer(self, layer: IO[bytes], *, in_place: bool = False) -> None:
        """Read an uncompressed tar file. With `in_place`, its content is not copied, so it must stay open."""
        self.tree.layer += 1
        self._in_place = layer if in_place else None
        mode: Literal["r:", "r|"] = "r:" if in_place else "r|"
        try:
            with tarfile.open(fileobj=layer, mode=mode, tarinfo=_StrictHeader, encoding="utf-8") as archive:
                while member := archive.next():
                    self._add_member(archive, member)
                    # tarfile would keep every header.
                    archive.members.clear()  # type: ignore[attr-defined]
        except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
            raise refusals.damaged(f"layer {self.tree.layer} is not a valid tar file ({error})") from None

    def _add_member(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        self.tree.count_entry()
        parts = split(raw(member.name))
        # The root is not a layer's to change.
        if not parts:
            return
        *parents, name = parts
        if self._from_guests and layers.IS_DELETION in member.pax_headers:
            self.tree.hide(parents, name.removeprefix(_WHITEOUT))
        elif self._from_guests or not any(part.startswith(_WHITEOUT) for part in parts):
            self.tree.put(parts, self._read_node(archive, member))
        # AUFS kept its own records in .wh. folders.
        elif not any(part.startswith(_WHITEOUT) for part in parents):
            self.tree.hide(parents, None if name == _OPAQUE else name.removeprefix(_WHITEOUT))

    def _xattrs(self, member: tarfile.TarInfo) -> tuple[tuple[str, bytes], ...]:
        """Return the attributes to keep. An image's mostly describe its build host, as SELinux labels do."""
        found = layers.xattrs_of(member)
        kept = [name for name in found if self._from_guests or name == layers.CAPABILITIES]
        for name in kept:
            if not _XATTR_NAME.fullmatch(raw(name)):
                path = refusals.show(raw(member.name))
                raise refusals.damaged(
                    f"{path} has the attribute {refusals.show(raw(name))}, which it cannot keep"
                )
        return tuple((name, found[name]) for name in kept)

    def _read_node(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> File | Folder:
        shown = refusals.show(raw(member.name))
        target = raw(member.linkname)
        if not (0 <= member.uid <= MAX_ID and 0 <= member.gid <= MAX_ID):
            raise refusals.damaged(f"{shown} has an owner that Linux cannot have")
        mode = member.mode & 0o7777
        attributes = Attributes(mode, member.uid, member.gid, layers.time_of(member), self._xattrs(member))
        if member.isdir():
            return Folder(attributes)
        if member.islnk():
            *parents, name = split(target) or [b""]
            folder = self.tree.find(parents)
            if isinstance(folder, Folder) and isinstance(original := folder.get(name), File):
                return original
            raise refusals.damaged(f"{shown} is a hard link to {refusals.show(target)}, which is not a file")
        if member.issym():
            if not 0 < len(target) <= MAX_PATH_BYTES or b"\0" in target:
                raise refusals.damaged(f"the link {shown} has a target that Linux cannot have")
            return File(tarfile.SYMTYPE, attributes, target=target)
        if member.isdev():
            if not (0 <= member.devmajor < 1 << 12 and 0 <= member.devminor < 1 << 20):
                raise refusals.damaged(f"the device {shown} has a number that Linux cannot have")
            return File(member.type, attributes, device=(member.devmajor, member.devminor))
        if member.isreg() and member.size >= 0:
            runs = layers.runs_of(archive, member)
            if self._in_place:
                self._count(member.size, runs)
                return File(
                    tarfile.REGTYPE,
                    attributes,
                    member.offset_data,
                    member.size,
                    tuple(runs),
                    source=self._in_place,
                )
            chunks = (chunk for _, chunk in layers.read_runs(archive, runs))
            return self._store(chunks, member.size, runs, attributes)
        raise refusals.damaged(f"{shown} is of an unknown type")

    def _count(self, size: int, runs: Sequence[layers.Run]) -> None:
        stored = sum(length for _, length in runs)
        self._stored_bytes += stored
        self._hole_bytes += size - stored
        refusals.require_size(self._stored_bytes)
        if self._hole_bytes > limits.MAX_HOLE_BYTES:
            raise refusals.too_large(
                f"sparse files with more than {limits.MAX_HOLE_BYTES >> 40} TiB of holes"
            )

    def _store(
        self, chunks: Iterable[bytes], size: int, runs: Sequence[layers.Run], attributes: Attributes
    ) -> File:
        self._count(size, runs)
        offset = self._spool.seek(self._spooled)
        self._spool.writelines(chunks)
        self._spooled = self._spool.tell()
        return File(tarfile.REGTYPE, attributes, offset, size, tuple(runs))

    def add_file(self, path: bytes, content: bytes) -> None:
        file = self._store([content], len(content), [(0, len(content))], Attributes(0o644))
        self.tree.put(split(path), file)

    def read_file(self, path: bytes, limit: int) -> bytes:
        """Return the first `limit` bytes of a file, or nothing if there is no such file."""
        file = self.tree.find(split(path))
        content = io.BytesIO()
        for offset, chunk in self.chunks_of(file) if isinstance(file, File) else ():
            if offset >= limit:
                break
            content.seek(offset)
            content.write(chunk[: limit - offset])
        return content.getvalue()

    def chunks_of(self, file: File) -> Iterator[tuple[int, bytes]]:
        """Yield all of a file but its holes, each chunk with its offset."""
        source = file.source or self._spool
        source.seek(file.offset)
        for offset, length in file.runs:
            for start in range(offset, offset + length, layers.CHUNK_BYTES):
                yield start, source.read(min(layers.CHUNK_BYTES, offset + length - start))

    def write(self, output: IO[bytes]) -> int:
        """Write the merged tree as a tar file, and return the number of entries."""
        first_names: dict[File, bytes] = {}
        count = 0
        for path, node in self.tree.walk():
            count += 1
            header = _header(path, node.attributes)
            if isinstance(node, Folder):
                header.type = tarfile.DIRTYPE
            elif (first_name := first_names.setdefault(node, path)) != path:
                header.type = tarfile.LNKTYPE
                header.linkname = _text(first_name)
            else:
                header.type = node.kind
                header.linkname = _text(node.target)
                header.size = node.size
                header.devmajor, header.devminor = node.device
            if not (header.name + header.linkname).isascii():
                # libarchive would otherwise normalize the names as Unicode.
                header.pax_headers = {"hdrcharset": "BINARY", **header.pax_headers}
            if isinstance(node, File) and header.size:
                output.write(layers.encode_header(header, node.runs))
                output.writelines(chunk for _, chunk in self.chunks_of(node))
                output.write(layers.padding(sum(length for _, length in node.runs)))
            else:
                output.write(layers.encode_header(header))
        output.write(layers.END_OF_ARCHIVE)
        return count


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def _header(path: bytes, attributes: Attributes) -> tarfile.TarInfo:
    header = tarfile.TarInfo(_text(path))
    header.mode = attributes.mode
    header.uid = attributes.uid
    header.gid = attributes.gid
    layers.set_mtime(header, attributes.mtime_ns)
    layers.set_xattrs(header, dict(attributes.xattrs))
    return header
