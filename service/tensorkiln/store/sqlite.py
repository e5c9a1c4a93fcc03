"""A catalog in a file of the data folder."""

import sqlite3
from collections.abc import Callable
from pathlib import Path

import sqlalchemy as sa

from tensorkiln.store import disk


class Sqlite:
    now: sa.ColumnElement[float] = sa.literal_column(
        "((julianday('now') - 2440587.5) * 86400)", sa.Double
    )

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        url = sa.URL.create("sqlite", database=str(folder / "catalog.sqlite"))
        self.engine = sa.create_engine(url, connect_args={"timeout": 60}, max_overflow=-1)
        sa.event.listen(self.engine, "connect", _configure)

    def before_write(self) -> None:
        disk.tend_reserve(self._folder)

    def begin_migration(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        # Python's driver opens no transaction for DDL, so a crash would leave half a schema.
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    # The bell's pipes reach every process that can reach the file.

    def announce(self, connection: sa.Connection) -> None:
        pass

    def relay(self, ring: Callable[[], None]) -> None:
        pass


def _configure(connection: sqlite3.Connection, _: object) -> None:
    # FULL syncs every commit: what was acknowledged survives a power cut too.
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA foreign_keys = ON")
