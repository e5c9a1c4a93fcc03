"""Kills a server's processes at seeded moments, and checks what is left: `make chaos`.

A seed fixes what is uploaded or deleted, who is killed, in which phase and how far into it.
"""

import argparse
import hashlib
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
import onnx
import psutil
import sqlalchemy as sa

from tensorkiln.compiler.job import ENTRY
from tensorkiln.documents import MODEL_FILE
from tensorkiln.runtimes.target import Target
from tensorkiln.settings import WorkerSettings
from tensorkiln.store import Store, outcomes, schema
from tests.networks import model
from tests.server import Served, Server, wait_for

VICTIMS = {
    "upload": ("api", "api", "worker"),
    "compile": ("child", "child", "zygote", "worker", "api"),
    "publish": ("worker", "worker", "api"),
    "delete": ("api", "api", "worker"),
    # A thorough job replaces a provisional engine, and may have to give way to an upload.
    "rebuild": ("child", "zygote", "worker", "worker", "api"),
}
PHASES = tuple(VICTIMS)
# The supervisor waits longer each time that a process dies young, so it is replaced now and then.
KILLS_A_LIFE = 8
ROWS, PIECES = 1 << 18, 8
PROBE = {"id": np.int64([0, ROWS // 2, ROWS - 1])}


def table_of(mark):
    """A megabyte of weights, from whose ends and middle the answer is read."""
    table = np.arange(ROWS, dtype=np.float32) + mark
    graph = "(int64[N] id) => (float[N] y) { y = Gather(table, id) }"
    return model(graph, table=table).SerializeToString()


def children_of(pid):
    """psutil would scan every process, which takes longer than a small compile."""
    with suppress(OSError):
        files = Path(f"/proc/{pid}/task").glob("*/children")
        return [int(word) for file in files for word in file.read_text().split()]
    return []


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


class Ledger:
    """What the server has been sent, and what it has promised."""

    def __init__(self):
        self.marks = {}
        """By SHA-256."""
        self.kept = {}
        """The SHA-256 of each acknowledged (name, version)."""
        self.deleted = set()


class Chaos:
    def __init__(self, folder):
        self.folder, self.ledger, self.kills = folder, Ledger(), Counter()
        self.server = Server(folder)
        self.store = Store(WorkerSettings(data_dir=self.server.data_dir))
        self.target = Target.here().id
        self.past_logs = ""

    def run(self, seeds):
        try:
            for count, seed in enumerate(seeds, 1):
                self.strike(seed)
                self.audit()
                if count % KILLS_A_LIFE == 0:
                    self.replace_the_supervisor()
            self.audit_at_rest()
        finally:
            self.store.database.close()
            self.end(self.server.stop)

    def strike(self, seed):
        rng = random.Random(seed)
        phase = PHASES[seed % len(PHASES)]
        victim = rng.choice(VICTIMS[phase])
        while not self.try_to_strike(phase, victim, rng):
            pass
        self.kills[phase, victim] += 1

    def try_to_strike(self, phase, victim, rng):
        """False if the moment had passed, as when a child ended before its time had come."""
        family = wait_for(self.family)
        with ThreadPoolExecutor(1) as pool:
            if not (request := getattr(self, f"enter_{phase}")(rng, pool, family)):
                return False
            time.sleep(rng.uniform(0, 0.015))
            struck = victim in family and not is_gone(family[victim])
            if struck:
                with suppress(psutil.NoSuchProcess):
                    family[victim].kill()
            request.result()
        if struck:
            doomed = {"worker": ("zygote", "child"), "zygote": ("child",)}.get(victim, ())
            wait_for(lambda: all(is_gone(family[k]) for k in (victim, *doomed) if k in family))
        return struck

    # Each returns once its phase has begun, with the request that is under way, or else None.

    def enter_upload(self, rng, pool, family):
        name, fresh = _fresh(rng)
        # Often the bytes of another version, which then share files and an engine.
        mark, piece = rng.choice([fresh, 0]), rng.choice([rng.randrange(PIECES), PIECES])
        due = threading.Event()
        request = pool.submit(self.upload, name, mark, lambda i: i == piece and due.set())
        request.add_done_callback(lambda _: due.set())
        due.wait()
        return request

    def enter_compile(self, rng, pool, family):
        request = pool.submit(self.upload, *_fresh(rng))
        return request if _await_child(family, rng, to_end=False) else None

    def enter_publish(self, rng, pool, family):
        request = pool.submit(self.upload, *_fresh(rng))
        return request if _await_child(family, rng, to_end=True) else None

    def enter_delete(self, rng, pool, family):
        if not self.ledger.kept:
            self.upload(*_fresh(rng))
        return pool.submit(self.delete, rng.choice(sorted(self.ledger.kept)))

    def enter_rebuild(self, rng, pool, family):
        name, mark = _fresh(rng)
        self.upload(name, mark)
        number = self.store.catalog.version(name, None).number
        wait_for(lambda: self.store.catalog.version(name, number).settled)
        self.make_provisional(name, number)
        if not _soon(lambda: self.jobs(schema.jobs.c.thorough, schema.jobs.c.lease.is_not(None))):
            return None
        if rng.random() < 0.25:
            request = pool.submit(self.upload, *_fresh(rng))
        else:
            request = pool.submit(self.keep_asking, name, number, mark)
        return request if _await_child(family, rng, to_end=rng.random() < 0.5) else None

    def make_provisional(self, name, number):
        """As a busy machine would have left it: the tuner is never in doubt of so small a model."""
        blobs, version = self.store.blobs, self.store.catalog.version(name, number, self.target)
        hasty = onnx.load(blobs.path(version.build.files[MODEL_FILE]), "protobuf", False)
        # A file of its own, which the rebuild has to free under the requests that use it.
        hasty.doc_string = "hasty"
        with blobs.scratch() as folder:
            (path := Path(folder, MODEL_FILE)).write_bytes(hasty.SerializeToString())
            file = blobs.stage(path)
            files = version.build.files | {MODEL_FILE: file.sha256}
            build = version.build.model_copy(update={"provisional": True, "files": files})
            job = {"name": name, "number": number, "target": self.target, "thorough": True}
            with self.store.database.change(outcomes.sharing(version.recipe)) as connection:
                blobs.keep(connection, [file])
                outcomes.built(connection, version, self.target, None, build)
                connection.execute(schema.jobs.insert().values(**job, lease_ends=0, attempts=0))

    def keep_asking(self, name, number, mark):
        with suppress(httpx.TransportError):
            served, end = self.server.model(name), time.monotonic() + 0.5
            while time.monotonic() < end:
                assert (served.infer(PROBE, version=number)["y"] == PROBE["id"] + mark).all()

    def jobs(self, *where):
        with self.store.database.read() as connection:
            return connection.execute(schema.jobs.select().where(*where)).all()

    def family(self):
        """The server's processes by role, once all are up."""
        with suppress(psutil.Error, StopIteration, httpx.TransportError):
            self.server.http.get("/v2/health/live")
            zygote = next(
                each
                for each in self.server.family()
                if ENTRY in each.cmdline() and each.parent().ppid() == self.server.process.pid
            )
            return {"api": self.server.api_process(), "worker": zygote.parent(), "zygote": zygote}
        return None

    def upload(self, name, mark, on_piece=lambda _: None):
        content = table_of(mark)
        digest, size = hashlib.sha256(content).hexdigest(), -(-len(content) // PIECES)
        self.ledger.marks[digest] = mark

        def pieces():
            for index in range(PIECES):
                on_piece(index)
                yield content[index * size :][:size]
            on_piece(PIECES)

        with suppress(httpx.TransportError):
            reply = self.server.upload(pieces(), name, wait=False)
            assert reply.status_code in (200, 202), reply.text
            key = name, reply.json()["version"]
            assert key not in self.ledger.deleted, f"the number of {key} was given again"
            assert self.ledger.kept.setdefault(key, digest) == digest, f"{key} was given twice"

    def delete(self, key):
        # Until the reply comes, it may be there or not.
        del self.ledger.kept[key]
        with suppress(httpx.TransportError):
            reply = self.server.http.delete("/v2/models/{}/versions/{}".format(*key))
            assert reply.status_code == 200, reply.text
            self.ledger.deleted.add(key)

    def versions(self):
        def listing():
            with suppress(httpx.TransportError):
                return self.server.http.get("/v2/models").raise_for_status().json()

        models = wait_for(listing)["models"]
        return {(s["name"], s["version"]): s for each in models for s in each["versions"]}

    def audit(self):
        """Nothing that was acknowledged is lost or undone, and nothing half-written is served."""
        versions = self.versions()
        for key, digest in self.ledger.kept.items():
            assert key in versions, f"{key} is lost"
            assert versions[key]["sha256"] == digest, f"{key} is another upload"
        assert not self.ledger.deleted & versions.keys(), "a deleted version is back"
        for (_, number), status in versions.items():
            assert status["sha256"] in self.ledger.marks, f"part of an upload was kept: {status}"
            if status["state"] == "failed":
                assert "the worker died" in status["error"]["error"], status
            elif status["state"] == "ready":
                answer = Served(self.server.http, status).infer(PROBE, version=number)["y"]
                assert (answer == PROBE["id"] + self.ledger.marks[status["sha256"]]).all(), status
                verdicts = status["engine"]["batching"], status["report"]["verification"]["cases"]
                assert all(verdicts), f"a kill was blamed on the model: {status}"

    def audit_at_rest(self):
        """No job is stuck, and every file is whole."""
        # Those that were put off would wait for minutes. A busy machine may put them off again.
        with self.store.database.write() as connection:
            idle = schema.jobs.update().where(schema.jobs.c.lease.is_(None))
            connection.execute(idle.values(lease_ends=0))
        soon = schema.jobs.c.lease_ends < self.store.database.now + 30
        wait_for(lambda: not self.jobs(soon), 120)
        self.audit()
        for (name, number), status in self.versions().items():
            assert status["state"] in ("ready", "failed"), status
            source = self.server.http.get(f"/v2/models/{name}/versions/{number}/file").content
            assert hashlib.sha256(source).hexdigest() == status["sha256"]
            build = self.store.catalog.version(name, int(number), self.target).build
            if build and build.provisional and not self.jobs(schema.jobs.c.name == name):
                # Such a one is queued again within the hour.
                excuse = f"{name} version {number} failed: 'the worker died"
                assert excuse in self.past_logs + self.server.log, f"a rebuild was lost: {status}"
        self.store.sweep()
        with self.store.database.read() as connection:
            needed = set(connection.scalars(sa.select(schema.uses.c.blob)))
        assert all(map(self.store.blobs.is_sound, needed)), "a file that is needed has gone"

    def replace_the_supervisor(self):
        self.end(self.server.process.kill)
        self.server.stop()
        self.server = Server(self.folder)

    def end(self, how):
        """No process outlives the supervisor."""
        family = self.server.family()
        how()
        wait_for(lambda: all(map(is_gone, family)))
        assert "Traceback" not in self.server.log, self.server.log
        self.past_logs += self.server.log

    @property
    def rebuilt(self):
        return self.past_logs.count("has a new engine")


def _fresh(rng):
    """A name that may be taken, and the mark of bytes that are new."""
    return f"model-{rng.randrange(5)}", rng.randrange(1 << 20)


def _await_child(family, rng, *, to_end):
    """Until some way into a compile, or until its child has gone. False if none is seen."""
    if not (children := _soon(lambda: children_of(family["zygote"].pid))):
        return False
    with suppress(psutil.NoSuchProcess):
        family["child"] = psutil.Process(children[0])
    if to_end:
        _soon(lambda: children[0] not in children_of(family["zygote"].pid))
    else:
        time.sleep(rng.uniform(0, 0.045))
    return True


def _soon(condition, seconds=5):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.001)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        chaos = Chaos(Path(folder))
        try:
            chaos.run(range(arguments.first_seed, arguments.first_seed + arguments.kills))
        finally:
            for (phase, victim), count in sorted(chaos.kills.items()):
                print(f"{count:4} kills of the {victim} during {phase}")
    ledger = chaos.ledger
    kept, deleted = len(ledger.kept), len(ledger.deleted)
    print(f"All held: {kept} versions kept, {deleted} deleted and {chaos.rebuilt} engines rebuilt.")


if __name__ == "__main__":
    main()
