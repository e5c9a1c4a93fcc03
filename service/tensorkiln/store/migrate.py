"""Creates a store, or brings one up to the current format. Any number may try at once."""

import sqlalchemy as sa

from tensorkiln.errors import KilnError
from tensorkiln.settings import WorkerSettings
from tensorkiln.store import disk
from tensorkiln.store.database import Database
from tensorkiln.store.schema import objects, versions

FORMAT = "2"
"""The newest revision in `migrations/`."""


def migrate(settings: WorkerSettings) -> None:
    with disk.reporting_full():
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        database = Database(settings)
    try:
        # SQLite does not wait for a lock while it switches a new file to its log.
        with disk.locked(settings.data_dir), database.migration() as connection:
            if _format_of(connection) != FORMAT:
                _upgrade(connection)
            _check_blob_url(connection, settings)
    finally:
        database.close()


def _format_of(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    return connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()


def _upgrade(connection: sa.Connection) -> None:
    # Imported late, because most starts have nothing to migrate and are in a hurry.
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "tensorkiln.store:migrations")
    try:
        command.upgrade(config, "head")
    except CommandError as error:
        raise KilnError(f"the catalog was written by a newer tensorkiln: {error}") from error


def _check_blob_url(connection: sa.Connection, settings: WorkerSettings) -> None:
    """A process that kept files elsewhere would acknowledge uploads that no other can read."""
    has_models, has_objects = connection.execute(
        sa.select(sa.exists(versions.select()), sa.exists(objects.select()))
    ).one()
    if has_models and has_objects and not settings.blob_url:
        raise KilnError("this catalog's files are in a bucket; name it with --blob-url")
    if has_models and not has_objects and settings.blob_url:
        raise KilnError(
            "this catalog's files are in a data folder, not in a bucket; "
            "leave out --blob-url, or upload the models to a new catalog"
        )
