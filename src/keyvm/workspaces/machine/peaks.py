"""Telling the machines that are growing from those whose memory only rises and falls."""

import time
from typing import NamedTuple

from keyvm.workspaces.controller import WorkspaceController

# A machine counts as growing for this long after a new peak.
_GROWING_SECONDS = 5
# An older peak belongs to other work, and is forgotten.
_PEAK_SECONDS = 60


class _Peak(NamedTuple):
    mib: int
    at: float


class Peaks:
    def __init__(self) -> None:
        self._peaks: dict[WorkspaceController, _Peak] = {}

    def note(self, workspace: WorkspaceController, mib: int) -> None:
        """Note that the machine has been given more room at this use."""
        now = time.monotonic()
        peak = self._peaks.get(workspace)
        if not peak or mib > peak.mib or now > peak.at + _PEAK_SECONDS:
            self._peaks[workspace] = _Peak(mib, now)

    def forget(self, workspace: WorkspaceController) -> None:
        self._peaks.pop(workspace, None)

    def growing(self) -> list[WorkspaceController]:
        since = time.monotonic() - _GROWING_SECONDS
        return [workspace for workspace, peak in self._peaks.items() if peak.at > since]
