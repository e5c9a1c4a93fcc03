"""Stores, and steps on them, for tests that go below the API."""

import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tensorkiln.documents import Build, EngineInfo, Options, Portable, Problem
from tensorkiln.report import Report, Verification
from tensorkiln.settings import WorkerSettings
from tensorkiln.store import Store, schema
from tensorkiln.store.blobs import names_of
from tensorkiln.store.intake import intake
from tensorkiln.store.jobs import Claimant
from tensorkiln.store.migrate import migrate
from tensorkiln.store.outcomes import Failure
from tensorkiln.tensors import Signature

HERE = Claimant("here")
NO = Failure(Problem(error="no", code="invalid_model"))


class Site:
    """One store. Each handle on a shared one has a data folder of its own, as a replica does."""

    def __init__(self, folder, bucket, stack):
        self._folder, self.bucket, self._stack = folder, bucket, stack
        self._count = 0

    def settings(self, **more):
        self._count += bool(self.bucket)
        return WorkerSettings(data_dir=self._folder / str(self._count), **more)

    def open(self, **more):
        migrate(settings := self.settings(**more))
        store = Store(settings)
        self._stack.callback(store.database.close)
        return store

    def stored(self):
        if self.bucket:
            return sorted(each["path"].partition(".")[0] for each in self.bucket.list().collect())
        return sorted(path.name for path in (self._folder / "0" / "blobs").iterdir())

    def overwrite(self, content, replacement):
        if self.bucket:
            [key] = (e["path"] for e in self.bucket.list().collect() if sha(content) in e["path"])
            self.bucket.put(key, replacement)
        else:
            (path := self._folder / "0" / "blobs" / sha(content)).unlink()
            path.write_bytes(replacement)


def sha(content):
    return hashlib.sha256(content).hexdigest()


def publish(store, job, content=b"engine", error=0.0, **more):
    with store.blobs.scratch() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(content)
        files = [store.blobs.stage(path)]
        engine = EngineInfo(
            **dict.fromkeys(("runtime", "provider", "optimization", "batching_reason"), "any"),
            device="cpu",
            precision="fp32",
            batching=False,
        )
        proof = Verification(reference="onnx", inputs="generated", cases=1, error=error)
        report, signature = Report(verification=proof), Signature(inputs=(), outputs=())
        build = Build(engine=engine, report=report, files=names_of(files), **more)
        portable = Portable(format="onnx", runtime="any", signature=signature, precision="fp32")
        return store.jobs.publish(job, portable, build, files)


def at_once(*calls):
    gate = threading.Barrier(len(calls))
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: (gate.wait(), call())[1], calls))


def upload(store, name="m", content=b"bytes", **options):
    with intake(store) as parts:
        parts.begin("model", "m")
        parts.write(content)
        return parts.commit(name, Options(**options))[0]


def let_pass(store, seconds):
    with store.database.write() as connection:
        ends = schema.jobs.c.lease_ends
        connection.execute(schema.jobs.update().values(lease_ends=ends - seconds))
