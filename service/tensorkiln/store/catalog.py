"""Models and their versions."""

from datetime import UTC, datetime

import sqlalchemy as sa
from pydantic import BaseModel

from tensorkiln.documents import Build, Files, Options, Part, Portable, Problem, State, recipe_of
from tensorkiln.errors import NotFound
from tensorkiln.report import Report
from tensorkiln.store.blobs import Blobs, Staged
from tensorkiln.store.database import Database
from tensorkiln.store.schema import builds, jobs, models, portables, versions


class Version(BaseModel):
    name: str
    number: int
    state: State
    created_at: str
    options: Options
    parts: list[Part]
    recipe: str
    format: str | None
    cached: bool
    stage: str | None
    error: Problem | None
    report: Report | None
    artefacts: Files | None
    portable: Portable | None
    build: Build | None
    """The engine for the target that was asked about."""

    @property
    def settled(self) -> bool:
        return self.state in ("ready", "failed")

    def artefact(self, name: str) -> str | None:
        """The blob of something that the compile wrote to be looked at, even if it then failed."""
        if self.state != "ready":
            return (self.artefacts or {}).get(name)
        holders = (holder.artefacts for holder in (self.build, self.portable) if holder)
        return next((artefacts[name] for artefacts in holders if name in artefacts), None)


def is_version(name: str, number: int) -> sa.ColumnElement[bool]:
    return (versions.c.name == name) & (versions.c.number == number)


def select_versions(
    connection: sa.Connection, target: str, *where: sa.ColumnElement[bool], limit: int | None = None
) -> list[Version]:
    """Newest first."""
    built = (builds.c.recipe == versions.c.recipe) & (builds.c.target == target)
    query = (
        sa.select(
            versions, portables.c.document.label("portable"), builds.c.document.label("build")
        )
        .outerjoin(portables, portables.c.recipe == versions.c.recipe)
        .outerjoin(builds, built)
        .where(*where)
        .order_by(versions.c.number.desc())
        .limit(limit)
    )
    return [Version.model_validate(row) for row in connection.execute(query).mappings()]


class Catalog:
    def __init__(self, database: Database, blobs: Blobs) -> None:
        self._database = database
        self._blobs = blobs

    def add(
        self, name: str, options: Options, parts: list[Part], files: list[Staged]
    ) -> tuple[int, bool]:
        """Store an upload with its compile job. Return its number, and whether that is new."""
        recipe = recipe_of(parts, options)
        with self._database.change(models.c.name == name) as connection:
            self._blobs.keep(files)
            for newest in select_versions(connection, "", versions.c.name == name, limit=1):
                if newest.state != "failed" and (newest.recipe, newest.options) == (
                    recipe,
                    options,
                ):
                    return newest.number, False
            number = _next_number(connection, name)
            connection.execute(
                versions.insert().values(
                    name=name,
                    number=number,
                    state="queued",
                    created_at=datetime.now(UTC).isoformat(),
                    options=options.model_dump(),
                    parts=[part.model_dump() for part in parts],
                    recipe=recipe,
                    cached=False,
                )
            )
            connection.execute(
                jobs.insert().values(name=name, number=number, lease_ends=0, attempts=0)
            )
        return number, True

    def version(self, name: str, number: int | None, target: str) -> Version:
        """With no number, the newest in any state."""
        with self._database.read() as connection:
            found = select_versions(connection, target, _selected(name, number), limit=1)
        if not found:
            raise _not_found(name, number)
        return found[0]

    def default(self, name: str, target: str) -> Version:
        """The newest promoted version that is ready; failing that, the newest promoted at all."""
        promoted = (versions.c.name == name) & versions.c.options["promote"].as_boolean()
        with self._database.read() as connection:
            for choice in (promoted & (versions.c.state == "ready"), promoted):
                if found := select_versions(connection, target, choice, limit=1):
                    return found[0]
        number = self.version(name, None, target).number
        raise NotFound(
            f"model {name!r} has no promoted version; ask for one by number, as in "
            f"/v2/models/{name}/versions/{number}"
        )

    def history(self, name: str, target: str) -> list[Version]:
        """Every version of a model, oldest first."""
        with self._database.read() as connection:
            return select_versions(connection, target, versions.c.name == name)[::-1]

    def ready_numbers(self, name: str) -> list[int]:
        ready = (versions.c.name == name) & (versions.c.state == "ready")
        with self._database.read() as connection:
            return sorted(connection.scalars(sa.select(versions.c.number).where(ready)))

    def names(self, after: str, limit: int) -> list[str]:
        name = versions.c.name
        query = sa.select(name).distinct().where(name > after).order_by(name).limit(limit)
        with self._database.read() as connection:
            return list(connection.scalars(query))

    def changed_since(self, revision: int) -> dict[str, int]:
        """The revision of each model that has changed."""
        query = sa.select(models.c.name, models.c.revision).where(models.c.revision > revision)
        with self._database.read() as connection:
            return {row.name: row.revision for row in connection.execute(query)}

    def delete(self, name: str, number: int | None) -> list[int]:
        """With no number, every version. Return the numbers that went."""
        query = versions.delete().where(_selected(name, number)).returning(versions.c.number)
        with self._database.change(models.c.name == name) as connection:
            numbers = sorted(connection.scalars(query))
        if not numbers:
            raise _not_found(name, number)
        self.sweep()
        return numbers

    def sweep(self) -> None:
        """Free whatever no version needs."""
        with self._database.write() as connection:
            uploads = connection.scalars(sa.select(versions.c.parts))
            wanted = {part["sha256"] for parts in uploads for part in parts}
            listings = list(connection.scalars(sa.select(versions.c.artefacts)))
            for table in (portables, builds):
                orphan = table.c.recipe.not_in(sa.select(versions.c.recipe))
                connection.execute(table.delete().where(orphan))
                for key in ("files", "artefacts"):
                    listings += connection.scalars(sa.select(table.c.document[key]))
            wanted.update(blob for files in listings if files for blob in files.values())
            self._blobs.sweep(wanted)


def _next_number(connection: sa.Connection, name: str) -> int:
    bump = models.update().where(models.c.name == name).values(last_number=models.c.last_number + 1)
    number: int | None = connection.scalar(bump.returning(models.c.last_number))
    if number is None:
        connection.execute(models.insert().values(name=name, last_number=1, revision=0))
    return number or 1


def _selected(name: str, number: int | None) -> sa.ColumnElement[bool]:
    return versions.c.name == name if number is None else is_version(name, number)


def _not_found(name: str, number: int | None) -> NotFound:
    what = f"model {name!r}" if number is None else f"version {number} of model {name!r}"
    return NotFound(f"there is no {what}; GET /v2/models lists what there is")
