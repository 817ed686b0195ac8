"""The one owner of a workspace: of its record, its state, its lock and its queue of operations."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar, Unpack

from keyvm.models.workspaces import Residency, State
from keyvm.runtimes.abilities import PROFILES, Ability
from keyvm.runtimes.connection import AgentConnection
from keyvm.runtimes.contract import Machine, Runtime
from keyvm.store.records import OperationRecord, Record, WorkspaceRecord, now
from keyvm.workspaces import refusals
from keyvm.workspaces.activity import Activity
from keyvm.workspaces.events import StateChanged, WorkspaceChanged
from keyvm.workspaces.machine.driver import MachineDriver
from keyvm.workspaces.machine.sessions import Sessions
from keyvm.workspaces.machine.state import Awake, MachineState, Remote, Stopped, WithProcess, residency_of
from keyvm.workspaces.notices import Notices
from keyvm.workspaces.operations.handle import OperationHandle
from keyvm.workspaces.record import Change, Edit, Facts, StoredRecord, without_suspend_request
from keyvm.workspaces.stalls import Stalls

if TYPE_CHECKING:
    from keyvm.workspaces.machine.host import Host

T = TypeVar("T")
SPARE_PREFIX = "sf:spare:"
_DAY_SECONDS = 86_400
# This is the lifecycle. The states that end in -ing last only during an operation's turn.
_NEXT: dict[State, set[State]] = {
    "creating": {"starting", "forking", "deleting"},
    "starting": {"running", "suspended", "failed"},
    "forking": {"running", "suspended", "failed", "deleted"},
    "running": {"suspending", "suspended", "deleting"},
    "suspending": {"suspended", "running"},
    "suspended": {"starting", "resuming", "deleting"},
    "resuming": {"running", "suspended", "failed"},
    "failed": {"starting", "resuming", "suspended", "deleting"},
    "deleting": {"deleted"},
    "deleted": set(),
}


class Snapshot(NamedTuple):
    """This is a workspace at one instant. A cluster's nodes send it to each other, in this order."""

    record: WorkspaceRecord
    transition: State | None
    residency: Residency
    # This has the operation that is running or next, if there is one.
    operations: list[OperationRecord]

    @property
    def state(self) -> State:
        return self.transition or self.record.observed_state


@dataclass(frozen=True)
class Turn:
    """A turn is the right to change a workspace's state and to drive its machine. One exists at a time."""

    workspace: WorkspaceController
    machine: MachineDriver
    enter: Callable[[State], None]
    # This ends the turn early, so that the rest of the step does not hold up calls.
    end: Callable[[], Awaitable[None]]


Step = Callable[[Turn], Awaitable[T]]


class WorkspaceController:
    """Anyone may look at a workspace. Its record changes by `commit`, and its state only in a turn."""

    def __init__(
        self, record: WorkspaceRecord, host: Host, works_for: WorkspaceController | None = None
    ) -> None:
        self.id = record.id
        self.folder = host.machines / record.id
        # A scratch machine has the secrets and the network of the workspace for which it works.
        self.works_for = works_for
        self._host = host
        self._record = StoredRecord(record)
        self._lock = asyncio.Lock()
        self._queue: list[OperationHandle] = []
        # This is shown in place of the stored state while an operation runs.
        self._transition: State | None = None
        self._machine_state: MachineState = Stopped()
        self._has_left = False
        self.activity = Activity()
        self.notices = Notices(self._record)
        self.sessions = Sessions()
        self.stalls = Stalls()

    async def run(self, step: Step[T]) -> T:
        """Wait for a turn, in the order of asking, and give it to the step."""
        async with contextlib.AsyncExitStack() as held:
            await held.enter_async_context(self._lock)
            driver = MachineDriver(self, self._host, self._set_machine_state, self._enter)
            return await step(Turn(self, driver, self._enter, held.aclose))

    def submit(self, operation: OperationHandle, step: Step[T]) -> Coroutine[None, None, T]:
        """Queue a stored operation now. Awaiting the result runs its step, and then dequeues it."""

        async def run_and_dequeue(turn: Turn) -> T:
            try:
                return await step(turn)
            finally:
                self._queue.remove(operation)

        self._queue.append(operation)
        return self.run(run_and_dequeue)

    def _set_machine_state(self, state: MachineState) -> None:
        before = self.residency
        self._machine_state = state
        if self.residency != before:
            self._host.events.emit(StateChanged(self, is_of_lifecycle=False))

    def _enter(self, state: State) -> None:
        assert state == self.state or state in _NEXT[self.state], f"{self.state} cannot become {state}"
        before = self.state
        if state in ("running", "suspended", "failed", "deleted"):
            self._transition = None
            self.observe(observed_state=state, updated_at=now())
        else:
            self._transition = state
            self.observe(updated_at=now())
        if state != before:
            self._host.events.emit(StateChanged(self, is_of_lifecycle=True))

    def retire(self) -> None:
        """Make this controller refuse everything, since another node may own the workspace from now on."""
        self._has_left = True
        self._host.events.emit(WorkspaceChanged(self))

    async def commit(self, decide: Callable[[WorkspaceRecord], Change]) -> None:
        """Store the change that `decide` makes of the current record, and only then show it.

        Changes are decided one at a time. If `decide` or the store refuses, nothing has changed.
        """

        def decide_as_owner(record: WorkspaceRecord) -> Change:
            change = decide(record)
            self._host.backend.require_owner(self)
            return change

        await self._record.commit(self._host.store, decide_as_owner)

    async def update(self, edit: Edit) -> None:
        await self.commit(lambda record: Change(edit(record)))

    @staticmethod
    async def update_all(
        host: Host, workspaces: Sequence[WorkspaceController], edit: Edit, *others: Record
    ) -> None:
        """Edit several workspaces in one transaction."""
        by_id = {workspace.id: workspace for workspace in workspaces}

        def edit_as_owner(record: WorkspaceRecord) -> WorkspaceRecord:
            host.backend.require_owner(by_id[record.id])
            return edit(record)

        await StoredRecord.edit_all(host.store, [one._record for one in workspaces], edit_as_owner, *others)

    def observe(self, **facts: Unpack[Facts]) -> None:
        """Show what has happened already. The next write stores it."""
        self._record.observe(**facts)

    async def store_facts(self, *others: Record, deleting: Sequence[Record] = ()) -> None:
        await self.commit(lambda record: Change(record, others, deleting))

    async def cancel_suspend_when_idle(self) -> None:
        if self.record.suspend_requested_at:
            await self.update(without_suspend_request)

    def note_use(self) -> None:
        self.activity.note_call()
        self.note_work()

    def note_work(self, seconds_ago: float = 0) -> None:
        """Postpone the deletion that a retention policy or a session's timeout would bring."""
        at = now() - timedelta(seconds=min(seconds_ago, _DAY_SECONDS))
        self.observe(last_used_at=max(at, self.record.last_used_at))

    def snapshot(self) -> Snapshot:
        return Snapshot(
            self.record, self._transition, self.residency, [one.record for one in self._queue[:1]]
        )

    def require_living(self) -> None:
        if self.record.desired_state == "deleted":
            raise refusals.deleted()

    def can(self, ability: Ability) -> bool:
        return ability in PROFILES[self.record.runtime].abilities

    @property
    def record(self) -> WorkspaceRecord:
        return self._record.current

    @property
    def has_unstored_facts(self) -> bool:
        return self._record.has_unstored_facts

    @property
    def state(self) -> State:
        return self._transition or self.record.observed_state

    @property
    def operations(self) -> Sequence[OperationHandle]:
        return self._queue

    @property
    def is_busy(self) -> bool:
        """Tell whether someone has a turn."""
        return self._lock.locked()

    @property
    def has_left(self) -> bool:
        return self._has_left

    @property
    def machine_state(self) -> MachineState:
        return self._machine_state

    @property
    def residency(self) -> Residency:
        return residency_of(self._machine_state)

    @property
    def machine(self) -> Machine | None:
        return state.machine if isinstance(state := self._machine_state, WithProcess) else None

    @property
    def agent(self) -> AgentConnection | None:
        return state.agent if isinstance(state := self._machine_state, WithProcess) else None

    @property
    def ready_agent(self) -> AgentConnection | None:
        """Return the agent if a call can go straight to it, without a turn."""
        state = self._machine_state
        if isinstance(state, Awake) and state.agent.is_up and not self.is_busy and not self._queue:
            return state.agent
        return None

    @property
    def is_remote(self) -> bool:
        return isinstance(self._machine_state, Remote)

    @property
    def has_disk(self) -> bool:
        return self.is_remote or self.folder.exists()

    @property
    def is_file_first(self) -> bool:
        return self.record.mode == "file_first"

    @property
    def is_spare(self) -> bool:
        """Tell whether the workspace waits in the warm pool, and is nobody's yet."""
        return self.record.key.startswith(SPARE_PREFIX)

    @property
    def principal(self) -> WorkspaceController:
        return self.works_for or self

    @property
    def home(self) -> Path:
        return self.folder.parent.parent

    @property
    def runtime(self) -> Runtime:
        """Return the runtime, which is chosen before the folder is made and never changes afterwards."""
        return self._host.runtimes.named(self.record.runtime)

    @property
    def kept_alive_seconds(self) -> float:
        """Return what is left of the last keepalive, which is negative once that has run out."""
        until = self.record.keepalive_until
        return (until - now()).total_seconds() if until else -math.inf

    def idle_seconds(self, since_last_use: float) -> float:
        """Return how long the workspace has been idle. A keepalive counts as use until it runs out."""
        return min(since_last_use, -self.kept_alive_seconds)
