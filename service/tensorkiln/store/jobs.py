"""The compile queue. A worker holds a job under a lease, and only the holder can finish it."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from tensorkiln.documents import Build, Portable, Problem
from tensorkiln.report import Report
from tensorkiln.store import outcomes
from tensorkiln.store.blobs import Blobs, Staged, names_of
from tensorkiln.store.database import Database
from tensorkiln.store.schema import builds, jobs, models, versions
from tensorkiln.store.versions import Version, is_version, select_versions

LEASE_SECONDS = 10.0


@dataclass(frozen=True)
class Job:
    lease: str
    target: str
    attempts: int
    version: Version


class Jobs:
    def __init__(self, database: Database, blobs: Blobs) -> None:
        self._database = database
        self._blobs = blobs

    def claim(self, target: str) -> Job | None:
        """Take the oldest job that nobody holds and that this target can do."""
        suits = jobs.c.target.is_(None) | (jobs.c.target == target)
        while True:
            free = jobs.c.lease_ends < time.time()
            # An idle worker only reads.
            with self._database.read() as connection:
                query = jobs.select().where(free, suits).order_by(jobs.c.id).limit(1)
                row = connection.execute(query).first()
            if row is None:
                return None
            lease, attempts = uuid.uuid4().hex, row.attempts + 1
            unchanged = sa.and_(
                *(column == value for column, value in zip(jobs.c, row, strict=True))
            )
            take = jobs.update().where(unchanged)
            take = take.values(lease=lease, lease_ends=_lease_end(), attempts=attempts)
            this = is_version(row.name, row.number)
            with self._database.write() as connection:
                if connection.execute(take).rowcount:
                    queued = versions.update().where(this, versions.c.state == "queued")
                    connection.execute(queued.values(state="compiling"))
                    found = select_versions(connection, target, this, signature=row.signature)
                    return Job(lease, target, attempts, *found)

    def renew(self, job: Job, stage: str | None = None) -> bool:
        """False when the job has gone to another worker, or its version was deleted."""
        with self._database.write() as connection:
            renewal = jobs.update().where(_held(job)).values(lease_ends=_lease_end())
            if not connection.execute(renewal).rowcount:
                return False
            this = is_version(job.version.name, job.version.number)
            connection.execute(versions.update().where(this).values(stage=stage))
            return True

    def release(self, job: Job) -> None:
        """Hand a job back without counting the attempt."""
        with self._database.change(models.c.name == job.version.name) as connection:
            release = jobs.update().where(_held(job))
            connection.execute(release.values(lease=None, lease_ends=0, attempts=job.attempts - 1))

    def publish(self, job: Job, portable: Portable, build: Build, files: list[Staged]) -> None:
        recipe = job.version.recipe
        with self._database.change(outcomes.sharing(recipe)) as connection:
            if _finish(connection, job):
                self._blobs.keep(files)
                outcomes.built(connection, job.version, job.target, portable, build)

    def reuse(self, job: Job, portable: Portable) -> None:
        """Finish with the engine that the cache holds."""
        with self._database.change(models.c.name == job.version.name) as connection:
            if _finish(connection, job):
                outcomes.reused(connection, job.version, portable)

    def fail(
        self,
        job: Job,
        problem: Problem,
        format: str | None = None,
        report: Report | None = None,
        artefacts: Sequence[Staged] = (),
    ) -> None:
        with self._database.change(models.c.name == job.version.name) as connection:
            # A failed rebuild never demotes a version: its portable form keeps serving.
            if _finish(connection, job) and job.version.state != "ready":
                self._blobs.keep(artefacts)
                outcomes.failed(
                    connection, job.version, problem, format, report, names_of(artefacts)
                )

    def rebuild(self, version: Version, target: str) -> None:
        """Forget the version's engine for this target, and queue a job to make it anew."""
        key = (builds.c.recipe == version.recipe) & (builds.c.target == target)
        job = {
            "name": version.name,
            "number": version.number,
            "target": target,
            "signature": version.extra,
        }
        with self._database.change(outcomes.sharing(version.recipe)) as connection:
            connection.execute(builds.delete().where(key))
            exists = connection.execute(
                versions.select().where(is_version(version.name, version.number))
            ).first()
            if exists and not connection.execute(jobs.select().filter_by(**job)).first():
                connection.execute(jobs.insert().values(**job, lease_ends=0, attempts=0))


def _lease_end() -> float:
    return time.time() + LEASE_SECONDS


def _held(job: Job) -> sa.ColumnElement[bool]:
    return jobs.c.lease == job.lease


def _finish(connection: sa.Connection, job: Job) -> bool:
    return bool(connection.execute(jobs.delete().where(_held(job))).rowcount)
