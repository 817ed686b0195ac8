"""The store of a single host."""

import contextlib
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from keyvm.store.database import Store, unavailable
from keyvm.store.reserve import Reserve

T = TypeVar("T")


def _configure(connection: sqlite3.Connection, _: object) -> None:
    # SQLAlchemy begins transactions itself, so that migrations are inside them too.
    connection.isolation_level = None
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")


class SqliteStore(Store):
    def __init__(self, path: Path) -> None:
        super().__init__(sa.create_engine(sa.URL.create("sqlite", database=str(path)), hide_parameters=True))
        self._reserve = Reserve(path)
        sa.event.listen(self._engine, "connect", _configure)
        sa.event.listen(self._engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))

    def _transact(self, work: Callable[[sa.Connection], T]) -> T:
        def attempt() -> T:
            with self._engine.begin() as connection:
                return work(connection)

        self._reserve.keep()
        try:
            try:
                return attempt()
            except sa.exc.OperationalError:
                self._reserve.give_up()
                return attempt()
        except sa.exc.OperationalError as error:
            raise unavailable(error, "Check that the disk of KEYVM_HOME has room.") from error

    async def copy_to(self, path: Path) -> None:
        def back_up(connection: sa.Connection) -> None:
            source = connection.connection.driver_connection
            assert source
            with contextlib.closing(sqlite3.connect(path)) as target:
                source.backup(target)

        await self._run(back_up)
