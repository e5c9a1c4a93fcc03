"""The compile queue. A worker holds a job under a lease, and only the holder can finish it.

A job is free once `lease_ends` has passed on the database's clock, so that column also puts off a
job that nobody holds.
"""

import uuid
from dataclasses import asdict, dataclass

import sqlalchemy as sa

from tensorkiln.documents import Build, Portable
from tensorkiln.store import outcomes, uses
from tensorkiln.store.blobs import Blobs, Staged
from tensorkiln.store.database import Database
from tensorkiln.store.schema import builds, gpu_workers, jobs, models, signatures, versions
from tensorkiln.store.versions import Version, is_version, select_version

LEASE_SECONDS = 10.0
# How long a replica leaves a job for its target to the workers, before it builds that itself.
REPLICA_WAIT_SECONDS = 3.0
# Before each try at a thorough build. The last one repeats.
THOROUGH_DELAYS = (5.0, 60.0, 240.0, 960.0, 3600.0)
FORSAKEN_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Claimant:
    target: str
    gpu: bool = False
    replica: bool = False
    """It takes no uploads, and builds only the engines that no worker has built for it."""


@dataclass(frozen=True)
class Job:
    id: int
    lease: str
    claimant: Claimant
    attempts: int
    thorough: bool
    """It seeks a quicker engine for a version that has one, and gives way to all other jobs."""
    postponed: int
    version: Version

    @property
    def is_rebuild(self) -> bool:
        return self.version.state == "ready"

    def __str__(self) -> str:
        version = self.version
        signature = "" if version.extra is None else f" (signature {version.extra!r})"
        return f"{version.name} version {version.number}{signature}"


@dataclass(frozen=True)
class _Rebuild:
    """The columns that tell one rebuild from another."""

    name: str
    number: int
    signature: str | None
    target: str
    thorough: bool = False


class Jobs:
    def __init__(self, database: Database, blobs: Blobs) -> None:
        self._database = database
        self._blobs = blobs

    def claim(self, claimant: Claimant) -> Job | None:
        """Take the most urgent job that nobody holds and that this claimant can do."""
        # An idle worker only reads.
        if not self._exists(self._free_for(claimant)):
            return None
        lease = uuid.uuid4().hex
        first = sa.select(jobs.c.id).where(self._free_for(claimant))
        first = first.order_by(jobs.c.thorough, jobs.c.id).limit(1)
        take = jobs.update().where(
            jobs.c.id == first.with_for_update(skip_locked=True).correlate(None).scalar_subquery()
        )
        take = take.values(lease=lease, lease_ends=self._lease_end(), attempts=jobs.c.attempts + 1)
        with self._database.transaction() as connection:
            row = connection.execute(take.returning(jobs)).first()
        if row is None:
            return None
        queued = is_version(row.name, row.number) & (versions.c.state == "queued")
        with self._database.write() as connection:
            connection.execute(versions.update().where(queued).values(state="compiling"))
            version = select_version(
                connection, row.name, row.number, claimant.target, row.signature
            )
        if version is None:
            return None
        return Job(row.id, lease, claimant, row.attempts, row.thorough, row.postponed, version)

    def urgent_waits(self, claimant: Claimant) -> bool:
        return self._exists(self._free_for(claimant) & ~jobs.c.thorough)

    def offer_gpu(self, target: str) -> None:
        """For the length of a lease, workers without a GPU pass over uploads that need one."""
        with self._database.write() as connection:
            connection.execute(gpu_workers.delete().filter_by(target=target))
            connection.execute(gpu_workers.insert().values(target=target, seen=self._database.now))

    def renew(self, job: Job) -> bool:
        """False when the job has gone to another worker, or its version was deleted.

        A lease that lapsed, as in an outage of the database, is revived if nobody has taken over.
        """
        with self._database.transaction() as connection:
            renewal = jobs.update().where(_is(job)).values(lease_ends=self._lease_end())
            return bool(connection.execute(renewal).rowcount)

    def report(self, job: Job, stage: str | None) -> None:
        """Say how far a first compile has got."""
        this = is_version(job.version.name, job.version.number) & (versions.c.state == "compiling")
        with self._database.write() as connection:
            still_held = sa.exists().where(self._held(job))
            connection.execute(versions.update().where(this, still_held).values(stage=stage))

    def release(self, job: Job) -> None:
        """Hand a job back without counting the attempt."""
        self._hand_back(job, THOROUGH_DELAYS[0] if job.thorough else 0, job.postponed)

    def postpone(self, job: Job) -> None:
        """Hand back a thorough job that came to no firm result, for longer each time."""
        count = min(job.postponed + 1, len(THOROUGH_DELAYS) - 1)
        self._hand_back(job, THOROUGH_DELAYS[count], count)

    def publish(
        self, job: Job, portable: Portable | None, build: Build, files: list[Staged]
    ) -> bool:
        """With no `portable`, the stored one stays. False if the lease is no longer held."""
        version = job.version
        with self._database.change(outcomes.sharing(version.recipe)) as connection:
            if not self._finish(connection, job):
                return False
            self._blobs.keep(connection, files)
            outcomes.built(connection, version, job.claimant.target, portable, build)
            if build.provisional:
                self._queue_thorough(connection, job)
            replaced = uses.prune(connection, version.recipe)
        uses.free(self._database, self._blobs, replaced)
        return True

    def reuse(self, job: Job, portable: Portable, build: Build) -> None:
        """Finish with the engine that the cache holds."""
        with self._database.change(models.c.name == job.version.name) as connection:
            if self._finish(connection, job) and not job.is_rebuild:
                outcomes.succeeded(connection, job.version, portable, cached=True)
                if build.provisional:
                    self._queue_thorough(connection, job)

    def fail(self, job: Job, failure: outcomes.Failure) -> None:
        with self._database.change(models.c.name == job.version.name) as connection:
            # A failed rebuild never demotes a version: what it has keeps serving.
            if self._finish(connection, job) and not job.is_rebuild:
                self._blobs.keep(connection, failure.artefacts)
                outcomes.failed(connection, job.version, failure)

    def rebuild(self, version: Version, target: str) -> None:
        """Forget the engine that `version` names for this target, and queue a job to make it."""
        with self._database.change(outcomes.sharing(version.recipe)) as connection:
            now = select_version(connection, version.name, version.number, target, version.extra)
            # Any other was published since the caller looked, and may well be sound.
            if now and now.build in (None, version.build):
                connection.execute(builds.delete().filter_by(recipe=version.recipe, target=target))
                self._queue(connection, _Rebuild(now.name, now.number, now.extra, target), 0)

    def sweep(self) -> None:
        """Drop the rebuilds for machines that have gone. One that returns asks again."""
        untaken = jobs.c.lease_ends < self._database.now - FORSAKEN_SECONDS
        with self._database.write() as connection:
            connection.execute(jobs.delete().where(jobs.c.target.is_not(None), untaken))

    def resume_tuning(self, target: str) -> None:
        """Queue a thorough job for each provisional engine that has lost its own.

        One is lost when it fails, or with the version that shared the engine. It waits the longest
        delay, in case it is what made the worker start again.
        """
        provisional = sa.select(builds.c.recipe).filter_by(target=target)
        provisional = provisional.where(builds.c.document["provisional"].as_boolean())
        users = sa.union_all(
            *(
                sa.select(table.c.name, table.c.number, signature)
                .filter_by(state="ready")
                .where(table.c.recipe.in_(provisional))
                for table, signature in (
                    (signatures, signatures.c.signature),
                    (versions, sa.null()),
                )
            )
        )
        with self._database.write() as connection:
            for name, number, signature in connection.execute(users).all():
                job = _Rebuild(name, number, signature, target, thorough=True)
                self._queue(connection, job, THOROUGH_DELAYS[-1])

    def _free_for(self, claimant: Claimant) -> sa.ColumnElement[bool]:
        now, own = self._database.now, jobs.c.target == claimant.target
        if claimant.replica:
            return own & (jobs.c.lease_ends <= now - REPLICA_WAIT_SECONDS)
        upload: sa.ColumnElement[bool] = jobs.c.target.is_(None)
        if not claimant.gpu:
            # With no such worker anywhere, it is taken all the same, to be failed with the reason.
            gpu_at_hand = sa.exists().where(gpu_workers.c.seen > now - LEASE_SECONDS)
            needs_gpu = sa.exists().where(
                versions.c.name == jobs.c.name,
                versions.c.number == jobs.c.number,
                versions.c.options["device"].as_string().startswith("cuda"),
            )
            upload &= ~(gpu_at_hand & needs_gpu)
        return (own | upload) & (jobs.c.lease_ends <= now)

    def _exists(self, where: sa.ColumnElement[bool]) -> bool:
        with self._database.read() as connection:
            return connection.scalar(sa.select(jobs.c.id).where(where).limit(1)) is not None

    def _queue_thorough(self, connection: sa.Connection, after: Job) -> None:
        version, target = after.version, after.claimant.target
        rebuild = _Rebuild(version.name, version.number, version.extra, target, thorough=True)
        self._queue(connection, rebuild, THOROUGH_DELAYS[0])

    def _queue(self, connection: sa.Connection, rebuild: _Rebuild, delay: float) -> None:
        """Unless it is queued already."""
        if not connection.execute(jobs.select().filter_by(**asdict(rebuild))).first():
            start = self._database.now + delay
            connection.execute(
                jobs.insert().values(**asdict(rebuild), lease_ends=start, attempts=0)
            )

    def _hand_back(self, job: Job, seconds: float, postponed: int) -> None:
        free = {"lease": None, "lease_ends": self._database.now + seconds}
        counts = {"attempts": job.attempts - 1, "postponed": postponed}
        with self._database.change(sa.false()) as connection:
            connection.execute(jobs.update().where(_is(job)).values(free | counts))

    def _finish(self, connection: sa.Connection, job: Job) -> bool:
        return bool(connection.execute(jobs.delete().where(self._held(job))).rowcount)

    def _held(self, job: Job) -> sa.ColumnElement[bool]:
        return _is(job) & (jobs.c.lease_ends > self._database.now)

    def _lease_end(self) -> sa.ColumnElement[float]:
        return self._database.now + LEASE_SECONDS


def _is(job: Job) -> sa.ColumnElement[bool]:
    """The lease alone would tell, but only the id has an index."""
    return (jobs.c.id == job.id) & (jobs.c.lease == job.lease)
