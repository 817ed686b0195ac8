"""Admission never counts on more memory than the host has. It makes room, and otherwise queues.

While there is room, a machine counts with its whole size. When memory is short it counts with its *use*: what
it was measured to hold, and some headroom if it may run. `monitors/growth.py` holds one that outgrows that.

Machines that all grew in step would share the memory so evenly that none could finish. So the largest of
those that are growing is the *leader*: room is kept for it, and it may have held machines hibernated.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import psutil

from keyvm.common.events import Events
from keyvm.common.settings import DaemonSettings
from keyvm.workspaces import refusals
from keyvm.workspaces.activity import InProgress
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.events import (
    CountByUse,
    EvictIfHeld,
    EvictIfIdle,
    EvictIfSpare,
    FreezeIfIdle,
    MemoryChanged,
    WorkspaceEvent,
)
from keyvm.workspaces.machine.peaks import Peaks
from keyvm.workspaces.machine.state import Awake
from keyvm.workspaces.tasks import log_failure

_HOSTS_OWN_SHARE = 0.1
_LEAST_HEADROOM_MIB = 56
# A guest that fills memory at full speed takes about this much more before its agent has stopped it.
BRAKING_MIB = 24
# Nothing announces that a guest has become idle.
_RECHECK_SECONDS = 0.5
# After this long the next workspace is tried as well, since this one's machine may never answer.
_EVICTION_SECONDS = 2
CALL_WAIT_SECONDS = 3
# A workspace is not parked for another's sake before it has been idle this long.
LEAST_IDLE_SECONDS = 1
_MARGIN_SECONDS = 0.1
# No more of the budget than this is kept for the leader, since it may never need it.
_LEADERS_SHARE = 0.25
# A loan may take half of this. The growth guard's last resort begins when a third is left.
_HOSTS_LAST_MIB = 384


@dataclass(frozen=True, eq=False)
class Use:
    """This is one measurement of a machine's memory, or the estimate for a machine that starts."""

    mib: int
    # Without this the machine is *shrunk*: it stands still, and has to be admitted before it runs again.
    may_grow: bool = True

    @property
    def headroom_mib(self) -> int:
        return max(_LEAST_HEADROOM_MIB, self.mib // 8) if self.may_grow else 0

    @property
    def counted_mib(self) -> int:
        return self.mib + self.headroom_mib


class Admission:
    _ways_to_make_room: tuple[type[WorkspaceEvent], ...] = (
        EvictIfSpare,
        CountByUse,
        FreezeIfIdle,
        EvictIfIdle,
        EvictIfHeld,
    )

    def __init__(self, settings: DaemonSettings, events: Events) -> None:
        self._events = events
        self.counts_use = settings.admission == "use"
        self.queue_time = timedelta(seconds=settings.capacity_wait_seconds)
        host_mib = psutil.virtual_memory().total >> 20
        self.budget_mib = min(host_mib, settings.host_memory_mib or int(host_mib * (1 - _HOSTS_OWN_SHARE)))
        # These are the sizes of all machines in memory, and the uses of those that count with less.
        self.promised: dict[WorkspaceController, int] = {}
        self.uses: dict[WorkspaceController, Use] = {}
        # These machines have outgrown their headroom, and wait for more.
        self.held = InProgress[WorkspaceController]()
        self._peaks = Peaks()
        self._evicting: dict[WorkspaceController, asyncio.Future[None]] = {}
        self._queue: list[WorkspaceController] = []
        self._changed = asyncio.Event()

    def assume(self, workspace: WorkspaceController, mib: int, use: Use | None = None) -> None:
        """Count memory that a machine has already, whether or not it fits."""
        if workspace not in self.promised:
            self._grant(workspace, mib, use)

    def release(self, workspace: WorkspaceController) -> None:
        self.promised.pop(workspace, None)
        self.uses.pop(workspace, None)
        self._peaks.forget(workspace)
        self._announce()

    def shrink(self, workspace: WorkspaceController, mib: int) -> None:
        self.uses[workspace] = Use(mib, may_grow=False)
        self._events.emit(MemoryChanged(workspace))
        self._announce()

    def is_shrunk(self, workspace: WorkspaceController) -> bool:
        return workspace in self.uses and not self.uses[workspace].may_grow

    def may_count_use(self, workspace: WorkspaceController) -> bool:
        """Tell whether the machine may run while it counts with less than its size, and so may be held."""
        return self.counts_use and workspace.can("growth_limit") and workspace.record.idle_policy != "never"

    def lower(self, workspace: WorkspaceController, use: Use) -> None:
        """Count a machine that may run with this use, unless it counts with less already."""
        if use.counted_mib < self._counted(workspace) and not self.is_shrunk(workspace):
            self._grant(workspace, self.promised[workspace], use)

    @contextlib.contextmanager
    def holding(self, workspace: WorkspaceController, mib: int) -> Iterator[None]:
        """Shrink a machine that has been stopped at this use, and put it first for the block."""
        mib += BRAKING_MIB
        self.shrink(workspace, mib)
        with self.held.add(workspace):
            yield
        if workspace in self.promised:
            self._peaks.note(workspace, mib)

    @property
    def counted_mib(self) -> int:
        return sum(map(self._counted, self.promised))

    def _counted(self, workspace: WorkspaceController) -> int:
        return _count(self.promised.get(workspace, 0), self.uses.get(workspace))

    def _grant(self, workspace: WorkspaceController, mib: int, use: Use | None) -> None:
        self.promised[workspace] = mib
        if use and use.counted_mib < mib:
            self.uses[workspace] = use
        else:
            self.uses.pop(workspace, None)
        self._events.emit(MemoryChanged(workspace))
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def has_room(self, mib: int) -> bool:
        """Tell whether this much is left over even if every machine grows to its size."""
        return not self._queue and sum(self.promised.values()) + mib <= self.budget_mib

    def _use_to_run(self, workspace: WorkspaceController) -> Use | None:
        """Return the least with which the machine could run, or None if that is its whole size."""
        if not self.may_count_use(workspace):
            return None
        use = self.uses.get(workspace)
        if use and use.may_grow:
            return use
        if workspace.machine:
            return use and Use(use.mib)
        mib = workspace.runtime.mib_to_start(workspace.folder)
        return None if mib is None else Use(mib)

    def _leader(self) -> WorkspaceController | None:
        growing = [*self.held, *self._peaks.growing()]
        return max((one for one in growing if one in self.uses), key=self._counted, default=None)

    def _kept_from(self, workspace: WorkspaceController) -> int:
        """Return the room that this workspace must leave for the leader."""
        if (leader := self._leader()) is None or leader is workspace:
            return 0
        return min(self.promised[leader] - self._counted(leader), int(self.budget_mib * _LEADERS_SHARE))

    def _not_yet_taken(self, workspace: WorkspaceController) -> int:
        if workspace not in self.uses:
            return self.promised[workspace]
        is_braking = isinstance(workspace.machine_state, Awake) and not workspace.stalls
        return self.uses[workspace].headroom_mib or (BRAKING_MIB if is_braking else 0)

    def _room_on_host(self) -> int:
        """Return what the host can still give, which is less than the budget if other programs take much."""
        free_mib: int = psutil.virtual_memory().available + psutil.swap_memory().free >> 20
        not_yet_taken = sum(self._not_yet_taken(one) for one in self.promised if self.may_count_use(one))
        return free_mib - not_yet_taken - _HOSTS_LAST_MIB

    def _kept_for_loans(self, workspace: WorkspaceController, room: int) -> int:
        """Return the room that this workspace must leave on the host, even while no machine is growing.

        If all machines stalled at once with nothing left to lend, none could be hibernated for the others.
        """
        running = (
            one for one in self.uses if one is not workspace and (one.is_busy or not self.is_shrunk(one))
        )
        wanted = max((self.promised[one] - self._counted(one) for one in running), default=0)
        share = int((room + self.counted_mib) * _LEADERS_SHARE)
        return 0 if self._leader() is workspace else min(wanted, share)

    @property
    def is_overcommitted(self) -> bool:
        return self.counted_mib > self.budget_mib or self._room_on_host() < 0

    def _fits(self, workspace: WorkspaceController, size: int, use: Use | None) -> bool:
        mib = _count(size, use)
        more = mib - self._counted(workspace)
        kept = self._kept_from(workspace)
        if more + kept > self.budget_mib - self.counted_mib:
            return False
        if not self.may_count_use(workspace):
            return True
        room = self._room_on_host()
        # The loan can as well go to this machine, which needs no more than the rest of its size.
        if more + max(kept, min(size - mib, self._kept_for_loans(workspace, room))) <= room:
            return True
        # A size says too little about real use to refuse a machine by it for what other programs take.
        return self._use_to_run(workspace) is None

    def _in_order(self) -> list[WorkspaceController]:
        """Return the queue. Workspaces at work come first, since the others may be waiting for their end."""
        leader = self._leader()

        def rank(workspace: WorkspaceController) -> tuple[int, int]:
            if workspace in self.held:
                return -1 if workspace is leader else 0, -self._counted(workspace)
            is_at_work = workspace in self.promised and not self.is_shrunk(workspace)
            return 1 if is_at_work else 2, 0

        return sorted(self._queue, key=rank)

    def _position(self, workspace: WorkspaceController) -> int:
        return self._in_order().index(workspace) + 1 if workspace in self._queue else 1

    def _try_grant(self, workspace: WorkspaceController, mib: int, *, is_first: bool) -> bool:
        """Grant the whole size if it fits, since that needs no watching, and otherwise the use."""

        def can_have(use: Use | None) -> bool:
            has_it = _count(mib, use) <= self._counted(workspace)
            return has_it or (is_first and self._fits(workspace, mib, use))

        use = None if can_have(None) else self._use_to_run(workspace)
        if is_granted := can_have(use):
            self._grant(workspace, mib, use)
        return is_granted

    async def _evict_until(
        self, workspace: WorkspaceController, is_done: Callable[[], bool], *, is_loan: bool = False
    ) -> None:
        began = time.monotonic()
        for evict in self._ways_to_make_room:
            for other in sorted(self.promised, key=lambda one: one.activity.last_sign_of_life):
                if is_done() or (
                    evict is EvictIfHeld and not is_loan and not self._is_held_leader(workspace)
                ):
                    return
                # Waiting for one that has only just gone quiet is better than hibernating many others.
                quiet_since = other.activity.last_sign_of_life
                if evict is FreezeIfIdle and quiet_since < began and not other.activity.calls:
                    await asyncio.sleep(quiet_since + LEAST_IDLE_SECONDS + _MARGIN_SECONDS - time.monotonic())
                if other is not workspace and other not in self._evicting and not is_done():
                    eviction = self._evicting[other] = asyncio.ensure_future(
                        self._events.emit_and_wait(evict(other))
                    )
                    eviction.add_done_callback(partial(self._end_eviction, other))
                    await asyncio.wait([eviction], timeout=_EVICTION_SECONDS)

    def _is_held_leader(self, workspace: WorkspaceController) -> bool:
        return workspace in self.held and self._leader() is workspace

    def _end_eviction(self, workspace: WorkspaceController, eviction: asyncio.Future[None]) -> None:
        del self._evicting[workspace]
        if not eviction.cancelled() and (error := eviction.exception()):
            log_failure("making room", error)

    async def admit(
        self, workspace: WorkspaceController, mib: int, keeps_waiting: Callable[[int], bool]
    ) -> bool:
        """Set memory aside, in the queue's order. `keeps_waiting` gets the position in the queue."""

        def is_first() -> bool:
            return self._position(workspace) == 1

        def needs_no_eviction() -> bool:
            return not is_first() or self._fits(workspace, mib, self._use_to_run(workspace))

        if self._try_grant(workspace, mib, is_first=not self._queue):
            return True
        with contextlib.ExitStack() as place:
            place.callback(self._announce)
            while True:
                changed = self._changed
                # A call to a held workspace shares its place.
                if workspace not in self._queue:
                    self._queue.append(workspace)
                    place.callback(self._queue.remove, workspace)
                await self._evict_until(workspace, needs_no_eviction)
                if self._try_grant(workspace, mib, is_first=is_first()):
                    return True
                if not keeps_waiting(self._position(workspace)):
                    return False
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), _RECHECK_SECONDS)

    def best_borrower(self, workspace: WorkspaceController) -> WorkspaceController:
        """Return the stalled machine that should finish and hibernate, when this one has been asked to.

        If the host may not have enough for this one, the rest is best spent on the one that is furthest on.
        """
        leader = self._leader()
        is_short = self._room_on_host() < self.promised[workspace] - self._counted(workspace)
        return leader if leader and leader.stalls and is_short else workspace

    async def clear_on_host(self, workspace: WorkspaceController, mib: int) -> None:
        """Wait until the host really has this much free, whatever the budget says."""

        def is_clear() -> bool:
            return mib <= self._room_on_host() + _HOSTS_LAST_MIB // 2

        while not is_clear():
            await self._evict_until(workspace, is_clear, is_loan=True)
            await asyncio.sleep(0 if is_clear() else _RECHECK_SECONDS)

    async def admit_soon(self, workspace: WorkspaceController, mib: int) -> None:
        """Set memory aside within seconds, or refuse a caller that has no operation to wait in."""
        clock = asyncio.get_running_loop().time
        positions = []
        give_up_at = clock() + CALL_WAIT_SECONDS

        def keeps_waiting(position: int) -> bool:
            positions.append(position)
            return clock() < give_up_at

        if not await self.admit(workspace, mib, keeps_waiting):
            raise refusals.no_memory(positions[-1])


def _count(size_mib: int, use: Use | None) -> int:
    return min(size_mib, use.counted_mib) if use else size_mib
