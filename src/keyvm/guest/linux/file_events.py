"""Raising file events on a real kernel, whose virtiofs has no notifications."""

import contextlib
import os
import re
from collections.abc import Sequence

from keyvm.guest import libc
from keyvm.guest.file_events import announced, watch_queues
from keyvm.guest.linux.virtiofs import look_up_again
from keyvm.guest.mounts import SHARES, Mounts, paths_in_use
from keyvm.guest.process_groups import read
from keyvm.protocol import replay
from keyvm.protocol.methods import HostChange

_WATCH = rb" ino:(?:%s) .* fhandle-type:(\w+) f_handle:(\w+)"


class VirtiofsEvents:
    def __init__(self, mounts: Mounts) -> None:
        self._mounts = mounts

    def look_up(self, path: str) -> None:
        look_up_again(path)

    def needs_freeze(self, changes: Sequence[HostChange]) -> bool:
        return any(change["kind"] in ("created", "deleted") for change in changes)

    def raise_for(self, changes: Sequence[HostChange]) -> None:
        _end_watches([one["inode"] for one in changes if one["kind"] in ("replaced", "deleted")])
        has_new = any(change["kind"] == "created" for change in changes)
        in_use = [*paths_in_use(), *self._mounts.private_folders, *self._mounts.roots] if has_new else []
        for change in changes:
            with contextlib.suppress(OSError):
                _raise_for(change, in_use)


def _raise_for(change: HostChange, in_use: list[str]) -> None:
    path = change["path"]
    if change["kind"] == "deleted":
        with announced(replay.DELETED, path):
            os.unlink(path)
        return
    # The kernel would detach the name that it knows, from under whatever uses it.
    if change["kind"] == "created" and not any(f"{one}/".startswith(f"{path}/") for one in in_use):
        with contextlib.suppress(OSError), announced(replay.CREATED, path):
            (os.mkdir if change["is_folder"] else os.mknod)(path)
    if not change["is_folder"]:
        libc.set_modified(path, replay.MODIFIED_NS)


def _end_watches(inodes: list[int]) -> None:
    """Let the kernel find that watched files are gone. It then tells their watchers, which watch anew."""
    pattern = re.compile(_WATCH % b"|".join(b"%x" % inode for inode in inodes))
    for pid, descriptor in watch_queues() if inodes else ():
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, shares := os.open(SHARES, os.O_RDONLY))
            for kind, handle in pattern.findall(read(f"/proc/{pid}/fdinfo/{descriptor}")):
                with contextlib.suppress(OSError):
                    libc.refresh_by_handle(shares, int(kind, 16), bytes.fromhex(handle.decode()))
