"""Parking workspaces that nobody uses. A workspace that cannot be parked any further has no loop."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from pydantic import BaseModel, Field

from keyvm.common.errors import KeyvmError
from keyvm.common.events import Events
from keyvm.common.settings import DaemonSettings
from keyvm.protocol import methods
from keyvm.runtimes.contract import MachineError
from keyvm.store.records import now
from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.events import EvictIfIdle, FreezeIfIdle, MachineWoke, WorkspaceChanged, WorkspaceEvent
from keyvm.workspaces.machine.admission import LEAST_IDLE_SECONDS
from keyvm.workspaces.machine.state import Awake, Frozen
from keyvm.workspaces.refusals import GUEST_FAULTS
from keyvm.workspaces.requests.lifecycle import Lifecycle
from keyvm.workspaces.tasks import Supervisor

Step = Literal["suspend", "hibernate", "freeze"]
_BUSY_RECHECK_SECONDS = 0.1
_GUEST_RECHECK_SECONDS = 0.25
_ANSWER_SECONDS = 30
_RETRY_SECONDS = 30
_log = logging.getLogger(__name__)


class _Activity(BaseModel):
    since_command: float = Field(ge=0, allow_inf_nan=False)
    since_work: float = Field(ge=0, allow_inf_nan=False)


def seconds_to_suspend(workspace: WorkspaceController) -> float | None:
    """Return when a suspend is due. Only calls, commands and keepalives postpone it, and no stray process."""
    record = workspace.record
    delays = []
    idle = workspace.idle_seconds(time.monotonic() - workspace.activity.last_active)
    if record.suspend_requested_at and record.suspend_after_seconds is not None:
        since_request = (now() - record.suspend_requested_at).total_seconds()
        delays.append(record.suspend_after_seconds - min(idle, since_request))
    if record.idle_policy.startswith("fixed:") and record.lifetime != "session":
        delays.append(int(record.idle_policy.removeprefix("fixed:")) - idle)
    return min(delays, default=None) if workspace.state == "running" else None


def _idle_seconds(workspace: WorkspaceController) -> float:
    return workspace.idle_seconds(time.monotonic() - workspace.activity.last_sign_of_life)


def _can_hibernate(workspace: WorkspaceController) -> bool:
    state = workspace.machine_state
    is_ruled_out = isinstance(state, Frozen) and not state.can_hibernate
    return bool(workspace.machine) and workspace.record.idle_policy != "never" and not is_ruled_out


def can_suspend(workspace: WorkspaceController) -> bool:
    """Return False once a suspend has found that the processes cannot be saved, until the next wake."""
    return not isinstance(state := workspace.machine_state, Frozen) or state.can_suspend


@dataclass
class IdleMonitor:
    settings: DaemonSettings
    lifecycle: Lifecycle
    events: Events
    supervisor: Supervisor
    exposed_ports: Callable[[WorkspaceController], list[int]]
    # Each workspace that has a loop has an event here, which makes that loop look at it again.
    _changed: dict[WorkspaceController, asyncio.Event] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.events.subscribe(WorkspaceChanged, self._on_change)
        self.events.subscribe(MachineWoke, self._on_change)
        self.events.subscribe(FreezeIfIdle, partial(self._park_early, lambda turn: turn.machine.shrink()))
        self.events.subscribe(EvictIfIdle, partial(self._park_early, lambda turn: turn.machine.hibernate()))

    def _on_change(self, event: WorkspaceEvent) -> None:
        if changed := self._changed.get(event.workspace):
            changed.set()
        elif event.workspace.state == "running":
            self._changed[event.workspace] = asyncio.Event()
            self.supervisor.start("parking", partial(self._watch, event.workspace))

    def is_watching(self, workspace: WorkspaceController) -> bool:
        return workspace in self._changed

    def _next_step(self, workspace: WorkspaceController) -> tuple[float, Step] | None:
        """Return in how many seconds the workspace should be parked further, and how."""
        idle = _idle_seconds(workspace)
        steps: list[tuple[float, Step]] = []
        if (delay := seconds_to_suspend(workspace)) is not None and can_suspend(workspace):
            steps.append((delay, "suspend"))
        if _can_hibernate(workspace):
            steps.append((self.settings.hibernate_after_seconds - idle, "hibernate"))
            if workspace.residency == "resident":
                steps.append((self.settings.freeze_after_seconds - idle, "freeze"))
        return min(steps, default=None) if workspace.state == "running" and not workspace.has_left else None

    async def _watch(self, workspace: WorkspaceController) -> None:
        changed = self._changed[workspace]
        while planned := self._next_step(workspace):
            changed.clear()
            delay = planned[0]
            if workspace.activity.calls or workspace.operations:
                delay = max(delay, _BUSY_RECHECK_SECONDS)
            if delay <= 0:
                delay = await self._try_step(workspace)
            if delay > 0:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(delay):
                        await changed.wait()
        del self._changed[workspace]

    async def _try_step(self, workspace: WorkspaceController) -> float:
        """Park the workspace further if it is idle, and return how long to wait before looking again."""
        try:
            if not await self._take_step(workspace):
                return _GUEST_RECHECK_SECONDS
        except GUEST_FAULTS:
            return 1
        except (KeyvmError, MachineError, OSError) as error:
            _log.warning("parking failed: %s", error, extra={"fields": {"workspace_id": workspace.id}})
            return _RETRY_SECONDS
        return 0

    async def _take_step(self, workspace: WorkspaceController) -> bool:
        activity = workspace.activity
        is_quiet = await self.is_quiet(workspace)
        seen = activity.last_active

        async def park(turn: Turn) -> bool:
            # A call since the guest was asked may have started a command.
            undisturbed = activity.last_active == seen and not activity.calls and not workspace.operations
            planned = self._next_step(workspace)
            if not is_quiet or not undisturbed or not planned or planned[0] > 0:
                return False
            if planned[1] == "freeze":
                await turn.machine.freeze()
            elif planned[1] == "hibernate":
                await turn.machine.hibernate()
            elif suspend := (await self.lifecycle.suspend(workspace, automatic=True)).operation:
                await turn.end()
                await suspend.wait_for_end()
                if suspend.record.state == "failed" and suspend.record.error:
                    raise MachineError(suspend.record.error["message"])
            return True

        return await workspace.run(park)

    async def _park_early(
        self, park: Callable[[Turn], Coroutine[None, None, None]], event: WorkspaceEvent
    ) -> None:
        """Park the workspace before its time, unless it is at work or must never park."""
        workspace = event.workspace

        def is_free() -> bool:
            is_busy = workspace.activity.calls or workspace.operations or workspace.is_busy
            return _can_hibernate(workspace) and not is_busy and _idle_seconds(workspace) > LEAST_IDLE_SECONDS

        with contextlib.suppress(*GUEST_FAULTS, KeyvmError, MachineError, OSError):
            if is_free() and await self.is_quiet(workspace) and is_free():
                await workspace.run(park)

    async def is_quiet(self, workspace: WorkspaceController) -> bool:
        """Learn when the guest last worked. Return False if a command runs, or a call came meanwhile."""

        async def reconnect(turn: Turn) -> None:
            if workspace.state == "running" and workspace.machine:
                await turn.machine.wake()

        if not isinstance(state := workspace.machine_state, Awake):
            return True
        if not state.agent.is_up:
            if not workspace.is_busy:
                await workspace.run(reconnect)
            return False
        activity = workspace.activity
        seen = activity.last_active
        async with asyncio.timeout(_ANSWER_SECONDS):
            answer = await state.agent.call(
                methods.ACTIVITY({"exposed_ports": self.exposed_ports(workspace)})
            )
        report = _Activity.model_validate(answer.fields)
        undisturbed = activity.last_active == seen
        activity.note_active(report.since_command)
        if time.monotonic() - report.since_work > activity.last_work + _GUEST_RECHECK_SECONDS:
            workspace.note_work(seconds_ago=report.since_work)
        activity.note_guest_work(report.since_work)
        return undisturbed and report.since_command > 0
