"""Named pipes under gVisor, which keeps those that a guest makes in memory and opens no other.

A machine that boots from a copy of the disk therefore has to be told about them.
"""

import asyncio
import contextlib
import os
import stat
from collections.abc import Iterator

from keyvm.guest.process_groups import read
from keyvm.guest.root_disk import mount_points
from keyvm.protocol import methods
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Message, Request
from keyvm.protocol.paths import PIPES_FILE


def _describe(path: bytes) -> methods.Pipe | None:
    status = os.lstat(path)
    if not stat.S_ISFIFO(status.st_mode):
        return None
    return {
        "path": path.hex(),
        "mode": stat.S_IMODE(status.st_mode),
        "uid": status.st_uid,
        "gid": status.st_gid,
        "mtime_ns": status.st_mtime_ns,
    }


def _make(pipe: methods.Pipe) -> None:
    path = bytes.fromhex(pipe["path"])
    folder = os.lstat(os.path.dirname(path))
    with contextlib.suppress(FileNotFoundError):
        if not _describe(path):
            return
        os.unlink(path)
    os.mkfifo(path)
    os.chown(path, pipe["uid"], pipe["gid"])
    os.chmod(path, pipe["mode"])
    os.utime(path, ns=(pipe["mtime_ns"], pipe["mtime_ns"]))
    os.utime(os.path.dirname(path), ns=(folder.st_atime_ns, folder.st_mtime_ns))


def _search() -> Iterator[methods.Pipe]:
    """Yield every named pipe. A folder's listing has each entry's type, so few need a stat."""
    mounts = mount_points()
    folders = [b"/"]
    while folders:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.path in mounts or entry.is_symlink() or entry.is_file():
                    continue
                if entry.is_dir():
                    folders.append(entry.path)
                elif pipe := _describe(entry.path):
                    yield pipe


async def find(_: object, __: Stream) -> Message:
    return Message({"pipes": await asyncio.to_thread(lambda: list(_search()))})


async def make(request: Request[methods.Pipes], _: Stream) -> Message:
    for pipe in request.fields["pipes"]:
        # The pipe's folder may have gone between the search and the copy.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            _make(pipe)
    return Message({})


def replace_those_of_the_base() -> None:
    """Make the base's pipes anew, since they are the host's and cannot be opened."""
    with contextlib.suppress(OSError):
        for path in read(PIPES_FILE).split(b"\0")[:-1]:
            with contextlib.suppress(OSError):
                if pipe := _describe(path):
                    _make(pipe)
