"""Watching folders for a caller outside the guest, who fetches the changes."""

import asyncio
import contextlib
import errno
import itertools
import os
import struct
import time
from collections import deque

from keyvm.guest import libc
from keyvm.guest.file_events import IN_ATTRIB, IN_CREATE, IN_DELETE, IN_ISDIR, IN_MODIFY
from keyvm.protocol import methods
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Fields, Message, RefusalError, Request
from keyvm.protocol.paths import as_text

_EVENT = struct.Struct("iIII")
_MOVED_FROM = 0x40
_MOVED_TO = 0x80
_DELETE_SELF = 0x400
_OVERFLOW = 0x4000
_IGNORED = 0x8000
_KINDS = {
    IN_CREATE: "created",
    _MOVED_TO: "created",
    IN_MODIFY: "modified",
    IN_ATTRIB: "metadata",
    IN_DELETE: "deleted",
    _MOVED_FROM: "moved_away",
    _DELETE_SELF: "deleted",
}
_MAX_WATCHES = 32
_MAX_FOLDERS = 20_000
_KEPT_CHANGES = 10_000
_AT_ONCE = 1000
# A watch that nobody has asked about for this long makes room for a new one.
_ABANDONED_SECONDS = 120
_OWN_DRAFTS = ".keyvm-"


class _Watch:
    def __init__(self, root: str, recursive: bool) -> None:
        self._root = root
        self._recursive = recursive
        self._queue = libc.watch_queue()
        self._folders: dict[int, str] = {}
        self.changes: deque[Fields] = deque(maxlen=_KEPT_CHANGES)
        self._was_draft = False
        self.count = 0
        self.fetched = 0
        self.changed = asyncio.Event()
        self.asked_at = time.monotonic()

    def start(self) -> None:
        asyncio.get_running_loop().add_reader(self._queue, self._read)

    def add_folder(self, top: str = "", *, announce: bool = False) -> None:
        """Watch a folder and those below. What a new one holds may be older than its watch, so say so."""
        pending = [top]
        while pending:
            folder = pending.pop()
            if len(self._folders) >= _MAX_FOLDERS:
                raise OSError(errno.E2BIG, f"A watch covers at most {_MAX_FOLDERS:,} folders")
            try:
                path = os.path.join(self._root, folder)
                self._folders[libc.add_watch(self._queue, path, sum(_KINDS))] = folder
                entries = list(os.scandir(path)) if self._recursive else []
            except (FileNotFoundError, NotADirectoryError):
                if not folder:
                    raise
                continue
            for entry in entries:
                name = os.path.join(folder, entry.name)
                pending += [name] * (is_folder := entry.is_dir(follow_symlinks=False))
                if announce:
                    self._note("created", name, is_folder)

    def _note(self, kind: str, name: str, is_folder: bool) -> None:
        change = {"type": kind, "path": as_text(name or "."), "is_folder": is_folder}
        if self.count == self.fetched or self.changes[-1] != change:
            self.changes.append(change)
            self.count += 1
            self.changed.set()

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._queue, 1 << 16)
            at = 0
            while at < len(data):
                number, events, _, size = _EVENT.unpack_from(data, at)
                at += _EVENT.size + size
                self._take(number, events, os.fsdecode(data[at - size : at].rstrip(b"\0")))

    def _take(self, number: int, events: int, name: str) -> None:
        folder = self._folders.pop(number, None) if events & _IGNORED else self._folders.get(number)
        if events & _OVERFLOW:
            self._note("overflow", "", True)
        is_written = self._was_draft and events & _MOVED_TO
        self._was_draft = bool(events & _MOVED_FROM) and name.startswith(_OWN_DRAFTS)
        # A folder's own events come through its parent too.
        if folder is None or (folder and not name) or name.startswith(_OWN_DRAFTS):
            return
        path = os.path.join(folder, name)
        is_folder = bool(events & IN_ISDIR or not name)
        for bit, kind in _KINDS.items():
            if events & bit:
                self._note(kind, path, is_folder)
        if is_written:
            self._note("modified", path, is_folder)
        if is_folder and events & _MOVED_FROM:
            self._folders = {
                n: one for n, one in self._folders.items() if not f"{one}/".startswith(f"{path}/")
            }
        if is_folder and self._recursive and events & (IN_CREATE | _MOVED_TO):
            try:
                self.add_folder(path, announce=True)
            except OSError:
                self._note("overflow", path, True)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._queue)
        os.close(self._queue)
        self.changed.set()


class Watches:
    def __init__(self) -> None:
        self._watches: dict[str, _Watch] = {}

    def __bool__(self) -> bool:
        return bool(self._watches)

    async def start(self, watch_id: str, path: str, recursive: bool) -> Message:
        if watch_id in self._watches:
            return Message({})
        if len(self._watches) >= _MAX_WATCHES:
            oldest = min(self._watches, key=lambda one: self._watches[one].asked_at)
            if self._watches[oldest].asked_at > time.monotonic() - _ABANDONED_SECONDS:
                message = f"A workspace may have {_MAX_WATCHES} watches."
                raise RefusalError(
                    "conflict", "too_many_watches", message, "End one, or watch a folder above."
                )
            self._watches.pop(oldest).close()
        os.scandir(path).close()
        watch = _Watch(path, recursive)
        adding = asyncio.ensure_future(asyncio.to_thread(watch.add_folder))
        try:
            await asyncio.shield(adding)
        except BaseException:
            # The thread uses the queue until it has ended.
            adding.add_done_callback(lambda _: watch.close())
            raise
        watch.start()
        self._watches[watch_id] = watch
        return Message({})

    def _find(self, watch_id: str) -> _Watch:
        if not (watch := self._watches.get(watch_id)):
            hint = "Start another. A watch ends with the workspace's memory."
            raise RefusalError("not_found", "watch_not_found", "There is no such watch.", hint)
        watch.asked_at = time.monotonic()
        return watch

    async def read(self, request: Request[methods.ReadWatch], _: Stream) -> Message:
        watch = self._find(request.fields["watch_id"])
        after = watch.fetched if request.fields["after"] is None else request.fields["after"]
        if after == watch.count:
            watch.changed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(watch.changed.wait(), request.fields["wait_ms"] / 1000)
        first = watch.count - len(watch.changes)
        if not first <= after <= watch.count:
            # The caller has fallen behind, or a rollback has taken the watch back.
            watch.fetched = watch.count
            return Message(
                {"changes": [{"type": "overflow", "path": ".", "is_folder": True}], "cursor": watch.count}
            )
        changes = list(itertools.islice(watch.changes, after - first, after - first + _AT_ONCE))
        watch.fetched = max(watch.fetched, after + len(changes))
        return Message({"changes": changes, "cursor": after + len(changes)})

    async def stop(self, request: Request[methods.Watch], _: Stream) -> Message:
        if watch := self._watches.pop(request.fields["watch_id"], None):
            watch.close()
        return Message({})
