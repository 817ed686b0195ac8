"""Telling the guest's own changes from the host's. The host reports both, and watchers have heard of one."""

import asyncio
import contextlib
import os
import stat
import struct

from keyvm.guest import libc
from keyvm.guest.file_events import IN_ATTRIB, IN_CREATE, IN_DELETE, IN_ISDIR, IN_MODIFY, IN_MOVE

_EVENT = struct.Struct("iIII")
_MAX_FOLDERS = 2000
_MAX_PATHS = 50_000
_READ_BYTES = 64 * 1024


def _version_of(path: str) -> tuple[int, ...]:
    try:
        status = os.lstat(path)
    except OSError:
        return ()
    return (
        (status.st_ino,)
        if stat.S_ISDIR(status.st_mode)
        else (status.st_ino, status.st_size, status.st_ctime_ns)
    )


class OwnChanges:
    """A folder is watched from its first change on. That one may reach watchers twice, but no later one."""

    def __init__(self) -> None:
        self._queue: int | None = None
        self._folders: dict[int, str] = {}
        # Watchers have heard of this version of each path.
        self._heard: dict[str, tuple[int, ...]] = {}

    def is_news(self, path: str) -> bool:
        """Tell whether watchers have yet to hear of the path as it is now, and assume that they will."""
        version = _version_of(path)
        is_news = self._heard.get(path) != version
        self._note(path, version)
        return is_news

    def watch(self, folder: str) -> None:
        if len(self._folders) >= _MAX_FOLDERS:
            self.stop()
        with contextlib.suppress(OSError):
            if self._queue is None:
                self._queue = libc.watch_queue()
                asyncio.get_running_loop().add_reader(self._queue, self.catch_up)
            events = IN_MODIFY | IN_ATTRIB | IN_MOVE | IN_CREATE | IN_DELETE
            self._folders[libc.add_watch(self._queue, folder, events)] = folder

    def catch_up(self) -> None:
        for path, events in self._take_events().items():
            self._note(path, _version_of(path))
            if events & IN_ISDIR and events & IN_CREATE:
                self.watch(path)

    def skip_events(self) -> None:
        """Drop the events that the agent has just raised itself."""
        self._take_events()

    def _take_events(self) -> dict[str, int]:
        data = b""
        with contextlib.suppress(BlockingIOError):
            data = b"" if self._queue is None else os.read(self._queue, _READ_BYTES)
        found: dict[str, int] = {}
        at = 0
        while at < len(data):
            number, events, _, size = _EVENT.unpack_from(data, at)
            at += _EVENT.size + size
            if size and (folder := self._folders.get(number)):
                path = folder + "/" + os.fsdecode(data[at - size : at].rstrip(b"\0"))
                found[path] = found.get(path, 0) | events
        return found

    def _note(self, path: str, version: tuple[int, ...]) -> None:
        if len(self._heard) >= _MAX_PATHS:
            self._heard.clear()
        self._heard[path] = version

    def stop(self) -> None:
        """End the watches, each of which holds a folder of the host open."""
        if self._queue is not None:
            asyncio.get_running_loop().remove_reader(self._queue)
            os.close(self._queue)
        self._queue = None
        self._folders.clear()
