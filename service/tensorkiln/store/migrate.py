"""Creates a store, or brings one up to the current format. Any number may try at once."""

from contextlib import suppress

import sqlalchemy as sa

from tensorkiln.errors import KilnError, Unavailable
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
        _check_blob_url(database, settings.blob_url)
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


def _check_blob_url(database: Database, url: str | None) -> None:
    """A process that kept files elsewhere would acknowledge uploads that no other can read."""
    with database.read() as connection:
        query = sa.select(sa.exists(versions.select()), sa.exists(objects.select()))
        has_models, has_objects = connection.execute(query).one()
    if not has_models:
        return
    if url is None:
        if has_objects:
            raise KilnError("this catalog's files are in a bucket; name it with --blob-url")
        return
    if not has_objects:
        raise KilnError(
            "this catalog's files are in a data folder, not in a bucket; "
            "leave out --blob-url, or upload the models to a new catalog"
        )
    from tensorkiln.store.blobs.bucket import Bucket

    # With the bucket down, a replica can still serve what it has cached.
    with suppress(Unavailable):
        if Bucket(url, database).is_foreign():
            raise KilnError(f"{url} does not hold this catalog's files; check --blob-url")
