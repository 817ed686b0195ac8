"""Keeping a workspace's processes attached to the files that they write, through a burst.

An apply makes each changed file anew, and a process that had the old one open would write to a file without
a name. So the workspace lists those files, the burst's copy tracks what its command does to them, and the
apply then renames and rewrites the very same files.
"""

import asyncio
import collections
import contextlib
import json
import os
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence

from keyvm.guest.process_table import mapped_for_writing, open_for_writing
from keyvm.guest.root_disk import mount_points
from keyvm.protocol import methods
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Message

# A renamed file waits here for its new name, since its old folder may be deleted or its old name reused.
_WAITING = "/var/lib/keyvm/renamed"
# A file is identified by its device and its inode.
FileId = tuple[int, int]


def regular_file_at(path: str) -> FileId | None:
    with contextlib.suppress(OSError):
        if stat.S_ISREG((status := os.lstat(path)).st_mode):
            return status.st_dev, status.st_ino
    return None


def _version(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]


def _written_files() -> dict[str, FileId]:
    """Return the files that processes can write to, by the names under which they opened them."""
    files = {path: (status.st_dev, status.st_ino) for _, path, status in open_for_writing()}
    return files | {path: file for path in mapped_for_writing() if (file := regular_file_at(path))}


def _written_on_root_disk() -> Iterator[methods.OpenFile]:
    mounts = tuple(os.fsdecode(point) + "/" for point in mount_points())
    for path, file in _written_files().items():
        if regular_file_at(path) == file and not f"{path}/".startswith(mounts):
            yield {"path": os.fsencode(path).hex(), "inode": file[1]}


async def find(_: object, __: Stream) -> Message:
    return Message({"files": await asyncio.to_thread(lambda: list(_written_on_root_disk()))})


class Tracker:
    """In a burst's copy, this follows the files that the workspace's processes write."""

    def __init__(self, files: Sequence[methods.OpenFile]) -> None:
        self._old_names = collections.defaultdict[int, list[str]](list)
        self._descriptors: dict[int, int] = {}
        for file in files:
            if regular_file_at(path := os.fsdecode(bytes.fromhex(file["path"]))):
                self._old_names[file["inode"]].append(path)
        for inode, names in self._old_names.items():
            # While it is open, no new file can get its inode number and be taken for it.
            self._descriptors[inode] = os.open(names[0], os.O_RDONLY)
        self._before = {inode: os.fstat(descriptor) for inode, descriptor in self._descriptors.items()}

    def finish(self, changed: Mapping[str, os.stat_result]) -> str | None:
        """Return the header with each changed file's inode in the workspace, and what happened to it."""
        names = collections.defaultdict[FileId, list[str]](list)
        for path, status in changed.items() if self._descriptors else ():
            names[status.st_dev, status.st_ino].append(path)
        files = []
        while self._descriptors:
            inode, descriptor = self._descriptors.popitem()
            status = os.fstat(descriptor)
            os.close(descriptor)
            if new_names := names[status.st_dev, status.st_ino]:
                before = self._before[inode]
                files.append((inode, self._old_names[inode], new_names, _version(before), _version(status)))
        return json.dumps(files) if files else None


class OpenFiles:
    """In the workspace, this finds the open file that an entry of the layer has to be written into."""

    def __init__(self, header: str | None) -> None:
        written = _written_files()
        with contextlib.suppress(FileNotFoundError):
            # An apply that failed has left these.
            left = (entry.path for entry in os.scandir(_WAITING))
            written |= {path: file for path in left if (file := regular_file_at(path))}
        self._written = set(written.values())
        self._waiting = collections.defaultdict[FileId | None, list[str]](list)
        # For each name that a tracked file is to have, this is a name that it has now.
        self._present_names: dict[str, str] = {}
        # For each of those names, these are the file's size and time before and after the command.
        self._versions: dict[str, list[list[int]]] = {}
        tracked = {inode: facts for inode, *facts in json.loads(header or "[]")}
        for path, file in written.items():
            old_names, new_names, *versions = tracked.get(file[1], ((), ()))
            if path not in new_names:
                if not new_names or (path not in old_names and os.path.dirname(path) != _WAITING):
                    continue
                os.makedirs(_WAITING, 0o700, exist_ok=True)
                self._waiting[file].append(f"{_WAITING}/{os.urandom(8).hex()}")
                os.rename(path, path := self._waiting[file][-1])
            self._present_names |= dict.fromkeys(new_names, path)
            self._versions |= dict.fromkeys(new_names, versions)

    def file_for(self, path: str) -> str | None:
        """Return the present name of the open file that is to get this path's new content, if any."""
        if path in self._present_names:
            return self._present_names[path]
        # Another name of the file may have become a file of its own, which must not change with this one.
        return path if regular_file_at(path) in self._written and os.lstat(path).st_nlink == 1 else None

    def holds(self, path: str) -> bool:
        """Tell whether the open file that is to have this name has it already."""
        return path in self._present_names and regular_file_at(path) == regular_file_at(
            self._present_names[path]
        )

    def is_newer(self, path: str) -> bool:
        """Tell whether the open file that is to have this name was written since the burst began."""
        return (
            path in self._versions
            and _version(os.stat(self._present_names[path])) not in self._versions[path]
        )

    def is_written_by_command(self, path: str) -> bool:
        before, after = self._versions[path]
        return before != after

    def spare_name(self, path: str, draft: str) -> str:
        """Return a name of the file at `path` that the caller can rename. It is `draft` if none waits."""
        # gVisor ties a descriptor to the name that was opened, so that name has to move and not be deleted.
        if waiting := self._waiting[regular_file_at(path)]:
            return waiting.pop()
        os.link(path, draft, follow_symlinks=False)
        return draft

    def finish(self) -> None:
        """Delete the names that the command has deleted, of files that still have others."""
        shutil.rmtree(_WAITING, ignore_errors=True)
