"""Raising file events on gVisor, which looks every name up afresh and has a patch for the rest."""

import contextlib
import os
from collections.abc import Sequence

from keyvm.guest.file_events import IN_CLOSE_WRITE, IN_CREATE, IN_MODIFY, announced
from keyvm.protocol import replay
from keyvm.protocol.methods import HostChange


class GvisorEvents:
    def look_up(self, path: str) -> None:
        """Do nothing, since every call on the path asks the host."""

    def needs_freeze(self, changes: Sequence[HostChange]) -> bool:
        return False

    def raise_for(self, changes: Sequence[HostChange]) -> None:
        for change in changes:
            with contextlib.suppress(OSError):
                _raise_for(change)


def _raise_for(change: HostChange) -> None:
    path = change["path"]
    if change["kind"] == "deleted":
        with announced(replay.DELETED, path):
            (os.rmdir if change["is_folder"] else os.unlink)(path)
        return
    events = [IN_CREATE] if change["kind"] == "created" else []
    for event in events + ([] if change["is_folder"] else [IN_MODIFY, IN_CLOSE_WRITE]):
        os.lchown(path, -1, replay.EVENT_GROUP | event)
