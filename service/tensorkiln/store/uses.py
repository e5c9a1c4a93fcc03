"""Which recipes need which blobs. It changes inside writes, so a delete cannot race an upload."""

from collections.abc import Collection, Iterable
from contextlib import suppress

import sqlalchemy as sa

from tensorkiln.errors import Unavailable
from tensorkiln.store.blobs import Blobs
from tensorkiln.store.database import Database
from tensorkiln.store.schema import builds, portables, signatures, uses, versions


def record(connection: sa.Connection, recipe: str, blobs: Iterable[str]) -> None:
    known = connection.scalars(sa.select(uses.c.blob).where(uses.c.recipe == recipe))
    if new := set(blobs).difference(known):
        connection.execute(uses.insert(), [{"recipe": recipe, "blob": blob} for blob in new])


def release(connection: sa.Connection, recipes: Iterable[str]) -> set[str]:
    """Forget those of the recipes that no version has. Return the blobs that they held."""
    blobs: set[str] = set()
    for recipe in set(recipes):
        if not any(
            _exists(connection, table.c.recipe == recipe) for table in (versions, signatures)
        ):
            for table in (portables, builds):
                connection.execute(table.delete().filter_by(recipe=recipe))
            blobs.update(
                connection.scalars(uses.delete().filter_by(recipe=recipe).returning(uses.c.blob))
            )
    return blobs


def prune(connection: sa.Connection, recipe: str) -> set[str]:
    """Forget the blobs of a recipe's replaced engines, and return them."""
    named: set[str] = set()
    for version in connection.execute(versions.select().filter_by(recipe=recipe)):
        named.update((part["sha256"] for part in version.parts), (version.artefacts or {}).values())
    for table in (portables, builds):
        for record in connection.scalars(sa.select(table.c.document).filter_by(recipe=recipe)):
            named.update(record["files"].values(), record["artefacts"].values())
    stale = uses.delete().filter_by(recipe=recipe).where(uses.c.blob.not_in(named))
    return set(connection.scalars(stale.returning(uses.c.blob)))


def free(database: Database, blobs: Blobs, names: Collection[str]) -> None:
    """Remove those of the blobs that nothing needs.

    This is a write of its own: had the one before it failed to commit, its files would be gone.
    """
    if names:
        # A sweep frees what an outage leaves.
        with suppress(Unavailable):
            with database.write() as connection:
                unused = [name for name in names if not _exists(connection, uses.c.blob == name)]
                blobs.remove(connection, unused)
            blobs.purge()


def sweep(database: Database, blobs: Blobs) -> None:
    with database.write() as connection:
        wanted = set(connection.scalars(sa.select(uses.c.blob)))
        blobs.remove(connection, blobs.names(connection) - wanted)
    blobs.purge()


def _exists(connection: sa.Connection, where: sa.ColumnElement[bool]) -> bool:
    return bool(connection.scalar(sa.select(sa.exists().where(where))))
