"""The store of a single host."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from keyvm.store.database import Store, shielded, unavailable
from keyvm.store.reserve import Reserve

T = TypeVar("T")
# Another program may hold the database's lock for this long before writes are refused.
_PATIENCE_SECONDS = 2
# A write that arrives after that still waits this long, so that a short lock does not fail it.
_LEAST_PATIENCE_SECONDS = 0.1
_RETRY_SECONDS = 0.02
_UNLOCKED_AFTER_SECONDS = 1.5


class _LockedError(Exception):
    def __init__(self, cause: sa.exc.OperationalError) -> None:
        self.cause = cause


def _configure(connection: sqlite3.Connection, _: object) -> None:
    # SQLAlchemy begins transactions itself, so that migrations are inside them too.
    connection.isolation_level = None
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")


class SqliteStore(Store):
    def __init__(self, path: Path) -> None:
        # SQLite's own wait for a lock would hold up the reads that are queued on the same thread.
        url = sa.URL.create("sqlite", database=str(path))
        super().__init__(sa.create_engine(url, hide_parameters=True, connect_args={"timeout": 0}))
        self._reserve = Reserve(path)
        self._locked_since = self._last_locked_at = 0.0
        sa.event.listen(self._engine, "connect", _configure)
        sa.event.listen(self._engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))

    def _transact(self, work: Callable[[sa.Connection], T]) -> T:
        def attempt() -> T:
            try:
                with self._engine.begin() as connection:
                    return work(connection)
            except sa.exc.OperationalError as error:
                if getattr(error.orig, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                    raise _LockedError(error) from error
                raise

        self._reserve.keep()
        try:
            try:
                return attempt()
            except sa.exc.OperationalError:
                self._reserve.give_up()
                return attempt()
        except sa.exc.OperationalError as error:
            raise unavailable(error, "Check that the disk of KEYVM_HOME has room.") from error

    def _run(self, work: Callable[[sa.Connection], T]) -> asyncio.Future[T]:
        return shielded(self._wait_out_lock(super()._run(work), work))

    async def _wait_out_lock(self, attempt: Awaitable[T], work: Callable[[sa.Connection], T]) -> T:
        """Repeat the work while another program has locked the database, and then give up.

        The time counts from when the lock was first met, so that writes which wait for each other do not
        each wait it out in turn.
        """
        started = time.monotonic()
        while True:
            try:
                return await attempt
            except _LockedError as locked:
                now = time.monotonic()
                if now > self._last_locked_at + _UNLOCKED_AFTER_SECONDS:
                    self._locked_since = now
                self._last_locked_at = now
                if now > max(self._locked_since + _PATIENCE_SECONDS, started + _LEAST_PATIENCE_SECONDS):
                    hint = "Nothing was changed. Close the program that has keyvm.db open, and try again."
                    raise unavailable(locked.cause, hint) from None
            await asyncio.sleep(_RETRY_SECONDS)
            attempt = super()._run(work)

    async def copy_to(self, path: Path) -> None:
        def back_up(connection: sa.Connection) -> None:
            source = connection.connection.driver_connection
            assert source
            with contextlib.closing(sqlite3.connect(path)) as target:
                source.backup(target)

        await self._run(back_up)
