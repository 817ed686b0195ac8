"""Checking an uploaded tar file before it is kept, and making one of a single file."""

import io
import posixpath
import tarfile
from collections.abc import Iterator
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.models.recipes import MAX_ARCHIVE_ENTRIES, MAX_UPLOAD_BYTES
from keyvm.workspaces.calls.layers import chunks_of

_MAX_HEADER_BYTES = 64 << 10


class _HeadersOnly(io.FileIO):
    """A file that refuses large reads, since tarfile reads an extended header of any size whole."""

    def read(self, size: int | None = -1) -> bytes:
        if not 0 <= (size or 0) <= _MAX_HEADER_BYTES:
            raise tarfile.ReadError("a header is too long")
        return super().read(size)


def _refuse(problem: str, reason: str = "invalid_path") -> KeyvmError:
    hint = "Upload an uncompressed tar file of files, folders and links that all stay inside it."
    return KeyvmError("validation_failed", f"The archive {problem}.", reason=reason, hint=hint)


def _parts(path: str) -> tuple[str, ...]:
    return tuple(part for part in path.split("/") if part not in ("", "."))


def _leaves(start: tuple[str, ...], target: str, links: set[tuple[str, ...]]) -> bool:
    """Tell whether a link's target may leave the root. A `..` after another link could go anywhere."""
    place = list(start)
    is_sure = True
    for part in _parts(target):
        if part != "..":
            place.append(part)
            is_sure &= tuple(place) not in links
        elif not place or not is_sure:
            return True
        else:
            place.pop()
    return posixpath.isabs(target)


def read_members(path: Path) -> Iterator[tarfile.TarInfo]:
    """Yield an archive's entries, and refuse one that is malformed or too large."""
    size = 0
    try:
        with _HeadersOnly(path) as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for count, member in enumerate(iter(archive.next, None), 1):
                archive.members.clear()  # type: ignore[attr-defined]
                if count > MAX_ARCHIVE_ENTRIES:
                    raise _refuse(f"has more than {MAX_ARCHIVE_ENTRIES:,} entries", "too_many_files")
                if (size := size + member.size + len(member.name + member.linkname)) > MAX_UPLOAD_BYTES:
                    raise _refuse(f"unpacks to more than {MAX_UPLOAD_BYTES >> 30} GiB", "upload_too_large")
                yield member
    except (tarfile.TarError, ValueError, RecursionError) as error:
        raise _refuse(f"is not an uncompressed tar file ({error})", "invalid_archive") from None


def check_archive(path: Path) -> None:
    members = []
    for member in read_members(path):
        members.append((member.name, member.type, member.linkname))
        if not (member.isreg() or member.isdir() or member.issym() or member.islnk()):
            raise _refuse(f"has {member.name[:200]!r}, which is a device or a pipe")
    links = {_parts(name) for name, kind, _ in members if kind == tarfile.SYMTYPE}
    files = {_parts(name) for name, kind, _ in members if kind in tarfile.REGULAR_TYPES} - links
    for name, kind, target in members:
        parts = _parts(name)
        if (
            name.startswith("/")
            or ".." in parts
            or len(name) > 4096
            or any(parts[:end] in links for end in range(len(parts)))
        ):
            raise _refuse(f"has {name[:200]!r}, which leaves its root or is below a link")
        is_bad_link = kind == tarfile.SYMTYPE and _leaves(parts[:-1], target, links)
        if is_bad_link or (
            kind == tarfile.LNKTYPE and (target.startswith("/") or _parts(target) not in files)
        ):
            raise _refuse(f"has the link {name[:200]!r}, which leaves its root")


def as_archive(file: Path, name: str, mode: int) -> Iterator[bytes]:
    header = tarfile.TarInfo(name)
    header.size = file.stat().st_size
    header.mode = mode
    yield header.tobuf()
    yield from chunks_of(file)
    yield bytes(-header.size % tarfile.BLOCKSIZE + 2 * tarfile.BLOCKSIZE)
