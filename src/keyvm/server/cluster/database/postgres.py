"""The store on PostgreSQL. A node writes a workspace's rows only in the epoch in which it owns it."""

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import psycopg
import sqlalchemy as sa
from pydantic import TypeAdapter
from sqlalchemy.dialects.postgresql import insert

from keyvm.common.errors import KeyvmError, invalid_setting, newer_format
from keyvm.common.events import Events
from keyvm.server.cluster.database import tables as cluster
from keyvm.server.cluster.database.tables import Placement
from keyvm.server.cluster.settings import ClusterSettings
from keyvm.store import tables
from keyvm.store.database import Rows, Store, shielded, unavailable
from keyvm.store.records import Record, WorkspaceRecord
from keyvm.workspaces.backend import MovedError

T = TypeVar("T")
# The certificate authority in the cluster's row is sealed with this as its owner.
AUTHORITY = "the cluster's authority"
_OWNED = {
    tables.workspaces: "id",
    **dict.fromkeys((tables.operations, tables.checkpoints, tables.revisions, tables.runs), "workspace_id"),
}
_FOLLOWED = {
    *(tables.organizations, tables.projects, tables.members, tables.people, tables.sessions, tables.api_keys),
    *(tables.secrets, tables.volumes, tables.templates, tables.template_versions, tables.ports),
    tables.agent_accounts,
}
_LOCK_AGAIN_SECONDS = 0.02
# A statement waits this long for a row or a table that another client has locked. All of a store's calls are
# queued behind it, so for a while after one has given up, the next give up almost at once.
_PATIENCE_MS = 2500
_SHORT_PATIENCE_MS = 100
_IMPATIENT_SECONDS = 1.5
# Each end gives up on a silent other within seconds, and so lets go of its locks.
_CONNECTION = {
    "connect_timeout": 3,
    "keepalives_idle": 2,
    "keepalives_interval": 1,
    "tcp_user_timeout": 5000,
}
# These are set by a statement, because PgBouncer refuses them as start-up options.
_SESSION = f"""
    SET tcp_keepalives_idle = 2; SET tcp_keepalives_interval = 1; SET tcp_user_timeout = 5000;
    SET idle_in_transaction_session_timeout = 20000; SET timezone = 'UTC'; SET lock_timeout = {_PATIENCE_MS}
"""


@functools.cache
def adapter_of(table_name: str) -> TypeAdapter[Record]:
    return TypeAdapter(next(kind for kind, table in tables.TABLE_OF.items() if table.name == table_name))


def _lock_number(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], signed=True)


@dataclasses.dataclass
class _HeldLock:
    """An advisory lock belongs to one connection, and is gone with it."""

    store: "PostgresStore"
    # This becomes None on release, since tasks that began under the lock keep it in their context.
    connection: object | None


_HELD_LOCKS = contextvars.ContextVar[tuple[_HeldLock, ...]]("held_locks", default=())


def _set_up_session(connection: psycopg.Connection[Any], _: object) -> None:
    connection.execute(_SESSION.encode())
    connection.commit()


def _lost_lock() -> KeyvmError:
    return KeyvmError(
        "dependency_unavailable",
        "The connection to the database broke in the middle of a change.",
        reason="store_unavailable",
        hint="Send the request again.",
        retryable=True,
    )


class PostgresStore(Store):
    def __init__(self, settings: ClusterSettings) -> None:
        try:
            url = sa.make_url(settings.database_url.get_secret_value()).set(drivername="postgresql+psycopg")
        except (sa.exc.ArgumentError, ValueError):
            raise invalid_setting("KEYVM_DATABASE_URL is not like postgresql://USER@HOST/NAME.") from None
        # There is one connection, since advisory locks belong to a connection.
        pool = sa.pool.StaticPool
        engine = sa.create_engine(url, hide_parameters=True, poolclass=pool, connect_args=_CONNECTION)
        sa.event.listen(engine, "connect", _set_up_session, insert=True)
        super().__init__(engine)
        self._impatient_until = 0.0
        self._is_migrating = False

    def _run(self, work: Callable[[sa.Connection], T]) -> asyncio.Future[T]:
        """Work inside `locked` runs on the connection that has the lock, or not at all.

        After a reconnect another node may have had the lock, so what this one read under it no longer holds.
        """
        needed = [one.connection for one in _HELD_LOCKS.get() if one.store is self and one.connection]

        def under_locks(connection: sa.Connection) -> T:
            if any(one is not connection.connection.dbapi_connection for one in needed):
                raise _lost_lock()
            return work(connection)

        return super()._run(under_locks)

    def _transact(self, work: Callable[[sa.Connection], T]) -> T:
        def attempt() -> T:
            with self._engine.begin() as connection:
                if self._is_migrating:
                    connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
                elif time.monotonic() < self._impatient_until:
                    connection.exec_driver_sql(f"SET LOCAL lock_timeout = {_SHORT_PATIENCE_MS}")
                return work(connection)

        try:
            try:
                return attempt()
            except sa.exc.DBAPIError as error:
                # Another node may have inserted the row that this one found missing.
                if not error.connection_invalidated and not isinstance(error, sa.exc.IntegrityError):
                    raise
                return attempt()
        except sa.exc.DataError as error:
            message = "The request has text or a number that the database cannot hold, such as a NUL."
            raise KeyvmError("validation_failed", message, hint="Leave it out.") from error
        except sa.exc.OperationalError as error:
            if isinstance(error.orig, psycopg.errors.LockNotAvailable):
                self._impatient_until = time.monotonic() + _IMPATIENT_SECONDS
                hint = "Nothing was changed. End the transaction that holds the lock, and try again."
                raise unavailable(error, hint) from error
            raise unavailable(error, "Check PostgreSQL, and KEYVM_DATABASE_URL.") from error

    def _take_turn_at_events(self, connection: sa.Connection) -> None:
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_lock_number("events"))))

    def transact(self, work: Callable[[sa.Connection], T]) -> asyncio.Future[T]:
        return self._run(work)

    def rows(self, statement: sa.Executable) -> asyncio.Future[list[sa.RowMapping]]:
        def run(connection: sa.Connection) -> list[sa.RowMapping]:
            result = connection.execute(statement)
            return list(result.mappings()) if result.returns_rows else []

        return self._run(run)

    @contextlib.asynccontextmanager
    async def locked(self, name: str) -> AsyncIterator[None]:
        number = _lock_number(name)

        def try_to_lock(connection: sa.Connection) -> object | None:
            is_ours = connection.scalar(sa.select(sa.func.pg_try_advisory_lock(number)))
            return connection.connection.dbapi_connection if is_ours else None

        def unlock(connection: sa.Connection) -> None:
            connection.execute(sa.select(sa.func.pg_advisory_unlock(number)))

        async with super().locked(name):
            held = _HeldLock(self, None)
            try:
                while not (connection := await self._run(try_to_lock)):
                    await asyncio.sleep(_LOCK_AGAIN_SECONDS)
                held.connection = connection
                _HELD_LOCKS.set((*(one for one in _HELD_LOCKS.get() if one.connection), held))
                yield
            finally:
                held.connection = None
                # A connection that has failed has released the lock already.
                with contextlib.suppress(KeyvmError):
                    await super()._run(unlock)

    async def migrate(self) -> None:
        """Migrate with no lock timeout, since that waits for the running nodes' transactions."""
        self._is_migrating = True
        try:
            await super().migrate()
        finally:
            self._is_migrating = False

    async def copy_to(self, path: Path) -> None:
        hint = "Back up the database and the bucket, as docs/cluster.md says."
        raise KeyvmError("conflict", "A node has no backup of its own.", reason="not_in_a_cluster", hint=hint)

    async def require_byte_order(self) -> None:
        """Refuse a database that does not sort text by bytes, which listing by key prefix needs."""
        if not (await self.rows(sa.text("SELECT 'a b' < 'a!' AND 'Z' < 'a' AS holds")))[0]["holds"]:
            hint = "Make it with `createdb --template=template0 --locale=C --encoding=UTF8`."
            raise invalid_setting("The database sorts text by a language's rules.", hint)

    async def sealed_authority(self) -> str | None:
        """Return the cluster's sealed certificate authority, or None if there is no cluster yet."""
        if not await self.transact(lambda connection: sa.inspect(connection).has_table(cluster.cluster.name)):
            return None
        found = await self.rows(cluster.cluster.select())
        if found and found[0]["format"] > cluster.FORMAT:
            raise newer_format("A newer keyvm has used this cluster.")
        return found[0]["authority"] if found else None

    async def require_cluster(self) -> str:
        if not (authority := await self.sealed_authority()):
            hint = "Run `keyvm cluster migrate` first."
            raise KeyvmError("conflict", "The database has no cluster.", reason="no_cluster", hint=hint)
        return authority


class SharedRecordsStored:
    """This event is awaited after a write of records that every node keeps in memory."""


class NodeStore(PostgresStore):
    def __init__(self, settings: ClusterSettings, node_id: str, events: Events) -> None:
        super().__init__(settings)
        self.node_id = node_id
        # These are the placements that this node owns.
        self.held: dict[str, Placement] = {}
        # These placements have no row yet. Each is stored with its workspace's first write.
        self.unstored: set[str] = set()
        self._events = events
        # This second connection reads whole tables, so that no request waits behind such a read.
        self.scans = PostgresStore(settings)

    def close(self) -> None:
        self.scans.close()
        super().close()

    async def sum_usage(
        self, by: Sequence[str], first_day: str, last_day: str, **equal: object
    ) -> list[dict[str, Any]]:
        return await self.scans.sum_usage(by, first_day, last_day, **equal)

    async def workspaces_that_may_expire(
        self, unused_since: datetime, projects: list[str]
    ) -> list[WorkspaceRecord]:
        return await self.scans.workspaces_that_may_expire(unused_since, projects)

    def fence(self, subject_id: str) -> Callable[[sa.Connection], None]:
        """Return a check that locks this node's ownership for a transaction, or raises MovedError."""
        if not (held := self.held.get(subject_id)):
            raise MovedError
        table = cluster.placements
        new = dataclasses.asdict(held) if subject_id in self.unstored else None
        query = sa.select(table.c.id).filter_by(id=held.id, node=self.node_id, epoch=held.epoch)

        def check(connection: sa.Connection) -> None:
            if new:
                connection.execute(insert(table).on_conflict_do_nothing(), new)
            if not connection.scalar(query.with_for_update(read=True)):
                raise MovedError

        return check

    def _changes(self, rows: Rows, is_gone: bool) -> list[dict[str, Any]]:
        return [
            {
                "node": self.node_id,
                "kind": table.name,
                "record": (adapter := adapter_of(table.name))
                .dump_json(adapter.validate_python(row))
                .decode(),
                "is_gone": is_gone,
            }
            for table, row in rows
            if table in _FOLLOWED
        ]

    def _store(self, write: Callable[[sa.Connection], None], rows: Rows, gone: Rows) -> asyncio.Future[None]:
        owners = {row[_OWNED[table]] for table, row in rows if table in _OWNED}
        fences = list(map(self.fence, sorted(owners)))
        changes = self._changes(gone, True) + self._changes(rows, False)

        def fenced(connection: sa.Connection) -> None:
            for check in fences:
                check(connection)
            if changes:
                connection.execute(
                    sa.select(sa.func.pg_advisory_xact_lock(_lock_number(cluster.changes.name)))
                )
                connection.execute(cluster.changes.insert(), changes)
            write(connection)

        async def finish(written: Awaitable[None]) -> None:
            await written
            self.unstored -= owners
            # The other nodes are told first, so that the caller's next request finds the change on any.
            if changes:
                await self._events.emit_and_wait(SharedRecordsStored())

        return shielded(finish(self._run(fenced)))
