"""Creates a data folder, or brings one up to the current format."""

import fcntl
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from tensorkiln.errors import KilnError
from tensorkiln.store.database import connect


def migrate(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    config = Config()
    config.set_main_option("script_location", "tensorkiln.store:migrations")
    engine = connect(folder)
    with (folder / "migrate.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with engine.begin() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            # Python's driver opens no transaction for DDL, so a crash would leave half a schema.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            config.attributes["connection"] = connection
            try:
                command.upgrade(config, "head")
            except CommandError as error:
                raise KilnError(f"{folder} was written by a newer tensorkiln: {error}") from error
        engine.dispose()
