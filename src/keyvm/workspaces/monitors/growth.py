"""Watching the machines that count with less than their size, and holding one that outgrows its headroom.

The runtime stops such a machine at once. It runs on as soon as admission has found it more room. Until then
it is *held*: frozen in good order, with the clocks of its commands' timeouts stopped.

The agent has to run for that, so the machine may take a little more whenever it pauses or wakes. If it takes
more still, the runtime stops it again. It is then *stalled*, and goes on when it gets room or a loan.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from keyvm.common.errors import KeyvmError
from keyvm.common.events import Events
from keyvm.runtimes.contract import GrowthLimit, GrowthListener, LimitsGrowth, Machine, MachineError
from keyvm.workspaces.activity import InProgress
from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.events import (
    CountByUse,
    EvictIfHeld,
    MachineEnding,
    MachineFroze,
    MachinePausing,
    MachineStarted,
    MachineThawing,
    MachineWaking,
    MachineWoke,
    MemoryChanged,
    WorkspaceChanged,
    WorkspaceEvent,
)
from keyvm.workspaces.machine import loans
from keyvm.workspaces.machine.admission import BRAKING_MIB, Admission, Use
from keyvm.workspaces.machine.state import Awake
from keyvm.workspaces.tasks import Tasks

# Hibernating cuts a machine's connections, which can fail a download. A neighbour may well finish first.
_SPARING_SECONDS = 30
_CUT = (
    "The host ran short of memory, so the workspace had to wait on disk, which cut its network connections. "
    "Its processes ran on afterwards. Repeat any download that has failed."
)
_ENDED = (
    "The workspace's machine was ended: it went on taking memory after it was stopped, "
    "until the host had none left."
)
_log = logging.getLogger(__name__)


# In a still machine no process of the user's runs. A changing one is on its way to a pause, or from one.
_Phase = Literal["still", "changing", "awake"]
_PHASE_AFTER: dict[type[WorkspaceEvent], _Phase] = {
    MachineStarted: "still",
    MachineThawing: "changing",
    MachineWaking: "changing",
    MachineWoke: "awake",
    MachinePausing: "changing",
    MachineFroze: "still",
}


@dataclass
class _Watch:
    # The limit was made for this count, and last set for this phase.
    use: Use
    limit: GrowthLimit
    phase: _Phase | None = None
    # This runs while the machine is stalled.
    borrowing: asyncio.Task[None] | None = None


@dataclass
class GrowthMonitor:
    admission: Admission
    events: Events
    tasks: Tasks
    has_connections: Callable[[WorkspaceController], bool]
    # This is when a machine was last held, or was let go.
    _moved_at: float = 0
    _phases: dict[WorkspaceController, _Phase] = field(default_factory=dict)
    _watches: dict[WorkspaceController, _Watch] = field(default_factory=dict)
    # These machines are being frozen for a hold.
    _braking: InProgress[WorkspaceController] = field(default_factory=InProgress)
    # These are held, and are to hibernate for another.
    _giving_way: InProgress[WorkspaceController] = field(default_factory=InProgress)

    def __post_init__(self) -> None:
        self._loans = loans.Loans(self.admission, self.tasks)
        for kind in _PHASE_AFTER:
            self.events.subscribe(kind, self._on_phase)
        self.events.subscribe(MemoryChanged, self._on_count)
        self.events.subscribe(MachineEnding, self._on_end)
        self.events.subscribe(WorkspaceChanged, self._reserve_if_due)
        self.events.subscribe(CountByUse, self._measure)
        self.events.subscribe(EvictIfHeld, self._evict)

    def _on_phase(self, event: WorkspaceEvent) -> None:
        phase = _PHASE_AFTER[type(event)]
        if self._phases.get(event.workspace) != phase:
            self._phases[event.workspace] = phase
            self._apply(event.workspace)

    def _on_count(self, event: WorkspaceEvent) -> None:
        if not event.workspace.stalls or not self.admission.is_shrunk(event.workspace):
            self._apply(event.workspace)

    def _on_end(self, event: WorkspaceEvent) -> None:
        self._phases.pop(event.workspace, None)
        self._drop_limit(event.workspace)

    def _drop_limit(self, workspace: WorkspaceController) -> None:
        if watch := self._watches.pop(workspace, None):
            _end_stall(workspace, watch)
            watch.limit.close()

    def _apply(self, workspace: WorkspaceController) -> None:
        """Give the machine the limit that goes with its count, and set that for its phase."""
        machine = workspace.machine
        use = self.admission.uses.get(workspace)
        phase = self._phases.get(workspace)
        watch = self._watches.get(workspace)
        if phase == "awake" and self.admission.is_shrunk(workspace):
            # It has just been stopped at its limit, and stays so until it gets room or is paused.
            if watch:
                _end_stall(workspace, watch)
            return
        if watch and watch.use is not use:
            self._drop_limit(workspace)
        if not use or not phase or not isinstance(machine, LimitsGrowth) or not self.admission.counts_use:
            return
        if workspace not in self._watches:
            on_stopped = partial(self._on_stopped, workspace, machine)
            listener = GrowthListener(on_stopped, partial(_explain_end, workspace))
            try:
                limit = machine.limit_growth(max(use.headroom_mib, BRAKING_MIB), listener)
            except (ProcessLookupError, FileNotFoundError):
                # The machine has just ended, or has not yet got as far as its guest.
                return
            self._watches[workspace] = _Watch(use, limit)
        if (watch := self._watches[workspace]).phase != phase:
            watch.phase = phase
            _end_stall(workspace, watch)
            if phase == "awake":
                watch.limit.enforce(BRAKING_MIB)
            elif phase == "changing":
                watch.limit.allow(BRAKING_MIB)
            else:
                watch.limit.relax()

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
        watch = self._watches[workspace]
        is_stall = self._phases[workspace] == "changing"
        if is_stall and not workspace.stalls:
            workspace.stalls.begin()
            watch.borrowing = self.tasks.spawn(self._borrow(workspace, machine, watch))
        # A hold whose machine was given room during the pause has to ask for more.
        if not is_stall or (workspace in self._braking and not self.admission.is_shrunk(workspace)):
            self.tasks.spawn(self._find_room(workspace, machine))

    async def _borrow(self, workspace: WorkspaceController, machine: Machine, watch: _Watch) -> None:
        """Let a stalled machine go a step further. A hold alone is no reason to go beyond the budget."""

        def is_awaited() -> bool:
            has_operation = workspace.operations and workspace.record.desired_state != "deleted"
            return bool(has_operation or workspace.activity.copies) or workspace in self._giving_way

        while workspace in self._braking and not is_awaited():
            self._loans.close(workspace)
            await asyncio.sleep(loans.RECHECK_SECONDS)
        await self._loans.lend_step(workspace)
        await self._recount(workspace, machine)
        watch.borrowing = None
        workspace.stalls.end()
        watch.limit.allow(loans.STEP_MIB)

    async def _recount(self, workspace: WorkspaceController, machine: Machine) -> None:
        if self.admission.is_shrunk(workspace):
            mib = await _held_mib(machine, self.admission.promised[workspace])
            if self.admission.is_shrunk(workspace):
                self.admission.shrink(workspace, mib)

    async def _find_room(self, workspace: WorkspaceController, machine: Machine) -> None:
        admission = self.admission

        def keeps_waiting(_: int) -> bool:
            is_off = workspace.state in ("suspended", "failed", "deleted")
            return workspace.record.desired_state == "running" and not is_off

        async def hold(turn: Turn) -> None:
            if admission.is_shrunk(workspace) and isinstance(workspace.machine_state, Awake):
                with self._braking.add(workspace):
                    await turn.machine.freeze(drains=False, is_hold=True)
                # The guest has run for as long as its agent needed to stop the user's processes.
                await self._recount(workspace, machine)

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
        if workspace.stalls:
            workspace = self.admission.best_borrower(workspace)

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
            if must_give_way() and (not workspace.stalls or self._loans.is_open_to(workspace)):
                with self._giving_way.add(workspace):
                    await workspace.run(hibernate)


def _end_stall(workspace: WorkspaceController, watch: _Watch) -> None:
    workspace.stalls.end()
    if watch.borrowing:
        watch.borrowing.cancel()
        watch.borrowing = None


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
