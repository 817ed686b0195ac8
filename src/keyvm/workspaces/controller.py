"""One workspace in the daemon's memory."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from keyvm.models.workspaces import Residency, State
from keyvm.protocol.link import Stream
from keyvm.runtimes.abilities import PROFILES, Ability
from keyvm.runtimes.choice import Runtimes
from keyvm.runtimes.connection import AgentConnection
from keyvm.runtimes.contract import Machine, Runtime
from keyvm.store.database import Store
from keyvm.store.records import Record, WorkspaceRecord, now
from keyvm.workspaces.backend import Keeping

if TYPE_CHECKING:
    from keyvm.workspaces.operations.runner import OperationHandle

Edit = Callable[[WorkspaceRecord], WorkspaceRecord]
_MAX_NOTICES = 5
_DAY_SECONDS = 86_400
# The lifecycle. The states that end in -ing last only while an operation holds the workspace's lock.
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


class Facts(TypedDict, total=False):
    """The fields of a record that say what has happened to its machine, which no store can refuse."""

    observed_state: State
    epoch: int
    applied: dict[str, Any]
    startup: dict[str, Any] | None
    failure: dict[str, Any] | None
    notice: str | None
    last_used_at: datetime
    updated_at: datetime
    upgrade_pending: Literal[False]
    suspend_requested_at: None
    suspend_after_seconds: None
    desired_state: Literal["deleted"]
    deleted_at: datetime
    # A resize that has failed goes back to the size before it.
    cpus: int
    memory_mib: int
    memory_mib_held: int | None
    disk_gib: int


@dataclass(frozen=True)
class Change:
    """A workspace's next record, and what is stored in the same transaction."""

    record: WorkspaceRecord
    others: Sequence[Record] = ()
    deleting: Sequence[Record] = ()
    # This runs once the record is in place, before any other change is decided.
    on_stored: Callable[[], object] = lambda: None


def without_suspend_request(record: WorkspaceRecord) -> WorkspaceRecord:
    return replace(record, suspend_requested_at=None, suspend_after_seconds=None)


class Workspace:
    def __init__(
        self, record: WorkspaceRecord, folder: Path, store: Store, runtimes: Runtimes, keeping: Keeping
    ) -> None:
        self._store = store
        self._runtimes = runtimes
        self._record = record
        self._writing = asyncio.Lock()
        # What has been observed since the last write began.
        self._unstored: Facts = {}
        # The number of requests that will put it to work once they are stored.
        self.pending_starts = 0
        self.folder = folder
        self.keeping = keeping
        # Its folder is in a cluster's bucket, until `keeping` brings it.
        self.is_away = False
        # Another node may have it by now, so this object is only a leftover.
        self.has_left = False
        # Held by every transition and every step of parking, in the order asked for.
        self.lock = asyncio.Lock()
        self.operations: list[OperationHandle] = []
        # Shown in place of the stored state while an operation runs; a restart finds the stored one.
        self.transition: State | None = None

        self.machine: Machine | None = None
        self.agent: AgentConnection | None = None
        self.residency: Residency = "hibernated"
        self.stopped_at: datetime | None = None
        # Its processes hold files that a hibernation could lose.
        self.stays_frozen = False
        # Its caps have changed since the agent last heard them.
        self.has_untold_size = False
        # A throwaway copy that answers reads while the workspace is suspended.
        self.reader: tuple[Machine, AgentConnection] | None = None

        # A scratch machine has the secrets and the network of the workspace for which it works.
        self.works_for: Workspace | None = None
        self.stand_in: Workspace | None = None
        # While a burst runs on its copy, its agent answers reads and its processes stay paused.
        self.is_fenced = False
        # What carries its screen to someone.
        self.views: set[Stream] = set()
        # In the warm pool, and nobody's yet.
        self.is_spare = False
        # What it has sent out since it was last metered.
        self.egress_bytes = 0
        self.calls = 0
        # The number of copies that are being taken of it.
        self.copies = 0
        self.transfers = 0
        self.no_transfers = asyncio.Event()
        self.no_transfers.set()
        self.last_active = time.monotonic()
        # When the guest last used its processors or its connections.
        self.last_work = 0.0
        self.last_call_at: datetime | None = None
        self.plan_changed = asyncio.Event()

        self._notices: dict[str, None] = {}

        # Rises when memory is lost. Commands remember the value that they started under.
        self.memory_generation = 0
        self.generation_of_command: dict[str, int] = {}

    @property
    def record(self) -> WorkspaceRecord:
        return self._record

    @property
    def has_unstored_facts(self) -> bool:
        return bool(self._unstored)

    def observe(self, **facts: Unpack[Facts]) -> None:
        """Show what has happened already. The next write stores it."""
        self._record = replace(self._record, **facts)
        self._unstored |= facts

    async def commit(self, decide: Callable[[WorkspaceRecord], Change]) -> None:
        """Store the change that `decide` makes of the current record, and only then show it.

        Changes are decided one at a time. If `decide` or the store refuses, nothing has changed.
        """

        async def write() -> None:
            async with self._writing:
                change = decide(self._record)
                async with self._replacing(change.record):
                    await self._store.save(change.record, *change.others, deleting=change.deleting)
                change.on_stored()

        # Memory must follow the store even if the caller goes away in between.
        await asyncio.shield(write())

    @contextlib.asynccontextmanager
    async def _replacing(self, record: WorkspaceRecord) -> AsyncIterator[None]:
        self.keeping.require_owner(self)
        written, self._unstored = self._unstored, {}
        try:
            yield
        except BaseException:
            self._unstored = written | self._unstored
            raise
        self._record = replace(record, **self._unstored)

    async def update(self, edit: Edit) -> None:
        await self.commit(lambda record: Change(edit(record)))

    async def store_facts(self, *others: Record, deleting: Sequence[Record] = ()) -> None:
        await self.commit(lambda record: Change(record, others, deleting))

    @staticmethod
    async def update_all(
        store: Store, workspaces: Sequence["Workspace"], edit: Edit, *others: Record
    ) -> None:
        """Edit several workspaces in one transaction."""

        async def write() -> None:
            ordered = sorted(workspaces, key=lambda one: one.id)
            async with contextlib.AsyncExitStack() as held:
                for workspace in ordered:
                    await held.enter_async_context(workspace._writing)
                records = [edit(workspace.record) for workspace in ordered]
                for workspace, record in zip(ordered, records, strict=True):
                    await held.enter_async_context(workspace._replacing(record))
                await store.save(*others, *records)

        await asyncio.shield(write())

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def principal(self) -> "Workspace":
        return self.works_for or self

    @property
    def home(self) -> Path:
        return self.folder.parent.parent

    @property
    def has_disk(self) -> bool:
        return self.is_away or self.folder.exists()

    @property
    def is_file_first(self) -> bool:
        return self.record.mode == "file_first"

    @property
    def runtime(self) -> Runtime:
        """It is chosen before the folder is made, and never changes afterwards."""
        return self._runtimes.named(self.record.runtime)

    def can(self, ability: Ability) -> bool:
        return ability in PROFILES[self.record.runtime].abilities

    @property
    def state(self) -> State:
        return self.transition or self.record.observed_state

    def enter(self, state: State) -> None:
        assert state == self.state or state in _NEXT[self.state], f"{self.state} cannot become {state}"
        if state in ("running", "suspended", "failed", "deleted"):
            self.transition = None
            self.observe(observed_state=state, updated_at=now())
        else:
            self.transition = state
            self.observe(updated_at=now())

    @property
    def ready_agent(self) -> AgentConnection | None:
        """The agent, if a call can go straight to it."""
        awake = self.residency == "resident" and self.agent and self.agent.is_up
        return self.agent if awake and not self.lock.locked() and not self.operations else None

    async def stand_by(self) -> None:
        async with self.lock:
            if not self.machine and not self.reader and self.folder.exists():
                await self.runtime.stand_by(self.folder)

    def count_egress(self, size: int) -> None:
        self.egress_bytes += size

    def note_use(self) -> None:
        self.last_active, self.last_call_at = time.monotonic(), now()
        self.note_work()

    def note_work(self, seconds_ago: float = 0) -> None:
        """Postpones deletion."""
        at = now() - timedelta(seconds=min(seconds_ago, _DAY_SECONDS))
        self.observe(last_used_at=max(at, self.record.last_used_at))

    @property
    def kept_alive_seconds(self) -> float:
        """Negative once the last keepalive has run out."""
        until = self.record.keepalive_until
        return (until - now()).total_seconds() if until else -math.inf

    def idle_seconds(self, since_last_use: float) -> float:
        """A keepalive counts as use until it runs out."""
        return min(since_last_use, -self.kept_alive_seconds)

    @contextlib.contextmanager
    def transfer(self) -> Iterator[None]:
        """A suspend gives this block time to end."""
        self.transfers += 1
        self.no_transfers.clear()
        try:
            yield
        finally:
            self.transfers -= 1
            if not self.transfers:
                self.no_transfers.set()

    @contextlib.contextmanager
    def view(self, stream: Stream) -> Iterator[None]:
        self.views.add(stream)
        try:
            yield
        finally:
            self.views.remove(stream)

    @contextlib.contextmanager
    def uncounted_call(self) -> Iterator[None]:
        """Inside a call: it does not keep the workspace awake meanwhile."""
        self.calls -= 1
        try:
            yield
        finally:
            self.calls += 1

    def notify(self, text: str) -> None:
        """Tell the agent, with the result of its next command."""
        if len(self._notices) < _MAX_NOTICES:
            self._notices[text] = None

    def retract(self, text: str) -> None:
        self._notices.pop(text, None)

    def take_notices(self) -> list[str]:
        notices, self._notices = list(self._notices), {}
        return [loss, *notices] if (loss := self.take_loss_notice()) else notices

    def take_loss_notice(self) -> str | None:
        """Return what its last start lost, unless a caller has been told already."""
        if notice := self.record.notice:
            self.observe(notice=None)
        return notice

    def note_told(self, operation: "OperationHandle") -> None:
        """A caller has been given this operation's result, so its notice need not be given again."""
        if self.record.notice and self.record.notice in (operation.record.result or {}).get("notice", ""):
            self.observe(notice=None)

    def end_suspend_request(self) -> None:
        """The suspend that was asked for has happened, or has been canceled."""
        self.observe(suspend_requested_at=None, suspend_after_seconds=None)
