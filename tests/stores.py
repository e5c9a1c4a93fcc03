"""Steps on a store, for tests that go below the API."""

from tensorkiln.documents import Options
from tensorkiln.store import schema
from tensorkiln.store.intake import intake


def upload(store, name="m", content=b"bytes", **options):
    with intake(store) as parts:
        parts.begin("model", "m")
        parts.write(content)
        return parts.commit(name, Options(**options))[0]


def let_pass(store, seconds):
    with store.database.write() as connection:
        ends = schema.jobs.c.lease_ends
        connection.execute(schema.jobs.update().values(lease_ends=ends - seconds))
