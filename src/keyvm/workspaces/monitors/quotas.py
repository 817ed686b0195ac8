"""Measuring volumes while something can write to them.

Without root there are no quotas in the host's file system, so a volume can pass its own by what is written
between two measurements.
"""

import asyncio
import contextlib
import time
from functools import partial

from keyvm.common.errors import KeyvmError
from keyvm.common.events import Events
from keyvm.protocol import methods
from keyvm.resources.volumes.catalog import Volumes, is_full
from keyvm.store.records import VolumeRecord
from keyvm.workspaces.config import attachments
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.events import MachineWoke
from keyvm.workspaces.refusals import GUEST_FAULTS
from keyvm.workspaces.tasks import Supervisor

_SHARE_OF_TIME = 0.05
_LEAST_PAUSE_SECONDS = 1
_ANSWER_SECONDS = 10


def pause_after(started: float) -> float:
    """Return how long to wait after a measurement that began at this time."""
    return max(_LEAST_PAUSE_SECONDS, (time.monotonic() - started) / _SHARE_OF_TIME)


class Quotas:
    def __init__(self, volumes: Volumes, events: Events, supervisor: Supervisor) -> None:
        self._volumes = volumes
        self._supervisor = supervisor
        # For each volume that is being watched, this has its awake writers and the path at which each has it.
        self._writers: dict[str, dict[WorkspaceController, str]] = {}
        events.subscribe(MachineWoke, self._on_wake)

    def _on_wake(self, event: MachineWoke) -> None:
        workspace = event.workspace
        for one in attachments.attached(workspace.record, "volume"):
            if one["mode"] == "rw":
                if one["source"] not in self._writers:
                    self._supervisor.start("volume quota", partial(self._watch, one["source"]))
                self._writers.setdefault(one["source"], {})[workspace] = one["mount_path"]

    async def _watch(self, volume_id: str) -> None:
        writers = self._writers[volume_id]
        pause = float(_LEAST_PAUSE_SECONDS)
        while writers and not self._volumes.by_id[volume_id].deleted_at:
            await asyncio.sleep(pause)
            for parked in [one for one in writers if one.residency != "resident"]:
                del writers[parked]
            started = time.monotonic()
            used_before = self._volumes.by_id[volume_id].used_bytes
            volume = await self._volumes.measure(volume_id)
            pause = pause_after(started)
            grew = volume.used_bytes > used_before
            await asyncio.gather(*(self._hold_to_quota(*writer, volume, grew) for writer in writers.items()))
        del self._writers[volume_id]

    async def _hold_to_quota(
        self, workspace: WorkspaceController, path: str, volume: VolumeRecord, grew: bool
    ) -> None:
        notice = (
            f"The volume at {path} has reached its quota. Nothing can be added to it, and processes that go "
            "on writing are killed. Delete files there, or open it with a larger quota_gib."
        )
        (workspace.notices.add if is_full(volume) else workspace.notices.retract)(notice)
        if is_full(volume) and grew and workspace.agent:
            with contextlib.suppress(*GUEST_FAULTS, KeyvmError):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    await workspace.agent.call(methods.VOLUMES_STOP_WRITERS({"mount_path": path}))
