"""Blobs in S3. No transfer happens inside a write, and yet no delete can race an upload.

Each upload of a blob goes to a key of its own, which is never used again, so a delete that is
slow to arrive cannot hit a later upload of the same bytes. A row of `objects` follows each key:

    kept   expires
    no     in a day    on its way; if that never ends, it is garbage
    yes    never       the copy that is read
    yes    in an hour  replaced by a newer copy, but someone may still be reading it
    any    0           to be deleted, and then the row goes too

The bucket is never listed, so nothing that this database did not put there is ever deleted.
"""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import sqlalchemy as sa
from obstore.exceptions import BaseError, PermissionDeniedError
from obstore.store import S3Store

from tensorkiln.errors import KilnError, Unavailable
from tensorkiln.store.database import Database
from tensorkiln.store.outage import Outage
from tensorkiln.store.schema import objects

_SENDING_SECONDS, _REPLACED_SECONDS, _CONDEMNED = 24 * 3600, 3600, 0
_PURGE_BATCH = 500
_CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)


class Bucket:
    def __init__(self, url: str, database: Database) -> None:
        _require_credentials()
        self._database = database
        self._outage = Outage("the blob store")
        self._transfers = _client(url, silence=60, retries=3)
        self._probes = _client(url, silence=2, retries=1)

    def send(self, path: Path, sha256: str) -> str:
        """Upload a file under a new key, which is garbage unless it is then given to `keep`."""
        key, expires = f"{sha256}.{uuid.uuid4().hex}", self._database.now + _SENDING_SECONDS
        with self._reaching(key):
            with self._database.transaction() as connection:
                row = objects.insert().values(key=key, sha256=sha256, kept=False, expires=expires)
                connection.execute(row)
            with path.open("rb") as file:
                try:
                    self._transfers.put(key, file, max_concurrency=4)
                except FileNotFoundError as error:
                    raise BaseError(f"there is no such bucket: {error}") from None
        return key

    def read(self, sha256: str) -> Iterator[bytes]:
        """The blob's bytes, or `FileNotFoundError`."""
        with self._database.read() as connection:
            key = connection.scalar(sa.select(objects.c.key).where(_current(sha256)))
        if key is None:
            raise FileNotFoundError(sha256)
        with self._reaching(key):
            yield from self._transfers.get(key).stream(1 << 20)

    def keep(self, connection: sa.Connection, sha256: str, key: str) -> None:
        now = self._database.now
        replace = objects.update().where(_current(sha256))
        connection.execute(replace.values(expires=now + _REPLACED_SECONDS))
        sent = objects.update().where(objects.c.key == key, objects.c.expires > now)
        if not connection.execute(sent.values(kept=True, expires=None)).rowcount:
            raise Unavailable("the transfer to the blob store took too long; try again")

    def kept(self, connection: sa.Connection) -> set[str]:
        return set(connection.scalars(sa.select(objects.c.sha256).where(objects.c.kept)))

    def condemn(self, connection: sa.Connection, names: Iterable[str]) -> None:
        """Mark these blobs, and every copy that has expired, for `purge`."""
        condemn = objects.update().values(expires=_CONDEMNED)
        connection.execute(condemn.where(objects.c.expires < self._database.now))
        if rows := [{"name": name} for name in names]:
            named = objects.c.sha256 == sa.bindparam("name")
            connection.execute(condemn.where(objects.c.kept, named), rows)

    def purge(self) -> None:
        batch = sa.select(objects.c.key).where(objects.c.expires == _CONDEMNED).limit(_PURGE_BATCH)
        while True:
            with self._database.read() as connection:
                keys = list(connection.scalars(batch))
            if not keys:
                return
            with self._reaching(keys[0]):
                self._transfers.delete(keys)
            # A write, so that it cannot deadlock with `condemn`.
            with self._database.write() as connection:
                connection.execute(objects.delete().where(objects.c.key.in_(keys)))

    def is_foreign(self) -> bool:
        """It holds none of a sample of the objects that the catalog says it has."""
        sample = sa.select(objects.c.key).where(objects.c.expires.is_(None)).limit(3)
        with self._database.read() as connection:
            keys = list(connection.scalars(sample))
        for key in keys:
            with suppress(FileNotFoundError), self._reaching(key):
                self._probes.head(key)
                return False
        # Asked again, in case they were deleted meanwhile.
        with self._database.read() as connection:
            return connection.scalar(sample.where(objects.c.key.in_(keys))) is not None

    @contextmanager
    def _reaching(self, key: str) -> Iterator[None]:
        began = self._outage.begin_call()
        try:
            # A transfer is given a minute, but a store that has hung is found out in seconds.
            with suppress(FileNotFoundError, PermissionDeniedError):
                self._probes.head(key)
            yield
        except BaseError as error:
            raise self._outage.failed(began, str(error).partition("Debug source")[0]) from None
        self._outage.succeeded()


def _current(sha256: str) -> sa.ColumnElement[bool]:
    return (objects.c.sha256 == sha256) & objects.c.expires.is_(None)


def _client(url: str, *, silence: float, retries: int) -> S3Store:
    return S3Store.from_url(
        url,
        client_options={
            # Only an endpoint that the operator wrote with http:// is affected.
            "allow_http": True,
            "connect_timeout": timedelta(seconds=2),
            "read_timeout": timedelta(seconds=silence),
            "timeout": timedelta(seconds=_SENDING_SECONDS),
        },
        retry_config={
            "max_retries": retries,
            "retry_timeout": timedelta(seconds=silence),
            "backoff": {
                "init_backoff": timedelta(seconds=0.05),
                "max_backoff": timedelta(seconds=1),
                "base": 3,
            },
        },
    )


def _require_credentials() -> None:
    """AWS's own clients obey this variable. Ours would go on to ask the instance for keys."""
    disabled = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    if disabled and not any(map(os.environ.get, _CREDENTIALS)):
        raise KilnError("--blob-url needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
