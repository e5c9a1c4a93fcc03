"""Connections and transactions."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import sqlalchemy as sa

from tensorkiln.store.bell import Bell
from tensorkiln.store.schema import clock, models


def connect(folder: Path) -> sa.Engine:
    url = sa.URL.create("sqlite", database=str(folder / "catalog.sqlite"))
    engine = sa.create_engine(url, connect_args={"timeout": 60}, max_overflow=-1)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        # FULL syncs every commit: what was acknowledged survives a power cut too.
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA foreign_keys = ON")

    return engine


class Database:
    def __init__(self, folder: Path, bell: Bell) -> None:
        self._engine = connect(folder)
        self._bell = bell

    def read(self) -> AbstractContextManager[sa.Connection]:
        return self._engine.connect()

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """A transaction that runs alone among the writers of all processes."""
        with self._engine.begin() as connection:
            connection.execute(clock.update().values(revision=clock.c.revision + 1))
            yield connection

    @contextmanager
    def change(self, names: sa.ColumnElement[bool]) -> Iterator[sa.Connection]:
        """A write that other processes must hear of, to the models that `names` selects."""
        with self.write() as connection:
            yield connection
            now = sa.select(clock.c.revision).scalar_subquery()
            connection.execute(models.update().where(names).values(revision=now))
        self._bell.ring()
