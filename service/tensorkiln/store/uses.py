"""Which recipes need which blobs. These run inside a write, so a delete cannot race an upload."""

from collections.abc import Iterable

import sqlalchemy as sa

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


def unused(connection: sa.Connection, blobs: Iterable[str]) -> list[str]:
    return [blob for blob in blobs if not _exists(connection, uses.c.blob == blob)]


def _exists(connection: sa.Connection, where: sa.ColumnElement[bool]) -> bool:
    return bool(connection.scalar(sa.select(sa.exists().where(where))))
