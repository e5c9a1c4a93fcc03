"""Everything that outlives a process: a SQLite catalog and content-addressed blobs."""

from pathlib import Path

from tensorkiln.store.bell import Bell
from tensorkiln.store.blobs import Blobs
from tensorkiln.store.catalog import Catalog
from tensorkiln.store.database import Database
from tensorkiln.store.jobs import Jobs


class Store:
    """One process's handle on a data folder that `migrate` has prepared."""

    def __init__(self, folder: Path) -> None:
        self.bell = Bell(folder / "bells")
        database = Database(folder, self.bell)
        with database.write():
            self.blobs = Blobs(folder)
        self.catalog = Catalog(database, self.blobs)
        self.jobs = Jobs(database, self.blobs)
