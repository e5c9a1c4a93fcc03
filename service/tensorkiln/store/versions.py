"""A version as the catalog holds it, and the queries that read it."""

from collections.abc import Collection
from typing import Any, Self

import sqlalchemy as sa
from pydantic import BaseModel

from tensorkiln.documents import Build, Files, Options, Part, Portable, Problem, State, recipe_of
from tensorkiln.facade import Binding, Facade
from tensorkiln.report import Report
from tensorkiln.store.schema import builds, portables, signatures, versions

DEFAULT_SIGNATURE = "serving_default"


class _Upload(BaseModel):
    options: Options
    parts: list[Part]
    facade: Facade | None = None
    stamp: str | None = None

    @property
    def content(self) -> str:
        return content_of(self.parts)


class Draft(_Upload):
    """A version that has no number yet."""

    @property
    def recipe(self) -> str:
        return recipe_of(self.parts, self.options)


class Version(_Upload):
    name: str
    number: int
    state: State
    created_at: str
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
    extra: str | None = None
    """Set where this stands for a further signature of the version: that signature's name."""
    extras: dict[str, "Version"] = {}
    """The further signatures, each as a version of its own to the worker and the loader."""

    @property
    def settled(self) -> bool:
        return self.state in ("ready", "failed")

    @property
    def signature_name(self) -> str:
        found = self.portable.signature_name if self.portable else None
        return found or self.options.signature or DEFAULT_SIGNATURE

    def binding(self) -> Binding | None:
        """How a config.pbtxt changes what clients see of the compiled model, if there is one."""
        if self.facade is None or self.portable is None:
            return None
        by_position = self.portable.format in ("torchscript", "pt2")
        return Binding(self.facade, self.portable.signature, by_position=by_position)

    def artefact(self, name: str) -> str | None:
        """The blob of something that the compile wrote to be looked at, even if it then failed."""
        if self.state != "ready":
            return (self.artefacts or {}).get(name)
        holders = (holder.artefacts for holder in (self.build, self.portable) if holder)
        return next((artefacts[name] for artefacts in holders if name in artefacts), None)

    def for_signature(self, name: str) -> Self:
        """The same model, without the samples and options that speak of one signature's tensors."""
        parts = [part for part in self.parts if part.role == "model"]
        options = self.options.model_copy(update={"signature": name, "input": [], "output": []})
        own = {"parts": parts, "options": options, "recipe": recipe_of(parts, options)}
        return self.model_copy(update=own | {"extra": name, "extras": {}, "facade": None})


def content_of(parts: list[Part]) -> str:
    """Equal for the same bytes, whatever the options."""
    return recipe_of(parts, Options())


def is_version(name: str, number: int, table: sa.Table = versions) -> sa.ColumnElement[bool]:
    return (table.c.name == name) & (table.c.number == number)


def select_version(
    connection: sa.Connection,
    name: str,
    number: int | None,
    target: str | None = None,
    signature: str | None = None,
) -> Version | None:
    """With no number, the newest. With `signature`, that further signature of it."""
    this = versions.c.name == name if number is None else is_version(name, number)
    query = _with_engines(versions, target).where(this).order_by(versions.c.number.desc()).limit(1)
    if (row := connection.execute(query).mappings().first()) is None:
        return None
    version = _version_of(connection, row, target)
    return version if signature is None else version.extras[signature]


def select_histories(
    connection: sa.Connection, names: Collection[str], target: str | None
) -> dict[str, list[Version]]:
    """The versions of each name, oldest first."""
    query = _with_engines(versions, target).where(versions.c.name.in_(names))
    histories: dict[str, list[Version]] = {name: [] for name in names}
    for row in connection.execute(query.order_by(versions.c.number)).mappings().all():
        histories[row["name"]].append(_version_of(connection, row, target))
    return histories


def _version_of(connection: sa.Connection, row: sa.RowMapping, target: str | None) -> Version:
    version = Version.model_validate(row)
    if version.portable and version.portable.other_signatures:
        this = is_version(version.name, version.number, signatures)
        query = _with_engines(signatures, target).where(this).order_by(signatures.c.signature)
        for own in connection.execute(query).mappings():
            name = own["signature"]
            version.extras[name] = Version(**dict(version.for_signature(name)) | dict(own))
    return version


def _with_engines(table: sa.Table, target: str | None) -> sa.Select[Any]:
    built = (builds.c.recipe == table.c.recipe) & (builds.c.target == target)
    return (
        sa.select(table, portables.c.document.label("portable"), builds.c.document.label("build"))
        .outerjoin(portables, portables.c.recipe == table.c.recipe)
        .outerjoin(builds, built)
    )
