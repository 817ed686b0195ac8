"""Checks a recipe's local files and folders, and packs them for upload. These functions block."""

import hashlib
import os
import stat
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from keyvm.common.home import Home
from keyvm.models.recipes import MAX_ARCHIVE_ENTRIES, MAX_UPLOAD_BYTES, FileEntry, refuse

# A filter gets a relative path, and whether that is a folder.
Filter = Callable[[str, bool], bool]


@dataclass(frozen=True)
class Source:
    path: Path
    # A folder's sorted entries, each with its relative path. None for a file.
    entries: list[tuple[str, os.stat_result]] | None


def _entries(folder: Path, is_needed: Filter) -> Iterator[tuple[str, os.stat_result]]:
    pending = [folder]
    while pending:
        for path in pending.pop().iterdir():
            name = path.relative_to(folder).as_posix()
            if is_needed(name, is_folder := stat.S_ISDIR((status := path.lstat()).st_mode)):
                yield name, status
                pending += [path] * is_folder


def _checked_entries(folder: Path, field: str, is_needed: Filter) -> list[tuple[str, os.stat_result]]:
    found = []
    size = 0
    for name, status in _entries(folder, is_needed):
        found.append((name, status))
        if stat.S_ISLNK(status.st_mode):
            if (folder / name).readlink().is_absolute() or not Path(
                os.path.realpath(folder / name)
            ).is_relative_to(folder):
                raise refuse(
                    field, "invalid_path", f"the link {name} leaves its folder", "Put a copy in its place."
                )
        elif not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            raise refuse(
                field, "invalid_path", f"{name} is neither a file, a folder nor a link", "Remove it."
            )
        if len(found) > MAX_ARCHIVE_ENTRIES:
            problem = f"it has more than {MAX_ARCHIVE_ENTRIES:,} entries"
            raise refuse(field, "too_many_files", problem, "Install dependencies in a step instead.")
        _require_size(size := size + status.st_size, field)
    return sorted(found, key=lambda one: one[0].split("/"))


def _require_size(size: int, field: str) -> None:
    if size > MAX_UPLOAD_BYTES:
        raise refuse(
            field,
            "upload_too_large",
            f"it has more than {MAX_UPLOAD_BYTES >> 30} GiB",
            "Download it in a step.",
        )


def check(
    entry: FileEntry, field: str, start: Path, within: Path, is_needed: Filter = lambda *_: True
) -> Source:
    """Check that an entry's source may be uploaded. This reads only names and sizes."""
    path = Path(os.path.realpath(start / str(entry.source)))
    home = Home.from_environment().root.resolve()
    if entry.upload:
        raise refuse(field, "invalid_recipe", "it has both from and upload", "Keep one.")
    field += ".from" * (".files[" in field)
    if not path.is_relative_to(within):
        raise refuse(
            field, "invalid_path", f"{entry.source} leads out of {within}", "Copy it into that folder."
        )
    if path.is_relative_to(home) or home.is_relative_to(path):
        raise refuse(
            field, "invalid_path", f"{entry.source} has keyvm's own keys in it", "Name a narrower folder."
        )
    try:
        if not path.is_file() and entry.kind == "file" and path.exists():
            raise refuse(field, "invalid_path", f"{entry.source} is not a file", "Leave kind out.")
        _require_size(path.stat().st_size, field)
        return Source(path, None if path.is_file() else _checked_entries(path, field, is_needed))
    except OSError as error:
        raise refuse(
            field, "invalid_path", f"{error.filename}: {error.strerror}", "Check the path."
        ) from None


def pack(source: Source, target: Path) -> None:
    """Write a folder as a tar archive. The same content always gives the same bytes."""
    with tarfile.open(target, "w") as archive:
        for name, status in source.entries or ():
            header = tarfile.TarInfo(name)
            path = source.path / name
            header.mode = status.st_mode & 0o777
            if stat.S_ISREG(status.st_mode):
                with path.open("rb") as file:
                    header.size = os.fstat(file.fileno()).st_size
                    archive.addfile(header, file)
                continue
            header.type = tarfile.DIRTYPE if stat.S_ISDIR(status.st_mode) else tarfile.SYMTYPE
            header.linkname = path.readlink().as_posix() if header.issym() else ""
            archive.addfile(header)


def measure(path: Path) -> tuple[str, int]:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest(), file.tell()
