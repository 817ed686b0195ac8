"""A workspace's record in memory, which changes only after the store has taken the change."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal, TypedDict, Unpack

from keyvm.models.workspaces import State
from keyvm.store.database import Store, shielded
from keyvm.store.records import Record, WorkspaceRecord

Edit = Callable[[WorkspaceRecord], WorkspaceRecord]


class Facts(TypedDict, total=False):
    """These fields of a record say what has happened to its machine, which no store can refuse."""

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
    """This is a workspace's next record, with whatever else is written in the same transaction."""

    record: WorkspaceRecord
    others: Sequence[Record] = ()
    deleting: Sequence[Record] = ()
    # This runs once the record is in place, before any other change is decided.
    on_stored: Callable[[], object] = lambda: None


def without_suspend_request(record: WorkspaceRecord) -> WorkspaceRecord:
    return replace(record, suspend_requested_at=None, suspend_after_seconds=None)


class StoredRecord:
    def __init__(self, record: WorkspaceRecord) -> None:
        self._record = record
        self._writing = asyncio.Lock()
        # These facts have been observed since the last write began.
        self._unstored: Facts = {}

    @property
    def current(self) -> WorkspaceRecord:
        return self._record

    @property
    def has_unstored_facts(self) -> bool:
        return bool(self._unstored)

    def observe(self, **facts: Unpack[Facts]) -> None:
        self._record = replace(self._record, **facts)
        self._unstored |= facts

    @contextlib.contextmanager
    def _replacing(self, record: WorkspaceRecord) -> Iterator[None]:
        written, self._unstored = self._unstored, {}
        try:
            yield
        except BaseException:
            self._unstored = written | self._unstored
            raise
        self._record = replace(record, **self._unstored)

    async def commit(self, store: Store, decide: Callable[[WorkspaceRecord], Change]) -> None:
        async def write() -> None:
            async with self._writing:
                change = decide(self._record)
                with self._replacing(change.record):
                    await store.save(change.record, *change.others, deleting=change.deleting)
                change.on_stored()

        # Memory must follow the store even if the caller goes away in between.
        await shielded(write())

    @staticmethod
    async def edit_all(store: Store, records: Sequence["StoredRecord"], edit: Edit, *others: Record) -> None:
        async def write() -> None:
            ordered = sorted(records, key=lambda one: one.current.id)
            async with contextlib.AsyncExitStack() as held:
                for stored in ordered:
                    await held.enter_async_context(stored._writing)
                edited = [edit(stored.current) for stored in ordered]
                for stored, record in zip(ordered, edited, strict=True):
                    held.enter_context(stored._replacing(record))
                await store.save(*others, *edited)

        await shielded(write())
