"""Files named by their SHA-256, so that no client's string ever becomes a path."""

import sqlalchemy as sa

from tensorkiln.settings import WorkerSettings
from tensorkiln.store.blobs.base import Blobs, Damaged, Staged, names_of
from tensorkiln.store.blobs.local import LocalBlobs
from tensorkiln.store.database import Database

__all__ = ["Blobs", "Damaged", "Staged", "names_of", "open_blobs"]


def open_blobs(settings: WorkerSettings, database: Database) -> Blobs:
    folder = settings.data_dir.absolute()
    if settings.blob_url:
        # Imported late: the client costs time and memory that a server on a folder need not pay.
        from tensorkiln.store.blobs.bucket import Bucket
        from tensorkiln.store.blobs.cached import CachedBlobs

        return CachedBlobs(
            folder / "cache", Bucket(settings.blob_url, database), settings.cache_size
        )
    if settings.database_url:
        # A sweep removes what its catalog does not know, so each catalog has a folder of its own.
        name = sa.make_url(settings.database_url.get_secret_value()).database
        return LocalBlobs(folder / f"blobs-{name}")
    return LocalBlobs(folder / "blobs")
