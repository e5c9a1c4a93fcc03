"""Adding and removing versions, as steps of a write. The caller judges whether it may."""

from dataclasses import dataclass
from datetime import UTC, datetime

import sqlalchemy as sa

from tensorkiln.documents import Options, Part, recipe_of
from tensorkiln.facade import Facade
from tensorkiln.store import uses
from tensorkiln.store.schema import jobs, models, retired, signatures, versions
from tensorkiln.store.versions import content_of, is_version


@dataclass(frozen=True)
class Draft:
    """A version that has no number yet."""

    options: Options
    parts: list[Part]
    facade: Facade | None = None
    stamp: str | None = None


def update_model(connection: sa.Connection, name: str, **values: object) -> None:
    if not connection.execute(models.update().filter_by(name=name).values(values)).rowcount:
        connection.execute(
            models.insert().values({"name": name, "last_number": 0, "revision": 0} | values)
        )


def next_number(connection: sa.Connection, name: str) -> int:
    return (connection.scalar(sa.select(models.c.last_number).filter_by(name=name)) or 0) + 1


def insert_version(connection: sa.Connection, name: str, number: int, draft: Draft) -> None:
    """With its compile job, so that neither can exist without the other."""
    recipe = recipe_of(draft.parts, draft.options)
    update_model(connection, name, last_number=max(number, next_number(connection, name) - 1))
    connection.execute(retired.delete().where(is_version(name, number, retired)))
    connection.execute(
        versions.insert().values(
            name=name,
            number=number,
            state="queued",
            created_at=datetime.now(UTC).isoformat(),
            options=draft.options.model_dump(),
            parts=[part.model_dump() for part in draft.parts],
            recipe=recipe,
            cached=False,
            stamp=draft.stamp,
            facade=draft.facade.model_dump(mode="json") if draft.facade else None,
        )
    )
    connection.execute(jobs.insert().values(name=name, number=number, lease_ends=0, attempts=0))
    uses.record(connection, recipe, (part.sha256 for part in draft.parts))


def remove_version(connection: sa.Connection, name: str, number: int) -> set[str]:
    """Return the blobs that may now be unused, for `uses.free` once this has committed."""
    extras = sa.select(signatures.c.recipe).where(is_version(name, number, signatures))
    recipes = list(connection.scalars(extras))
    removal = versions.delete().where(is_version(name, number))
    row = connection.execute(removal.returning(versions)).one()
    if row.state == "ready":
        content = content_of([Part(**part) for part in row.parts])
        connection.execute(retired.insert().values(name=name, number=number, content=content))
    if not connection.execute(sa.select(versions.c.number).filter_by(name=name).limit(1)).first():
        update_model(connection, name, owner=None, unloaded=False, notes=None)
    return uses.release(connection, [row.recipe, *recipes])
