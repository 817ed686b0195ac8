"""Layers in, one tar file out. Contents wait in a spool file, and everything else in a tree."""

import io
import shutil
import tarfile
from typing import IO, Any, Self

from keyvm.images.oci import refusals
from keyvm.images.oci.tree import MAX_PATH_BYTES, Attributes, File, Folder, Tree, split

MAX_ID = 2**32 - 2
_WHITEOUT = b".wh."
_OPAQUE = b".wh..wh..opq"
# The one extended attribute that mke2fs takes from a tar file.
_CAPABILITIES = "SCHILY.xattr.security.capability"
_LATEST_TIME = 2**31 - 1
_CHUNK_BYTES = 1 << 18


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


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


class Flattener:
    def __init__(self, spool: IO[bytes]) -> None:
        self.tree = Tree()
        self._spool = spool
        self._spooled = 0

    def add_layer(self, layer: IO[bytes]) -> None:
        """Reads an uncompressed tar file once, from start to end."""
        self.tree.layer += 1
        try:
            with tarfile.open(fileobj=layer, mode="r|", tarinfo=_StrictHeader, encoding="utf-8") as archive:
                while member := archive.next():
                    self._add_member(archive, member)
                    # tarfile would keep every header.
                    archive.members.clear()  # type: ignore[attr-defined]
        except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
            raise refusals.damaged(f"layer {self.tree.layer} is not a valid tar file ({error})") from None

    def _add_member(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        self.tree.count_entry()
        parts = split(_raw(member.name))
        # The root is not the image's to change, and AUFS kept its own records in .wh. folders.
        if not parts or any(part.startswith(_WHITEOUT) for part in parts[:-1]):
            return
        if parts[-1].startswith(_WHITEOUT):
            self.tree.hide(parts[:-1], None if parts[-1] == _OPAQUE else parts[-1].removeprefix(_WHITEOUT))
        else:
            self.tree.put(parts, self._read_node(archive, member))

    def _read_node(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> File | Folder:
        shown, target = refusals.show(_raw(member.name)), _raw(member.linkname)
        if not (0 <= member.uid <= MAX_ID and 0 <= member.gid <= MAX_ID):
            raise refusals.damaged(f"{shown} has an owner that Linux cannot have")
        mtime = int(min(max(member.mtime, 0), _LATEST_TIME))
        capabilities = member.pax_headers.get(_CAPABILITIES)
        attributes = Attributes(member.mode & 0o7777, member.uid, member.gid, mtime, capabilities)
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
        if member.isreg() and member.size >= 0 and (content := archive.extractfile(member)):
            return self._store(content, member.size, attributes)
        raise refusals.damaged(f"{shown} is of an unknown type")

    def _store(self, content: IO[bytes], size: int, attributes: Attributes) -> File:
        offset = self._spooled
        self._spooled += size
        refusals.require_size(self._spooled)
        shutil.copyfileobj(content, self._spool, _CHUNK_BYTES)
        return File(tarfile.REGTYPE, attributes, offset, size)

    def add_file(self, path: bytes, content: bytes) -> None:
        self.tree.put(split(path), self._store(io.BytesIO(content), len(content), Attributes(0o644)))

    def read_file(self, path: bytes, limit: int) -> bytes:
        """Empty if there is no such file."""
        file = self.tree.find(split(path))
        if not isinstance(file, File):
            return b""
        self._spool.seek(file.offset)
        content = self._spool.read(min(file.size, limit))
        self._spool.seek(0, io.SEEK_END)
        return content

    def write(self, output: IO[bytes]) -> int:
        """Returns the number of entries."""
        first_names: dict[File, bytes] = {}
        count = 0
        for path, node in self.tree.walk():
            count += 1
            header = _header(path, node.attributes)
            if isinstance(node, Folder):
                header.type = tarfile.DIRTYPE
            elif (first_name := first_names.setdefault(node, path)) != path:
                header.type, header.linkname = tarfile.LNKTYPE, _text(first_name)
            else:
                header.type, header.linkname, header.size = node.kind, _text(node.target), node.size
                header.devmajor, header.devminor = node.device
            if not (header.name + header.linkname).isascii():
                # libarchive would otherwise normalize the names as Unicode.
                header.pax_headers = {"hdrcharset": "BINARY", **header.pax_headers}
            output.write(header.tobuf(tarfile.PAX_FORMAT, "utf-8"))
            if isinstance(node, File) and header.size:
                self.write_content(node, output)
                output.write(bytes(-node.size % tarfile.BLOCKSIZE))
        output.write(bytes(2 * tarfile.BLOCKSIZE))
        return count

    def write_content(self, file: File, output: IO[bytes]) -> None:
        self._spool.seek(file.offset)
        for done in range(0, file.size, _CHUNK_BYTES):
            output.write(self._spool.read(min(_CHUNK_BYTES, file.size - done)))


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def _header(path: bytes, attributes: Attributes) -> tarfile.TarInfo:
    header = tarfile.TarInfo(_text(path))
    header.mode, header.mtime = attributes.mode, attributes.mtime
    header.uid, header.gid = attributes.uid, attributes.gid
    if attributes.capabilities:
        header.pax_headers = {_CAPABILITIES: attributes.capabilities}
    return header
