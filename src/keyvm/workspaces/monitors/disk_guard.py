"""Keeping the last of the host's disk from the workspaces that are filling it."""

import asyncio
import collections
import contextlib
import shutil
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.common.events import Events
from keyvm.protocol import methods
from keyvm.protocol.messages import AnyRequest
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.events import MachineWoke
from keyvm.workspaces.refusals import GUEST_FAULTS
from keyvm.workspaces.requests.lifecycle import Lifecycle
from keyvm.workspaces.tasks import Supervisor, Tasks

_LOOK_SECONDS = 0.25
# Measuring begins this long before the reserve is reached, since it takes two to see who grows.
_WARNING_BYTES = 1 << 30
_HARMLESS_BYTES = 16 << 20
_ANSWER_SECONDS = 10
_NOTICE = "The host's disk is nearly full, so processes that went on writing were killed. Delete some files."
# The next step is taken each time that a workspace grows again, since a guest's root may stop its agent.
_STEPS: list[AnyRequest] = [
    methods.VOLUMES_STOP_WRITERS({"mount_path": "/"}),
    *[methods.SERVICES_OTHERS({"kill": True})] * 2,
]


class DiskGuard:
    def __init__(
        self,
        reserve_mib: int,
        home: Path,
        lifecycle: Lifecycle,
        events: Events,
        tasks: Tasks,
        supervisor: Supervisor,
    ) -> None:
        self._supervisor = supervisor
        self._reserve = reserve_mib << 20
        self._home = home
        self._lifecycle = lifecycle
        self._tasks = tasks
        # This has the size of each awake workspace when it was last found harmless or stopped.
        self._sizes: dict[WorkspaceController, int | None] = {}
        self._strikes = collections.Counter[WorkspaceController]()
        self._watching: asyncio.Task[None] | None = None
        events.subscribe(MachineWoke, self._on_wake)

    def _on_wake(self, event: MachineWoke) -> None:
        if self._reserve:
            self._sizes.setdefault(event.workspace, None)
            if not self._watching or self._watching.done():
                self._watching = self._supervisor.start("disk guard", self._watch)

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

    async def _judge(self, workspace: WorkspaceController, is_short: bool) -> None:
        before = self._sizes[workspace]
        size = await workspace.runtime.measure(workspace.folder)
        if before is None or not is_short or size < before:
            self._sizes[workspace] = size
        elif size > before + _HARMLESS_BYTES:
            workspace.notices.add(_NOTICE)
            with contextlib.suppress(*GUEST_FAULTS, KeyvmError):
                await self._stop(workspace)
            self._sizes[workspace] = await workspace.runtime.measure(workspace.folder)

    async def _stop(self, workspace: WorkspaceController) -> None:
        self._strikes[workspace] += 1
        if self._strikes[workspace] > len(_STEPS):
            await self._lifecycle.suspend(workspace, automatic=True)
        elif workspace.agent:
            async with asyncio.timeout(_ANSWER_SECONDS):
                await workspace.agent.call(_STEPS[self._strikes[workspace] - 1])
