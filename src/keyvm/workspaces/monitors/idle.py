"""Parking workspaces that nobody uses. One that has nothing left to wait for has no task."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Literal

from pydantic import BaseModel, Field

from keyvm.errors import KeyvmError
from keyvm.runtimes.contract import CannotSaveError, MachineError
from keyvm.settings import DaemonSettings
from keyvm.store.records import now
from keyvm.workspaces.controller import Workspace
from keyvm.workspaces.machine.driver import Power
from keyvm.workspaces.refusals import GUEST_FAULTS
from keyvm.workspaces.requests.lifecycle import Lifecycle
from keyvm.workspaces.tasks import Tasks

Step = Literal["suspend", "hibernate", "freeze"]
_BUSY_RECHECK_SECONDS = 0.1
_GUEST_RECHECK_SECONDS = 0.25
_LEAST_IDLE_SECONDS = 1
_ANSWER_SECONDS = 30
_RETRY_SECONDS = 30
_log = logging.getLogger(__name__)


class _Activity(BaseModel):
    since_command: float = Field(ge=0, allow_inf_nan=False)
    since_work: float = Field(ge=0, allow_inf_nan=False)


def seconds_to_suspend(workspace: Workspace) -> float | None:
    """Only calls, commands and keepalives postpone a suspend, so a stray process cannot hold it off."""
    record, delays = workspace.record, []
    idle = workspace.idle_seconds(time.monotonic() - workspace.last_active)
    if record.suspend_requested_at and record.suspend_after_seconds is not None:
        since_request = (now() - record.suspend_requested_at).total_seconds()
        delays.append(record.suspend_after_seconds - min(idle, since_request))
    if record.idle_policy.startswith("fixed:") and record.lifetime != "session":
        delays.append(int(record.idle_policy.removeprefix("fixed:")) - idle)
    return min(delays, default=None) if workspace.state == "running" else None


def _idle_seconds(workspace: Workspace) -> float:
    return workspace.idle_seconds(time.monotonic() - max(workspace.last_active, workspace.last_work))


class Idling:
    def __init__(self, settings: DaemonSettings, power: Power, lifecycle: Lifecycle, tasks: Tasks) -> None:
        self._settings = settings
        self._power = power
        self._lifecycle = lifecycle
        self._tasks = tasks
        self._watched: set[str] = set()
        self.exposed_ports: Callable[[Workspace], list[int]] = lambda _: []

    def watch(self, workspace: Workspace) -> None:
        workspace.plan_changed.set()
        if workspace.id not in self._watched:
            self._watched.add(workspace.id)
            self._tasks.supervise("parking", partial(self._watch, workspace))

    def is_watching(self, workspace: Workspace) -> bool:
        return workspace.id in self._watched

    def _next_step(self, workspace: Workspace) -> tuple[float, Step] | None:
        """How many seconds from now, and what."""
        record, idle = workspace.record, _idle_seconds(workspace)
        steps: list[tuple[float, Step]] = []
        if (delay := seconds_to_suspend(workspace)) is not None:
            steps.append((delay, "suspend"))
        if record.idle_policy != "never" and workspace.machine:
            if not workspace.stays_frozen:
                steps.append((self._settings.hibernate_after_seconds - idle, "hibernate"))
            if workspace.residency == "resident":
                steps.append((self._settings.freeze_after_seconds - idle, "freeze"))
        return min(steps, default=None) if workspace.state == "running" and not workspace.has_left else None

    async def _watch(self, workspace: Workspace) -> None:
        while planned := self._next_step(workspace):
            workspace.plan_changed.clear()
            delay = planned[0]
            if workspace.calls or workspace.operations:
                delay = max(delay, _BUSY_RECHECK_SECONDS)
            if delay <= 0:
                delay = await self._try_step(workspace)
            if delay > 0:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(delay):
                        await workspace.plan_changed.wait()
        self._watched.remove(workspace.id)

    async def _try_step(self, workspace: Workspace) -> float:
        """How long to wait before looking again."""
        try:
            if not await self._take_step(workspace):
                return _GUEST_RECHECK_SECONDS
        except GUEST_FAULTS:
            return 1
        except (KeyvmError, MachineError, OSError) as error:
            _log.warning("parking failed: %s", error, extra={"fields": {"workspace_id": workspace.id}})
            return _RETRY_SECONDS
        return 0

    async def _take_step(self, workspace: Workspace) -> bool:
        is_quiet = await self.look_for_work(workspace)
        seen = workspace.last_active
        async with workspace.lock:
            # A call since the guest was asked may have started a command.
            undisturbed = workspace.last_active == seen and not workspace.calls and not workspace.operations
            planned = self._next_step(workspace)
            if not is_quiet or not undisturbed or not planned or planned[0] > 0:
                return False
            if planned[1] == "freeze":
                await self._power.freeze(workspace)
                return True
            if planned[1] == "hibernate":
                await self._hibernate(workspace)
                return True
            suspension = (await self._lifecycle.suspend(workspace, None)).operation
        if suspension:
            await suspension.wait_for_end()
            if suspension.record.state == "failed" and suspension.record.error:
                raise MachineError(suspension.record.error["message"])
        return True

    async def make_room(self, workspace: Workspace) -> None:
        """Hibernate it before its time, unless it is at work or must never park."""

        def is_free() -> bool:
            is_busy = workspace.calls or workspace.operations or workspace.lock.locked()
            may_park = workspace.record.idle_policy != "never" and not workspace.stays_frozen
            return bool(
                workspace.machine
                and may_park
                and not is_busy
                and _idle_seconds(workspace) > _LEAST_IDLE_SECONDS
            )

        with contextlib.suppress(*GUEST_FAULTS, KeyvmError, MachineError, OSError):
            if is_free() and await self.look_for_work(workspace) and is_free():
                async with workspace.lock:
                    await self._hibernate(workspace)

    async def _hibernate(self, workspace: Workspace) -> None:
        try:
            await self._power.save(workspace, only_if_whole=True)
        except CannotSaveError:
            # Nothing changes while it is frozen, so there is no use in trying again before it has woken.
            workspace.stays_frozen = True
        else:
            self._tasks.spawn(self._make_durable(workspace))

    async def look_for_work(self, workspace: Workspace) -> bool:
        """Learn when the guest last worked. False if a command runs, or a call came meanwhile."""
        if workspace.residency != "resident":
            return True
        if not workspace.agent or not workspace.agent.is_up:
            if not workspace.lock.locked():
                async with workspace.lock:
                    if workspace.state == "running" and workspace.machine:
                        await self._power.wake(workspace)
            return False
        seen = workspace.last_active
        async with asyncio.timeout(_ANSWER_SECONDS):
            answer = await workspace.agent.call("activity", {"exposed_ports": self.exposed_ports(workspace)})
        activity, undisturbed = _Activity.model_validate(answer.fields), workspace.last_active == seen
        workspace.last_active = max(workspace.last_active, time.monotonic() - activity.since_command)
        if (worked := time.monotonic() - activity.since_work) > workspace.last_work + _GUEST_RECHECK_SECONDS:
            workspace.note_work(seconds_ago=activity.since_work)
        workspace.last_work = max(workspace.last_work, worked)
        return undisturbed and activity.since_command > 0

    async def _make_durable(self, workspace: Workspace) -> None:
        # It may be deleted meanwhile.
        with contextlib.suppress(FileNotFoundError, MachineError):
            await workspace.keeping.make_durable(workspace)
            await workspace.stand_by()
