"""The database, behind one thread: calls run in the order that they were made and never block the loop."""

import abc
import asyncio
import contextlib
import dataclasses
import logging
import sys
import weakref
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from keyvm.common import faults
from keyvm.common.errors import KeyvmError, newer_format
from keyvm.models.usage import METERS
from keyvm.store import tables
from keyvm.store.marks import Mark, key_reused
from keyvm.store.records import (
    CheckpointRecord,
    EventRecord,
    MarkedRecord,
    OperationRecord,
    Record,
    RunRecord,
    SandboxRecord,
    WorkspaceRecord,
    now,
)
from keyvm.store.team_records import AuditRecord

R = TypeVar("R", bound=Record)
M = TypeVar("M", bound=MarkedRecord)
T = TypeVar("T")
Rows = list[tuple[sa.Table, dict[str, Any]]]
# This sorts after every key, so that an index finds both ends of a prefix.
_LAST_KEY = chr(sys.maxunicode) * 256
_log = logging.getLogger(__name__)


def _rows(records: Iterable[Record]) -> Rows:
    return [(tables.TABLE_OF[type(record)], dataclasses.asdict(record)) for record in records]


def _write(connection: sa.Connection, rows: Rows, gone: Rows) -> None:
    for table, row in gone:
        connection.execute(table.delete().where(table.c.id == row["id"]))
    for table, row in rows:
        update = table.update().where(table.c.id == row["id"])
        if table is tables.usage:
            changed = connection.execute(update.values({name: table.c[name] + row[name] for name in METERS}))
        else:
            changed = connection.execute(update, row)
        if not changed.rowcount:
            connection.execute(table.insert(), row)


def unavailable(error: sa.exc.DBAPIError, hint: str) -> KeyvmError:
    message = f"The database failed: {str(error.orig).partition(chr(10))[0]}."
    return KeyvmError(
        "dependency_unavailable", message, reason="store_unavailable", hint=hint, retryable=True
    )


def shielded(work: Awaitable[T]) -> asyncio.Future[T]:
    """Let the work end even if its caller is canceled. Nobody else then hears of a failure, so log it."""
    inner = asyncio.ensure_future(work)
    outer = asyncio.shield(inner)

    def log_if_abandoned(_: object) -> None:
        if outer.cancelled() and not inner.cancelled() and (error := inner.exception()):
            _log.warning("the database failed after its caller had left: %s", error)

    inner.add_done_callback(log_if_abandoned)
    return outer


class Store(abc.ABC):
    """All that SQLite and PostgreSQL do alike."""

    def __init__(self, engine: sa.Engine) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._engine = engine
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    def locked(self, name: str) -> contextlib.AbstractAsyncContextManager[object]:
        """Return a named lock, to hold across a check and the write that depends on it."""
        return self._locks.setdefault(name, asyncio.Lock())

    @abc.abstractmethod
    def _transact(self, work: Callable[[sa.Connection], T]) -> T: ...

    @abc.abstractmethod
    async def copy_to(self, path: Path) -> None: ...

    def _run(self, work: Callable[[sa.Connection], T]) -> asyncio.Future[T]:
        return shielded(asyncio.get_running_loop().run_in_executor(self._thread, self._transact, work))

    async def migrate(self) -> None:
        def upgrade(connection: sa.Connection) -> None:
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", "keyvm.store:migrations")
            command.upgrade(config, "head")

        try:
            await self._run(upgrade)
        except CommandError as error:
            raise newer_format() from error

    def close(self) -> None:
        self._thread.shutdown()
        self._engine.dispose()

    def save(self, *records: Record, deleting: Iterable[Record] = ()) -> asyncio.Future[None]:
        """Insert or update the records, as they are now, in one durable transaction."""
        rows = _rows(records)
        gone = _rows(deleting)

        def write(connection: sa.Connection) -> None:
            _write(connection, rows, gone)
            if rows:
                faults.reach(f"storing.{rows[-1][0].name}")

        return self._store(write, rows, gone)

    def _store(self, write: Callable[[sa.Connection], None], rows: Rows, gone: Rows) -> asyncio.Future[None]:
        return self._run(write)

    def save_tallies(
        self, records: Iterable[Record], deleting: Iterable[Record] = ()
    ) -> asyncio.Future[None]:
        """Save audit events and usage, which are no step of an operation. Usage is added to its row."""
        rows = _rows(records)
        gone = _rows(deleting)
        return self._run(lambda connection: _write(connection, rows, gone))

    def _take_turn_at_events(self, connection: sa.Connection) -> None:  # noqa: B027
        """Keep other daemons from adding events until the transaction ends. One host has no other."""

    def append_events(self, records: Sequence[EventRecord]) -> asyncio.Future[None]:
        """Number and store the events, so that a reader who has seen one has seen all with lower numbers."""

        def write(connection: sa.Connection) -> None:
            self._take_turn_at_events(connection)
            last = connection.scalar(sa.select(sa.func.max(tables.events.c.serial))) or 0
            rows = [vars(record) | {"serial": serial} for serial, record in enumerate(records, last + 1)]
            connection.execute(tables.events.insert(), rows)

        return self._run(write)

    async def page_events(
        self, after: int | None, limit: int, **equal: object
    ) -> tuple[int, int, list[EventRecord]]:
        """Return the oldest and the newest number of all events, and those that follow `after` and match."""
        table = tables.events

        def read(connection: sa.Connection) -> tuple[int, int, list[EventRecord]]:
            oldest, newest = (
                connection.scalar(sa.select(end(table.c.serial))) or 0 for end in (sa.func.min, sa.func.max)
            )
            if after is None or after >= newest:
                return oldest, newest, []
            query = table.select().filter_by(**equal).where(table.c.serial.between(after + 1, newest))
            rows = connection.execute(query.order_by(table.c.serial).limit(limit)).mappings()
            return oldest, newest, [EventRecord(**row) for row in rows]

        return await self._run(read)

    async def trim_events(self, before: datetime, most: int) -> None:
        """Delete the oldest events. The newest always stays, since the next one is numbered after it."""
        serial = tables.events.c.serial

        def trim(connection: sa.Connection) -> None:
            newest = connection.scalar(sa.select(sa.func.max(serial))) or 0
            recent = sa.select(serial).where(tables.events.c.created_at >= before).order_by(serial).limit(1)
            first_kept = max(connection.scalar(recent) or newest, newest - most)
            connection.execute(tables.events.delete().where(serial < first_kept))

        await self._run(trim)

    def delete(self, *records: Record) -> asyncio.Future[None]:
        """Delete the records in one transaction."""
        return self.save(deleting=records)

    def delete_all(self, kind: type[Record], /, **equal: object) -> asyncio.Future[object]:
        query = tables.TABLE_OF[kind].delete().filter_by(**equal)
        return self._run(lambda connection: connection.execute(query))

    async def _select(self, kind: type[R], query: sa.Select[Any]) -> list[R]:
        return await self._run(
            lambda connection: [kind(**row) for row in connection.execute(query).mappings()]
        )

    async def find(self, kind: type[R], /, **equal: object) -> list[R]:
        table = tables.TABLE_OF[kind]
        return await self._select(kind, table.select().filter_by(**equal).order_by(table.c.id))

    async def find_one(self, kind: type[R], /, **equal: object) -> R | None:
        return next(iter(await self.find(kind, **equal)), None)

    async def find_repeat(self, kind: type[M], mark: Mark | None) -> M | None:
        """Return the record made with this Idempotency-Key. Refuse if another request made it."""
        if not mark:
            return None
        table = tables.TABLE_OF[kind]
        query = table.select().where(table.c.mark.between(f"{mark.key} ", f"{mark.key}!"))
        found = next(iter(await self._select(kind, query)), None)
        if found and found.mark != str(mark):
            raise key_reused()
        return found

    async def values(self, kind: type[Record], column: str, **equal: object) -> list[Any]:
        query = sa.select(tables.TABLE_OF[kind].c[column]).filter_by(**equal)
        return await self._run(lambda connection: list(connection.scalars(query)))

    async def living_workspaces_that_mention(self, column: str, text: str) -> list[WorkspaceRecord]:
        table = tables.workspaces
        mentions = sa.cast(table.c[column], sa.String).contains(text, autoescape=True)
        return await self._select(
            WorkspaceRecord, table.select().where(table.c.deleted_at.is_(None), mentions)
        )

    async def page(self, kind: type[R], /, *, before: str | None, limit: int, **equal: object) -> list[R]:
        """Return a page of records, newest first."""
        table = tables.TABLE_OF[kind]
        query = table.select().filter_by(**equal).order_by(table.c.id.desc()).limit(limit)
        return await self._select(kind, query.where(table.c.id < before) if before else query)

    async def page_workspaces(
        self, *, after: str | None, limit: int, key_prefix: str, newest_first: bool = False, **equal: object
    ) -> list[WorkspaceRecord]:
        table = tables.workspaces
        query = table.select().filter_by(**equal).where(table.c.purpose != "scratch")
        if after:
            query = query.where(table.c.id < after if newest_first else table.c.id > after)
        if key_prefix:
            # LIKE would ignore letter case.
            query = query.where(table.c.key.between(key_prefix, key_prefix + _LAST_KEY))
        order = table.c.id.desc() if newest_first else table.c.id.asc()
        return await self._select(WorkspaceRecord, query.order_by(order).limit(limit))

    async def page_audit(
        self,
        *,
        before: str | None,
        limit: int,
        action: str,
        since: datetime | None,
        until: datetime | None,
        search: str = "",
        **equal: Any,
    ) -> list[AuditRecord]:
        """Return audit events whose action begins with `action` and that have each word, newest first."""
        table = tables.audit_events
        query = table.select().filter_by(**equal).where(table.c.action.startswith(action, autoescape=True))
        searched = (table.c.action, table.c.target_name, table.c.target_id, table.c.actor_name)
        for word in search.split():
            query = query.where(sa.or_(*(one.icontains(word, autoescape=True) for one in searched)))
        for column, end in ((table.c.id, before), (table.c.created_at, until)):
            query = query.where(column < end) if end else query
        query = query.where(table.c.created_at >= since) if since else query
        return await self._select(AuditRecord, query.order_by(table.c.id.desc()).limit(limit))

    async def sum_usage(
        self, by: Sequence[str], first_day: str, last_day: str, **equal: object
    ) -> list[dict[str, Any]]:
        """Sum the meters, grouped by these columns. Labels come as JSON text."""
        table = tables.usage
        groups = [sa.cast(table.c[name], sa.String).label(name) for name in by]
        sums = [sa.func.sum(table.c[name]).label(name) for name in METERS]
        query = sa.select(*groups, *sums).select_from(table).filter_by(**equal).group_by(*groups)
        query = query.where(table.c.day.between(first_day, last_day))
        return await self._run(lambda connection: list(map(dict, connection.execute(query).mappings())))

    async def unfinished_operations(self, **equal: object) -> list[OperationRecord]:
        table = tables.operations
        unfinished = table.c.completed_at.is_(None) | table.c.awaits_durability
        return await self._select(
            OperationRecord, table.select().filter_by(**equal).where(unfinished).order_by(table.c.id)
        )

    async def workspaces_that_may_expire(
        self, unused_since: datetime, projects: list[str]
    ) -> list[WorkspaceRecord]:
        """Return sessions, and long unused workspaces with a retention policy or in these projects."""
        table = tables.workspaces
        has_policy = table.c.retention_days.is_not(None) | table.c.project_id.in_(projects)
        may_expire = (table.c.lifetime == "session") | (has_policy & (table.c.last_used_at < unused_since))
        return await self._select(
            WorkspaceRecord, table.select().where(table.c.deleted_at.is_(None), may_expire)
        )

    async def unexpired(self, kind: type[R], /, **equal: object) -> list[R]:
        table = tables.TABLE_OF[kind]
        query = table.select().filter_by(**equal).where(table.c.expires_at > now())
        return await self._select(kind, query.order_by(table.c.id))

    async def sandboxes_that_end(self, before: datetime) -> list[SandboxRecord]:
        table = tables.sandboxes
        query = table.select().where(table.c.ends_at < before).order_by(table.c.ends_at)
        return await self._select(SandboxRecord, query)

    async def expired_checkpoints(self, at: datetime) -> list[CheckpointRecord]:
        table = tables.checkpoints
        return await self._select(CheckpointRecord, table.select().where(table.c.expires_at < at))

    async def forget(self, kind: type[Record], before: datetime) -> None:
        table = tables.TABLE_OF[kind]
        await self._run(
            lambda connection: connection.execute(table.delete().where(table.c.created_at < before))
        )

    async def forget_runs(self, before: datetime) -> None:
        """Delete old runs, except for bursts whose changes wait to be applied."""
        table = tables.TABLE_OF[RunRecord]
        old = table.delete().where(
            table.c.completed_at < before, table.c.blobs["layer"].as_string().is_(None)
        )
        await self._run(lambda connection: connection.execute(old))
