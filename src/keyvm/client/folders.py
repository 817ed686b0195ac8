"""A local folder as a stream of tar, in both directions. These functions block."""

import os
import stat
import tarfile
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO, cast

from keyvm.common.errors import KeyvmError

_CHUNK_BYTES = 256 * 1024
_MAX_ENTRIES = 2_000_000
_MAX_HEADER_BYTES = 1 << 20
_PERMISSIONS = 0o777


@dataclass
class Progress:
    """How far a copy is. The total is not known beforehand."""

    files: int = 0
    bytes: int = 0


OnProgress = Callable[[Progress], object]


def _entries(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    pending = sorted(folder.iterdir(), reverse=True)
    while pending:
        yield (path := pending.pop()), (status := path.lstat())
        if stat.S_ISDIR(status.st_mode):
            pending += sorted(path.iterdir(), reverse=True)


def _pieces(folder: Path, progress: Progress) -> Iterator[bytes]:
    first_names: dict[tuple[int, int], str] = {}
    for path, status in _entries(folder):
        member = tarfile.TarInfo(path.relative_to(folder).as_posix())
        member.mode = status.st_mode & _PERMISSIONS
        member.mtime = status.st_mtime
        inode = status.st_dev, status.st_ino
        if stat.S_ISDIR(status.st_mode):
            member.type = tarfile.DIRTYPE
        elif stat.S_ISLNK(status.st_mode):
            member.type = tarfile.SYMTYPE
            member.linkname = os.readlink(path).replace(os.sep, "/")
        elif not stat.S_ISREG(status.st_mode):
            # A socket or a pipe has no content, and means nothing on another computer.
            continue
        elif status.st_nlink > 1 and first_names.setdefault(inode, member.name) != member.name:
            member.type = tarfile.LNKTYPE
            member.linkname = first_names[inode]
        else:
            member.size = status.st_size
        yield member.tobuf()
        if member.size:
            yield from _content(path, member.size, progress)
        progress.files += not member.isdir()
    yield bytes(2 * tarfile.BLOCKSIZE)


def _content(path: Path, size: int, progress: Progress) -> Iterator[bytes]:
    left = size
    with path.open("rb") as file:
        while left:
            if not (chunk := file.read(min(left, _CHUNK_BYTES))):
                message = f"{path} shrank while it was read."
                raise KeyvmError(
                    "conflict", message, reason="file_changed", hint="Try again once it is written."
                )
            left -= len(chunk)
            progress.bytes += len(chunk)
            yield chunk
    yield bytes(-size % tarfile.BLOCKSIZE)


def pack(folder: Path, progress: Progress) -> Iterator[bytes]:
    """Yield the archive, in chunks that are large enough to be worth a thread's turn."""
    chunk = bytearray()
    for piece in _pieces(folder, progress):
        chunk += piece
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def _refuse(problem: str) -> KeyvmError:
    hint = "The files before it have been copied, and nothing outside the target was touched."
    return KeyvmError(
        "conflict", f"The folder cannot be copied: {problem}.", reason="unsafe_archive", hint=hint
    )


class _Source:
    """tarfile reads an extended header whole, however large it is, so that is bounded here."""

    def __init__(self, read: Callable[[], bytes]) -> None:
        self._read = read
        self.allowance = _MAX_HEADER_BYTES

    def read(self, _: int) -> bytes:
        if self.allowance < 0:
            raise tarfile.ReadError("a header is too long")
        self.allowance -= len(chunk := self._read())
        return chunk


class _Unpacker:
    """The archive is a hostile guest's. No link is ever followed, whether it has made it or it was there."""

    def __init__(self, target: Path, progress: Progress, on_progress: OnProgress) -> None:
        self._target = target
        self._progress = progress
        self._on_progress = on_progress
        self._written: set[Path] = set()
        self._made: dict[Path, tarfile.TarInfo] = {}

    def _place(self, name: str) -> Path:
        path = self._target
        for part in (part for part in name.split("/") if part not in ("", ".")):
            # On Windows, a backslash or a colon would lead elsewhere.
            is_plain = PurePath(part).parts == (part,) and not (os.name == "nt" and ":" in part)
            if name.startswith("/") or part == ".." or not is_plain or "\0" in part:
                raise _refuse(f"{name[:200]!r} would leave the target")
            if path != self._target and not _is_folder(path):
                raise _refuse(f"{name[:200]!r} is below something that is not a folder here")
            path /= part
        return path

    def take(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        path = self._place(member.name)
        if member.isdir():
            if not os.path.lexists(path):
                path.mkdir(0o700)
                self._made[path] = member
            elif not _is_folder(path):
                raise _refuse(f"{member.name[:200]!r} is a folder there, and none here")
        elif _is_folder(path):
            raise _refuse(f"{member.name[:200]!r} is a folder here, and none there")
        elif member.issym() or member.islnk() or (member.isreg() and not member.issparse()):
            draft = path.with_name(f".keyvm-{uuid.uuid4().hex}")
            try:
                self._make(archive, member, draft)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
            (self._written.discard if member.issym() else self._written.add)(path)
            self._progress.files += 1
            self._on_progress(self._progress)

    def _make(self, archive: tarfile.TarFile, member: tarfile.TarInfo, draft: Path) -> None:
        if member.issym():
            draft.symlink_to(member.linkname)
        elif member.islnk():
            if (source := self._place(member.linkname)) not in self._written or source.is_symlink():
                raise _refuse(f"{member.name[:200]!r} is a hard link to something that was not copied")
            os.link(source, draft)
        else:
            content = cast(IO[bytes], archive.extractfile(member))
            with draft.open("xb") as file:
                while chunk := content.read(_CHUNK_BYTES):
                    self._progress.bytes += file.write(chunk)
                    self._on_progress(self._progress)
            _set_attributes(draft, member)

    def finish(self) -> None:
        """Set the folders' modes and times last, since filling a folder needs the one and moves the other."""
        for path, member in reversed(self._made.items()):
            _set_attributes(path, member)


def _is_folder(path: Path) -> bool:
    """Tell whether it is a real folder. A junction of Windows leads elsewhere as a link does."""
    return not path.is_symlink() and path.is_dir() and not getattr(path.lstat(), "st_reparse_tag", 0)


def _set_attributes(path: Path, member: tarfile.TarInfo) -> None:
    path.chmod(member.mode & _PERMISSIONS)
    if 0 <= member.mtime < 1 << 33:
        os.utime(path, (member.mtime, member.mtime))


def unpack(read: Callable[[], bytes], target: Path, on_progress: OnProgress) -> Progress:
    """Unpack what `read` gives into the target, which is made if need be. Nothing is deleted."""
    progress = Progress()
    unpacker = _Unpacker(target, progress, on_progress)
    source = _Source(read)
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with tarfile.open(fileobj=cast(IO[bytes], source), mode="r|") as archive:
            for count, member in enumerate(iter(archive.next, None)):
                archive.members.clear()  # type: ignore[attr-defined]
                if count > _MAX_ENTRIES or member.size < 0:
                    raise tarfile.ReadError(f"it has more than {_MAX_ENTRIES:,} entries, or one of no size")
                source.allowance = member.size + _MAX_HEADER_BYTES
                unpacker.take(archive, member)
                source.allowance = _MAX_HEADER_BYTES
        # A transfer that is cut between two entries shows only in the rest of the response.
        while source.read(0):
            pass
    except (tarfile.TarError, ValueError, RecursionError) as error:
        raise _refuse(f"its archive is damaged ({error})") from None
    finally:
        unpacker.finish()
    return progress
