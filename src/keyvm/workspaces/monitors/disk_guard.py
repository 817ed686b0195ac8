"""Keeping the last of the host's disk from the workspaces that are filling it."""

import asyncio
import collections
import contextlib
import shutil
from pathlib import Path

from keyvm.errors import KeyvmError
from keyvm.protocol.messages import Fields
from keyvm.workspaces.controller import Workspace
from keyvm.workspaces.refusals import GUEST_FAULTS
from keyvm.workspaces.requests.lifecycle import Lifecycle
from keyvm.workspaces.tasks import Tasks

_LOOK_SECONDS = 0.25
# Measuring begins this long before the reserve is reached, since it takes two to see who grows.
_WARNING_BYTES = 1 << 30
_HARMLESS_BYTES = 16 << 20
_ANSWER_SECONDS = 10
_NOTICE = "The host's disk is nearly full, so processes that went on writing were killed. Delete some files."
# Each time that it has grown again. Root in a guest can keep its agent from obeying.
_STEPS: list[tuple[str, Fields]] = [
    ("volumes.stop_writers", {"mount_path": "/"}),
    *[("services.others", {"kill": True})] * 2,
]


class DiskGuard:
    def __init__(self, reserve_mib: int, home: Path, lifecycle: Lifecycle, tasks: Tasks) -> None:
        self._reserve = reserve_mib << 20
        self._home = home
        self._lifecycle = lifecycle
        self._tasks = tasks
        # For each that is awake, its size when it was last found harmless or stopped.
        self._sizes: dict[Workspace, int | None] = {}
        self._strikes = collections.Counter[Workspace]()
        self._watching: asyncio.Task[None] | None = None

    def watch(self, workspace: Workspace) -> None:
        if self._reserve:
            self._sizes.setdefault(workspace, None)
            if not self._watching or self._watching.done():
                self._watching = self._tasks.supervise("disk guard", self._watch)

    async def _watch(self) -> None:
        measured_at = shutil.disk_usage(self._home).free
        while self._sizes:
            await asyncio.sleep(_LOOK_SECONDS)
            for parked in [one for one in self._sizes if one.residency != "resident"]:
                del self._sizes[parked], self._strikes[parked]
            measured_at = max(measured_at, free := shutil.disk_usage(self._home).free)
            if free > self._reserve + _WARNING_BYTES:
                self._sizes = dict.fromkeys(self._sizes)
                self._strikes.clear()
            elif free < measured_at - _HARMLESS_BYTES:
                measured_at = free
                judged = [self._tasks.spawn(self._judge(one, free < self._reserve)) for one in self._sizes]
                await asyncio.gather(*judged, return_exceptions=True)

    async def _judge(self, workspace: Workspace, is_short: bool) -> None:
        before, size = self._sizes[workspace], await workspace.runtime.measure(workspace.folder)
        if before is None or not is_short or size < before:
            self._sizes[workspace] = size
        elif size > before + _HARMLESS_BYTES:
            workspace.notify(_NOTICE)
            with contextlib.suppress(*GUEST_FAULTS, KeyvmError):
                await self._stop(workspace)
            self._sizes[workspace] = await workspace.runtime.measure(workspace.folder)

    async def _stop(self, workspace: Workspace) -> None:
        self._strikes[workspace] += 1
        if self._strikes[workspace] > len(_STEPS):
            await self._lifecycle.suspend(workspace, None)
        elif workspace.agent:
            async with asyncio.timeout(_ANSWER_SECONDS):
                await workspace.agent.call(*_STEPS[self._strikes[workspace] - 1])
