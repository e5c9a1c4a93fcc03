"""Everything that outlives a process: a catalog, a queue of jobs and content-addressed blobs."""

from tensorkiln.settings import WorkerSettings
from tensorkiln.store import uses
from tensorkiln.store.blobs import open_blobs
from tensorkiln.store.catalog import Catalog
from tensorkiln.store.database import Database
from tensorkiln.store.jobs import Jobs
from tensorkiln.store.mirror import Mirror


class Store:
    """One process's handle on a store that `migrate` has prepared."""

    def __init__(self, settings: WorkerSettings) -> None:
        self.database = Database(settings)
        self.bell = self.database.bell
        self.blobs = open_blobs(settings, self.database)
        self.catalog = Catalog(self.database, self.blobs)
        self.mirror = Mirror(self.database, self.blobs)
        self.jobs = Jobs(self.database, self.blobs)

    def sweep(self) -> None:
        """Free what crashes, and machines that have gone, left behind."""
        uses.sweep(self.database, self.blobs)
        self.jobs.sweep()
