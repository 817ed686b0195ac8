"""Admission never promises more memory than the host has. It parks idle workspaces, and then queues.

A machine that runs counts with its whole size. A frozen one cannot grow, so it can count with what it holds.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial

import psutil

from keyvm.common.errors import KeyvmError
from keyvm.common.events import Events
from keyvm.common.settings import DaemonSettings
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.events import EvictIfIdle, EvictIfSpare, FreezeIfIdle, MemoryChanged, WorkspaceEvent
from keyvm.workspaces.tasks import log_failure

_HOSTS_OWN_SHARE = 0.1
# Nothing announces that a guest has become idle.
_RECHECK_SECONDS = 0.5
# After this long the next workspace is tried as well, since this one's machine may never answer.
_EVICTION_SECONDS = 2
_CALL_WAIT_SECONDS = 3
# A workspace is not parked for another's sake before it has been idle this long.
LEAST_IDLE_SECONDS = 1
_MARGIN_SECONDS = 0.1
RETRY_AFTER_SECONDS = 1


class Admission:
    _ways_to_make_room: tuple[type[WorkspaceEvent], ...] = (EvictIfSpare, FreezeIfIdle, EvictIfIdle)

    def __init__(self, settings: DaemonSettings, events: Events) -> None:
        self._events = events
        self.queue_time = timedelta(seconds=settings.capacity_wait_seconds)
        host_mib = psutil.virtual_memory().total >> 20
        self.budget_mib = min(host_mib, settings.host_memory_mib or int(host_mib * (1 - _HOSTS_OWN_SHARE)))
        self.promised: dict[WorkspaceController, int] = {}
        # These frozen machines count with this much, and have to be admitted again before they wake.
        self.shrunk: dict[WorkspaceController, int] = {}
        self._evicting: dict[WorkspaceController, asyncio.Future[None]] = {}
        self._queue: list[WorkspaceController] = []
        self._changed = asyncio.Event()

    def assume(self, workspace: WorkspaceController, mib: int) -> None:
        """Count memory that a machine has already, whether or not it fits."""
        self.promised.setdefault(workspace, mib)

    def release(self, workspace: WorkspaceController) -> None:
        self.promised.pop(workspace, None)
        self.shrunk.pop(workspace, None)
        self._announce()

    def shrink(self, workspace: WorkspaceController, mib: int) -> None:
        self.shrunk[workspace] = min(mib, self.promised[workspace])
        self._announce()

    @property
    def counted_mib(self) -> int:
        return sum((self.promised | self.shrunk).values())

    def _counted(self, workspace: WorkspaceController) -> int:
        return self.shrunk.get(workspace, self.promised.get(workspace, 0))

    def _grant(self, workspace: WorkspaceController, mib: int) -> None:
        self.promised[workspace] = mib
        self.shrunk.pop(workspace, None)
        self._events.emit(MemoryChanged(workspace))

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def has_room(self, mib: int) -> bool:
        """Tell whether this much is left over even if every frozen machine wakes."""
        return not self._queue and sum(self.promised.values()) + mib <= self.budget_mib

    def _fits(self, workspace: WorkspaceController, mib: int) -> bool:
        return self.counted_mib - self._counted(workspace) + mib <= self.budget_mib

    async def _evict_until(self, workspace: WorkspaceController, has_room: Callable[[], bool]) -> bool:
        began = time.monotonic()
        for evict in self._ways_to_make_room:
            for other in sorted(self.promised, key=lambda one: one.activity.last_sign_of_life):
                if other is workspace or has_room():
                    continue
                # Waiting for one that has only just gone quiet is better than hibernating many others.
                if evict is FreezeIfIdle and (quiet_since := other.activity.last_sign_of_life) < began:
                    await asyncio.sleep(quiet_since + LEAST_IDLE_SECONDS + _MARGIN_SECONDS - time.monotonic())
                if other not in self._evicting and not has_room():
                    eviction = self._evicting[other] = asyncio.ensure_future(
                        self._events.emit_and_wait(evict(other))
                    )
                    eviction.add_done_callback(partial(self._end_eviction, other))
                    await asyncio.wait([eviction], timeout=_EVICTION_SECONDS)
        return has_room()

    def _end_eviction(self, workspace: WorkspaceController, eviction: asyncio.Future[None]) -> None:
        del self._evicting[workspace]
        if not eviction.cancelled() and (error := eviction.exception()):
            log_failure("making room", error)

    async def admit(
        self, workspace: WorkspaceController, mib: int, keeps_waiting: Callable[[int], bool]
    ) -> bool:
        """Set memory aside, first come first served. `keeps_waiting` gets the position in the queue."""
        if mib <= self._counted(workspace) or (not self._queue and self._fits(workspace, mib)):
            self._grant(workspace, mib)
            self._announce()
            return True
        # A running workspace goes first, since those in the queue may be waiting for its command to end.
        is_running = workspace in self.promised and workspace not in self.shrunk
        self._queue.insert(0 if is_running else len(self._queue), workspace)
        try:
            while True:
                changed = self._changed
                is_first = self._queue[0] is workspace
                if is_first and await self._evict_until(workspace, lambda: self._fits(workspace, mib)):
                    self._grant(workspace, mib)
                    return True
                if not keeps_waiting(self._queue.index(workspace) + 1):
                    return False
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), _RECHECK_SECONDS)
        finally:
            self._queue.remove(workspace)
            self._announce()

    async def admit_soon(self, workspace: WorkspaceController, mib: int) -> None:
        """Set memory aside within seconds, or refuse a caller that has no operation to wait in."""
        clock = asyncio.get_running_loop().time
        positions = []
        give_up_at = clock() + _CALL_WAIT_SECONDS

        def keeps_waiting(position: int) -> bool:
            positions.append(position)
            return clock() < give_up_at

        if not await self.admit(workspace, mib, keeps_waiting):
            raise KeyvmError(
                "service_unavailable",
                "The host's memory is taken by workspaces that are at work. Nothing was done.",
                reason="host_capacity",
                hint="Try again shortly, or suspend another workspace.",
                retryable=True,
                details={"queue_position": positions[-1], "retry_after_seconds": RETRY_AFTER_SECONDS},
            )
