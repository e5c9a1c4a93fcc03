"""Connections and transactions, alike on SQLite and on PostgreSQL."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import sqlalchemy as sa

from tensorkiln.errors import InvalidRequest, StorageFull
from tensorkiln.settings import WorkerSettings
from tensorkiln.store import disk
from tensorkiln.store.bell import Bell
from tensorkiln.store.outage import Outage
from tensorkiln.store.schema import clock, models
from tensorkiln.store.sqlite import Sqlite

_POSTGRES_DISK_FULL = "53100"


class Backend(Protocol):
    """All that differs between the two."""

    engine: sa.Engine
    now: sa.ColumnElement[float]

    def before_write(self) -> None: ...

    def begin_migration(self, connection: sa.Connection) -> None:
        """Open a transaction that can hold changes to the schema, and that runs alone."""

    def announce(self, connection: sa.Connection) -> None:
        """Have `relay` ring on every machine when this transaction commits."""

    def relay(self, ring: Callable[[], None]) -> None:
        """Runs on a thread of its own, and need not return."""


class Database:
    """Each method raises `Unavailable` if the database is down, or else `StorageFull`."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._folder = settings.data_dir
        self._backend = _backend(settings)
        self._outage = Outage("the database")
        self.now = self._backend.now
        """Seconds since 1970 on the database's clock, the only one that all machines agree on."""
        self.bell = Bell(settings.data_dir / "bells", self._backend.relay)

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        began = self._outage.begin_call()
        try:
            with self._backend.engine.connect() as connection:
                yield connection
        except sa.exc.DataError as error:
            raise InvalidRequest("a name holds NUL, or a number is out of range") from error
        except sa.exc.DBAPIError as error:
            if self._is_full(error.orig):
                raise StorageFull(disk.FULL) from error
            if isinstance(error, sa.exc.OperationalError) or error.connection_invalidated:
                raise self._outage.failed(began, error.orig) from None
            raise
        self._outage.succeeded()

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """Runs beside other writers, so it may touch one row only, lest they deadlock."""
        self._backend.before_write()
        with self.read() as connection, connection.begin():
            yield connection

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """A transaction that runs alone among the writes of all processes."""
        with self.transaction() as connection:
            connection.execute(clock.update().values(revision=clock.c.revision + 1))
            yield connection

    @contextmanager
    def change(self, names: sa.ColumnElement[bool]) -> Iterator[sa.Connection]:
        """A write that other processes must hear of, to the models that `names` selects."""
        with self.write() as connection:
            yield connection
            now = sa.select(clock.c.revision).scalar_subquery()
            connection.execute(models.update().where(names).values(revision=now))
            self._backend.announce(connection)
        self.bell.ring()

    @contextmanager
    def migration(self) -> Iterator[sa.Connection]:
        with self.transaction() as connection:
            self._backend.begin_migration(connection)
            yield connection

    def close(self) -> None:
        self._backend.engine.dispose()

    def _is_full(self, error: BaseException | None) -> bool:
        if isinstance(error, sqlite3.OperationalError):
            # Where it cannot make or grow its log's index, SQLite speaks only of an I/O error.
            return error.sqlite_errorcode == sqlite3.SQLITE_FULL or disk.is_low(self._folder)
        return getattr(error, "sqlstate", None) == _POSTGRES_DISK_FULL


def _backend(settings: WorkerSettings) -> Backend:
    if settings.database_url is None:
        return Sqlite(settings.data_dir)
    # Imported late: the driver costs time and memory that a server on SQLite need not pay.
    from tensorkiln.store.postgres import Postgres

    return Postgres(settings.database_url.get_secret_value())
