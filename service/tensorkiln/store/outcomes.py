"""What the end of a job does to its version. These run in the write that takes the job away.

A version turns ready only when all its signatures have settled, so that it never takes over from
its predecessor with some of them still missing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from tensorkiln.documents import Build, Portable, Problem
from tensorkiln.report import Report
from tensorkiln.store import uses
from tensorkiln.store.blobs import Staged, names_of
from tensorkiln.store.schema import builds, jobs, models, portables, signatures, versions
from tensorkiln.store.versions import Version, is_version


@dataclass(frozen=True)
class Failure:
    """Why a compile failed, and what it had found out by then."""

    problem: Problem
    format: str | None = None
    report: Report | None = None
    artefacts: Sequence[Staged] = ()


def sharing(recipe: str) -> sa.ColumnElement[bool]:
    """The models that an engine of this recipe serves."""
    users = (sa.select(table.c.name).filter_by(recipe=recipe) for table in (versions, signatures))
    return models.c.name.in_(sa.union(*users))


def built(
    connection: sa.Connection,
    version: Version,
    target: str,
    portable: Portable | None,
    build: Build,
) -> None:
    """With no `portable`, the stored one stays."""
    stored = connection.scalar(sa.select(portables.c.document).filter_by(recipe=version.recipe))
    if portable is None:
        portable = Portable.model_validate(stored)
    else:
        # A rebuild is no reason to trust an engine that has crashed the server.
        portable.quarantine = Portable.model_validate(stored).quarantine if stored else None
        _put(connection, portables, portable, recipe=version.recipe)
    _put(connection, builds, build, recipe=version.recipe, target=target)
    succeeded(connection, version, portable, cached=False)


def failed(connection: sa.Connection, version: Version, failure: Failure) -> None:
    artefacts, error = names_of(failure.artefacts), failure.problem.model_dump()
    uses.record(connection, version.recipe, artefacts.values())
    if version.extra is not None:
        _settle_extra(connection, version, state="failed", error=error)
        return
    if version.format is not None:
        # It has compiled, and waits only for its other signatures: this was a rebuild.
        return
    _update(
        connection,
        version,
        state="failed",
        format=failure.format,
        error=error,
        report=failure.report.model_dump() if failure.report else None,
        artefacts=artefacts,
    )


def succeeded(
    connection: sa.Connection, version: Version, portable: Portable, *, cached: bool
) -> None:
    if version.extra is not None:
        _settle_extra(connection, version, state="ready")
        return
    _update(connection, version, format=portable.format, cached=cached)
    this = is_version(version.name, version.number, signatures)
    known = set(connection.scalars(sa.select(signatures.c.signature).where(this)))
    for name in portable.other_signatures:
        if name not in known:
            _queue_extra(connection, version.for_signature(name))
    _ready_if_complete(connection, version)


def _queue_extra(connection: sa.Connection, extra: Version) -> None:
    key = {"name": extra.name, "number": extra.number, "signature": extra.extra}
    connection.execute(signatures.insert().values(**key, state="queued", recipe=extra.recipe))
    connection.execute(jobs.insert().values(**key, lease_ends=0, attempts=0))


def _settle_extra(connection: sa.Connection, extra: Version, **outcome: object) -> None:
    this = is_version(extra.name, extra.number, signatures)
    connection.execute(
        signatures.update().where(this).filter_by(signature=extra.extra).values(outcome)
    )
    _ready_if_complete(connection, extra)


def _ready_if_complete(connection: sa.Connection, version: Version) -> None:
    this = is_version(version.name, version.number, signatures)
    if not connection.execute(signatures.select().where(this).filter_by(state="queued")).first():
        _update(connection, version, state="ready")


def _update(connection: sa.Connection, version: Version, **values: object) -> None:
    this = is_version(version.name, version.number)
    connection.execute(versions.update().where(this).values(stage=None, **values))


def _put(connection: sa.Connection, table: sa.Table, record: Portable | Build, **key: str) -> None:
    connection.execute(table.delete().filter_by(**key))
    connection.execute(table.insert().values(**key, document=record.model_dump(mode="json")))
    uses.record(connection, key["recipe"], [*record.files.values(), *record.artefacts.values()])
