"""Watching the machines that count with less than their size, and holding one that outgrows its headroom.

The runtime stops such a machine at once. It runs on as soon as admission has found it more room. Until then
it is *held*: frozen in good order, with the clocks of its commands' timeouts stopped.

The limit is relaxed while the agent pauses or wakes, since a stopped agent would be taken for a dead one.
What the machine takes meanwhile is counted afterwards, and the runtime ends it if the host would run out.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from keyvm.common.errors import KeyvmError
from keyvm.common.events import Events
from keyvm.runtimes.contract import GrowthLimit, GrowthListener, LimitsGrowth, Machine, MachineError
from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.events import (
    CountByUse,
    EvictIfHeld,
    MachineEnding,
    MachinePausing,
    MachineStarted,
    MachineThawing,
    MachineWoke,
    MemoryChanged,
    WorkspaceChanged,
    WorkspaceEvent,
)
from keyvm.workspaces.machine.admission import Admission, Use
from keyvm.workspaces.machine.state import Awake
from keyvm.workspaces.tasks import Tasks

# A guest that fills memory at full speed takes about this much more before its agent has stopped it.
_BRAKING_MIB = 24
# Hibernating cuts a machine's connections, which can fail a download. A neighbour may well finish first.
_SPARING_SECONDS = 30
_CUT = (
    "The host ran short of memory, so the workspace had to wait on disk, which cut its network connections. "
    "Its processes ran on afterwards. Repeat any download that has failed."
)
_ENDED = (
    "The workspace's machine was ended: it went on taking memory after it was told to pause, "
    "until the host had none left."
)
_log = logging.getLogger(__name__)


@dataclass
class GrowthMonitor:
    admission: Admission
    events: Events
    tasks: Tasks
    has_connections: Callable[[WorkspaceController], bool]
    # This is when a machine was last held, or was let go.
    _moved_at: float = 0
    _limits: dict[WorkspaceController, tuple[Use, GrowthLimit]] = field(default_factory=dict)
    # These machines are on their way to a pause, for which their agents have to run.
    _pausing: set[WorkspaceController] = field(default_factory=set)

    def __post_init__(self) -> None:
        for kind in (MachineStarted, MachineThawing, MemoryChanged):
            self.events.subscribe(kind, self._apply)
        self.events.subscribe(MachineWoke, self._on_wake)
        self.events.subscribe(MachinePausing, self._on_pause)
        self.events.subscribe(MachineEnding, self._on_end)
        self.events.subscribe(WorkspaceChanged, self._reserve_if_due)
        self.events.subscribe(CountByUse, self._measure)
        self.events.subscribe(EvictIfHeld, self._evict)

    def _on_wake(self, event: WorkspaceEvent) -> None:
        self._pausing.discard(event.workspace)
        self._apply(event)

    def _on_pause(self, event: WorkspaceEvent) -> None:
        self._pausing.add(event.workspace)
        self._apply(event)

    def _on_end(self, event: WorkspaceEvent) -> None:
        self._pausing.discard(event.workspace)
        self._drop_limit(event.workspace)

    def _drop_limit(self, workspace: WorkspaceController) -> None:
        if watched := self._limits.pop(workspace, None):
            watched[1].close()

    def _apply(self, event: WorkspaceEvent) -> None:
        """Give the machine the limit that goes with its count, and enforce that while it is awake."""
        workspace = event.workspace
        machine = workspace.machine
        use = self.admission.uses.get(workspace)
        is_awake = isinstance(workspace.machine_state, Awake) and workspace not in self._pausing
        if is_awake and self.admission.is_shrunk(workspace):
            # It has just been stopped at its limit, and stays so until it gets room or is paused.
            return
        if workspace in self._limits and self._limits[workspace][0] is not use:
            self._drop_limit(workspace)
        if not use or not isinstance(machine, LimitsGrowth) or not self.admission.counts_use:
            return
        # This fails only for a machine that has just ended, or that has not yet got as far as its guest.
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            if workspace not in self._limits:
                on_stopped = partial(self._on_stopped, workspace, machine)
                listener = GrowthListener(on_stopped, partial(_explain_end, workspace))
                limit = machine.limit_growth(max(use.headroom_mib, _BRAKING_MIB), listener)
                self._limits[workspace] = use, limit
            if is_awake:
                self._limits[workspace][1].enforce(_BRAKING_MIB)
            else:
                self._limits[workspace][1].relax()

    def _reserve_if_due(self, event: WorkspaceEvent) -> None:
        """Ask for the whole size of a watched machine that may no longer be held."""
        workspace = event.workspace
        use = self.admission.uses.get(workspace)

        async def reserve(_: Turn) -> None:
            if self.admission.uses.get(workspace) is use:
                await self.admission.admit(workspace, self.admission.promised[workspace], lambda _: False)

        if use and use.may_grow and not self.admission.may_count_use(workspace):
            self.tasks.spawn(workspace.run(reserve))

    async def _measure(self, event: WorkspaceEvent) -> None:
        workspace = event.workspace
        machine = workspace.machine
        if machine and self.admission.may_count_use(workspace) and not self.admission.is_shrunk(workspace):
            mib = await _held_mib(machine, self.admission.promised[workspace])
            if workspace.machine is machine:
                self.admission.lower(workspace, Use(mib))

    def _on_stopped(self, workspace: WorkspaceController, machine: Machine) -> None:
        self.tasks.spawn(self._find_room(workspace, machine))

    async def _find_room(self, workspace: WorkspaceController, machine: Machine) -> None:
        admission = self.admission

        def keeps_waiting(_: int) -> bool:
            is_off = workspace.state in ("suspended", "failed", "deleted")
            return workspace.record.desired_state == "running" and not is_off

        async def hold(turn: Turn) -> None:
            if admission.is_shrunk(workspace) and isinstance(workspace.machine_state, Awake):
                await turn.machine.freeze(drains=False, stops_timeouts=True)
                # The guest has run for as long as its agent needed to stop the user's processes.
                mib = await _held_mib(machine, size)
                if admission.is_shrunk(workspace):
                    admission.shrink(workspace, mib)

        async def run_on(turn: Turn) -> bool:
            """Return False if the machine was hibernated just as it was admitted, and has to ask again."""
            if workspace not in admission.promised:
                return not keeps_waiting(0)
            if not isinstance(workspace.machine_state, Awake) and not admission.is_shrunk(workspace):
                await turn.machine.wake_if_running()
            return True

        size = admission.promised.get(workspace, 0)
        mib = await _held_mib(machine, size)
        if workspace.machine is not machine:
            return
        # Waiting counts as a call, so that nothing takes the workspace for an idle one.
        with workspace.activity.calls.add(None), admission.holding(workspace, mib + _BRAKING_MIB):
            self._moved_at = asyncio.get_running_loop().time()
            # Room is sought meanwhile, since whoever has the turn may be waiting for the stopped agent.
            self.tasks.spawn(workspace.run(hold))
            while await admission.admit(workspace, size, keeps_waiting) and not await workspace.run(run_on):
                pass
        self._moved_at = asyncio.get_running_loop().time()
        self.events.emit(WorkspaceChanged(workspace))

    async def _evict(self, event: WorkspaceEvent) -> None:
        workspace = event.workspace

        def must_give_way() -> bool:
            is_held = workspace in self.admission.held and self.admission.is_shrunk(workspace)
            is_stuck = asyncio.get_running_loop().time() > self._moved_at + _SPARING_SECONDS
            return is_held and (is_stuck or not is_connected())

        def is_connected() -> bool:
            activity = workspace.activity
            return bool(activity.transfers or activity.tunnels or self.has_connections(workspace))

        async def hibernate(turn: Turn) -> None:
            if must_give_way():
                was_connected = is_connected()
                await turn.machine.hibernate()
                if was_connected and not workspace.machine:
                    workspace.notices.add(_CUT)

        with contextlib.suppress(KeyvmError, MachineError, OSError):
            if must_give_way():
                await workspace.run(hibernate)


def _explain_end(workspace: WorkspaceController) -> None:
    fields = {"workspace_id": workspace.id}
    _log.warning("a machine that would not stop growing was ended", extra={"fields": fields})
    workspace.notices.add(_ENDED)


async def _held_mib(machine: Machine, size_mib: int) -> int:
    """Measure the machine. One that cannot be measured counts with its whole size."""
    try:
        return await asyncio.to_thread(machine.held_mib)
    except OSError:
        return size_mib
