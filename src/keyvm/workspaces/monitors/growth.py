"""Watching the machines that count with less than their size, and holding one that outgrows its headroom.

The runtime stops such a machine at once. It runs on as soon as admission has found it more room. Until then
it is *held*: frozen in good order, with the clocks of its commands' timeouts stopped.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from keyvm.common.errors import KeyvmError
from keyvm.common.events import Events
from keyvm.runtimes.contract import GrowthLimit, LimitsGrowth, Machine, MachineError
from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.events import (
    CountByUse,
    EvictIfHeld,
    MachineEnding,
    MachinePausing,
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
        self.events.subscribe(MachineWoke, self._on_wake)
        self.events.subscribe(MemoryChanged, self._apply)
        self.events.subscribe(MachinePausing, self._on_pause)
        self.events.subscribe(MachineEnding, self._on_end)
        self.events.subscribe(CountByUse, self._measure)
        self.events.subscribe(EvictIfHeld, self._evict)

    def _on_wake(self, event: WorkspaceEvent) -> None:
        self._pausing.discard(event.workspace)
        self._apply(event)

    def _on_pause(self, event: WorkspaceEvent) -> None:
        self._pausing.add(event.workspace)
        if watched := self._limits.get(event.workspace):
            watched[1].relax()

    def _on_end(self, event: WorkspaceEvent) -> None:
        self._pausing.discard(event.workspace)
        if watched := self._limits.pop(event.workspace, None):
            watched[1].close()

    def _apply(self, event: WorkspaceEvent) -> None:
        """Give an awake machine the limit that goes with its count. A limit lasts through a freeze."""
        workspace = event.workspace
        state = workspace.machine_state
        if not isinstance(state, Awake) or workspace in self._pausing or self.admission.is_shrunk(workspace):
            return
        use = self.admission.uses.get(workspace)
        if workspace in self._limits and self._limits[workspace][0] is not use:
            self._on_end(event)
        if use and isinstance(machine := state.machine, LimitsGrowth):
            # This fails only for a machine that has just ended.
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                if workspace not in self._limits:
                    on_reached = partial(self._on_reached, workspace, state.machine)
                    limit = machine.limit_growth(use.headroom_mib - _BRAKING_MIB, on_reached)
                    self._limits[workspace] = use, limit
                self._limits[workspace][1].enforce()

    async def _measure(self, event: WorkspaceEvent) -> None:
        workspace = event.workspace
        machine = workspace.machine
        if machine and self.admission.may_count_use(workspace) and not self.admission.is_shrunk(workspace):
            mib = await _held_mib(machine, self.admission.promised[workspace])
            if workspace.machine is machine:
                self.admission.lower(workspace, Use(mib))

    def _on_reached(self, workspace: WorkspaceController, machine: Machine) -> None:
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
        with workspace.activity.calls.add(None), admission.holding(workspace, mib):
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
            return is_held and (is_stuck or not self.has_connections(workspace))

        async def hibernate(turn: Turn) -> None:
            if must_give_way():
                await turn.machine.hibernate()

        with contextlib.suppress(KeyvmError, MachineError, OSError):
            if must_give_way():
                await workspace.run(hibernate)


async def _held_mib(machine: Machine, size_mib: int) -> int:
    """Measure the machine. One that cannot be measured counts with its whole size."""
    try:
        return await asyncio.to_thread(machine.held_mib)
    except OSError:
        return size_mib
