"""The export format: a zip file with a manifest and compressed file contents. All calls block."""

import contextlib
import os
import stat
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ValidationError

from keyvm.common.errors import KeyvmError
from keyvm.runtimes import pages
from keyvm.runtimes.contract import CannotRestoreError
from keyvm.runtimes.host.files import fsync
from keyvm.store.records import (
    CheckpointRecord,
    RevisionRecord,
    TemplateRecord,
    TemplateVersionRecord,
    WorkspaceRecord,
)

_FORMAT = 1
_MANIFEST = "manifest.json"
_MAX_MANIFEST_BYTES = 256 << 20
_HOLE_BYTES = 64 << 10


def _inside(name: str) -> str:
    if not name or {"", ".", ".."} & set(name.split("/")) or "\0" in name or "\\" in name.split("/")[0]:
        raise ValueError("must be a plain relative path")
    return name


_Name = Annotated[str, AfterValidator(_inside)]


class Entry(BaseModel):
    name: _Name
    kind: Literal["folder", "file", "link", "same"]
    mode: int = 0
    # This is a link's target, or the name of the earlier entry that is the same file.
    target: str = ""


class _Versioned(BaseModel):
    format: int = _FORMAT


class Manifest(_Versioned):
    workspace: WorkspaceRecord
    checkpoints: list[CheckpointRecord]
    revisions: list[RevisionRecord]
    template: tuple[TemplateRecord, TemplateVersionRecord] | None
    entries: list[Entry] = []


def walk(name: str, path: Path) -> Iterator[tuple[str, Path]]:
    yield name, path
    if path.is_dir() and not path.is_symlink():
        for inner in sorted(path.iterdir()):
            yield from walk(f"{name}/{inner.name}", inner)


def write(target: Path, draft: Path, manifest: Manifest, trees: dict[str, Path]) -> None:
    """Write the export atomically, readable by its owner alone. The caller removes a failed draft."""
    first_names: dict[int, str] = {}
    draft.touch(0o600, exist_ok=False)
    with zipfile.ZipFile(draft, "w") as archive:
        for name, path in (one for tree in trees.items() for one in walk(*tree)):
            status = path.lstat()
            entry = Entry(name=name, kind="file", mode=stat.S_IMODE(status.st_mode))
            if path.is_symlink():
                entry.kind = "link"
                entry.target = os.readlink(path)
            elif path.is_dir():
                entry.kind = "folder"
            elif (first := first_names.setdefault(status.st_ino, name)) != name:
                entry.kind = "same"
                entry.target = first
            else:
                runs = pages.differences(path, None, status.st_size, _HOLE_BYTES)
                with archive.open(name, "w", force_zip64=True) as member:
                    pages.compress(member, status.st_size, runs)
            manifest.entries.append(entry)
        archive.writestr(_MANIFEST, manifest.model_dump_json(), zipfile.ZIP_DEFLATED)
    fsync(draft)
    draft.rename(target)
    fsync(target.parent)


def not_an_export(source: Path) -> KeyvmError:
    message = f"{source} is not a whole export of keyvm's. Nothing was imported."
    return KeyvmError("validation_failed", message, reason="invalid_export", hint="Export or copy it again.")


@contextlib.contextmanager
def _opened(source: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(source) as archive:
            yield archive
    except (zipfile.BadZipFile, KeyError, EOFError, ValidationError, CannotRestoreError) as error:
        raise not_an_export(source) from error


def read_manifest(source: Path) -> Manifest:
    with _opened(source) as archive, archive.open(_MANIFEST) as member:
        text = member.read(_MAX_MANIFEST_BYTES)
        if _Versioned.model_validate_json(text).format > _FORMAT:
            raise KeyvmError(
                "conflict", "A newer keyvm made this export.", reason="newer_export", hint="Upgrade keyvm."
            )
        return Manifest.model_validate_json(text)


def unpack(source: Path, manifest: Manifest, folder: Path, is_wanted: Callable[[str], bool]) -> None:
    """Unpack the wanted entries. Links come last, so that nothing is written through one."""
    with _opened(source) as archive:
        files = {entry.name: entry for entry in manifest.entries if entry.kind == "file"}
        made: dict[str, Path] = {}
        for entry in sorted(manifest.entries, key=lambda one: one.kind == "link"):
            path = folder / entry.name
            content = entry.target or entry.name
            if not is_wanted(entry.name):
                continue
            if any((folder / parent).is_symlink() for parent in PurePosixPath(entry.name).parents):
                raise not_an_export(source)
            path.parent.mkdir(parents=True, exist_ok=True)
            if entry.kind == "link":
                path.symlink_to(entry.target)
            elif entry.kind == "folder":
                path.mkdir(exist_ok=True)
                path.chmod(entry.mode & 0o777 | 0o700)
            elif content in made:
                os.link(made[content], path)
            else:
                with archive.open(files[content].name) as member:
                    pages.expand(member, None, made.setdefault(content, path))
                path.chmod(entry.mode & 0o777 | 0o400)
    fsync(folder, *(path for path in folder.rglob("*") if not path.is_symlink()))
