"""Two APIs and two workers on PostgreSQL and S3, with nothing else in common."""

import itertools
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import numpy as np
import psutil
import psycopg
import pytest

from tests.networks import assert_close, floats, reference, scale
from tests.server import Command, Server, encode_request, wait_for
from tests.strain import wide

WIDE = {"x": floats(1, 1024)}
ONE, _ = encode_request({"x": np.float32([1])}, binary=False)


class Cluster:
    def __init__(self, folder, env, stack):
        self._folder, self.env, self._stack = folder, env, stack
        self._serial, self.all = itertools.count(), []
        # All at once and on an empty database, so that they race to migrate it.
        with ThreadPoolExecutor() as pool:
            self.workers = [self.worker() for _ in range(2)]
            self.apis = list(pool.map(lambda _: self.api(), range(2)))

    def api(self, *flags, **options):
        return self._own(
            Server(self._new_folder(), "--no-compile", *flags, env=self.env, **options)
        )

    def worker(self):
        return self._own(Command("worker", self._new_folder(), env=self.env))

    def query(self, text):
        with psycopg.connect(self.env["TENSORKILN_DATABASE_URL"]) as connection:
            return connection.execute(text).fetchall()

    def _new_folder(self):
        return self._folder / str(next(self._serial))

    def _own(self, process):
        self._stack.callback(process.stop)
        self.all.append(process)
        return process


@pytest.fixture(scope="module")
def cluster(backends, tmp_path_factory):
    with ExitStack() as stack:
        running = Cluster(tmp_path_factory.mktemp("cluster"), backends.new_store(), stack)
        yield running
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda process: process.stop(), running.all))
    for process in running.all:
        assert "Traceback" not in process.log, process.log
        assert backends.postgres.password not in process.log


def factor(api, path):
    """What the model at this path multiplies by, or else the status of the refusal."""
    response = api.http.post(f"/v2/models/{path}/infer", content=ONE)
    return response.json()["outputs"][0]["data"][0] if response.is_success else response.status_code


def test_every_replica_follows_uploads_aliases_and_deletes(cluster):
    here, there = cluster.apis
    assert factor(there, "m") == 404
    here.serve(scale(2), "m")
    assert factor(there, "m") == 2
    here.serve(scale(3), "m")
    assert factor(there, "m/versions/2") == 3
    wait_for(lambda: factor(there, "m") == 3)
    assert there.http.get("/v2/models/m/file").content == scale(3).SerializeToString()
    assert there.http.get("/v2/models/m/graph").json()["nodes"]

    here.http.put("/v2/models/m/aliases/default", json={"weights": {"1": 1}}).raise_for_status()
    wait_for(lambda: factor(there, "m") == 2)
    here.http.delete("/v2/models/m").raise_for_status()
    wait_for(lambda: factor(there, "m") == factor(there, "m/versions/2") == 404)
    assert cluster.query("SELECT * FROM objects") == []


@pytest.mark.skipif(len(psutil.Process().cpu_affinity()) < 2, reason="needs two cores")
def test_a_replica_on_other_hardware_serves_the_portable_model_and_builds_its_own(cluster):
    cluster.apis[0].serve(scale(4), "odd")
    small = ("--memory-budget=1", "--cache-size=1")
    other = cluster.api(*small, cpus=set(psutil.Process().cpu_affinity()[:1]))
    assert other.model("odd").engine["optimization"] == "portable"

    def rebuilt():
        assert factor(other, "odd") == 4
        return other.model("odd").engine["optimization"] != "portable"

    wait_for(rebuilt)
    assert cluster.query("SELECT count(DISTINCT target) FROM builds") == [(2,)]

    # An engine that is evicted lets go of its files, where they overfill the cache.
    def held():
        with suppress(FileNotFoundError):
            return sum(each.stat().st_size for each in other.data_dir.glob("scratch/*/*/*")) >> 20

    large = wide(0, 2)
    cluster.apis[0].serve(large, "large")
    assert_close(other.model("large").infer(WIDE), reference(large, WIDE))
    wait_for(held)
    wait_for(lambda: factor(other, "odd") == 4 and held() == 0)
    other.stop()
    cluster.apis[0].http.delete("/v2/models/large").raise_for_status()


def test_a_replica_says_which_runtime_it_lacks(cluster):
    here, there = cluster.apis
    here.serve(scale(6), "exotic")
    rename = """document = replace(document::text, '"onnxruntime"', '"absent"')::json"""
    mine = "recipe IN (SELECT recipe FROM versions WHERE name = 'exotic')"
    for table in ("portables", "builds"):
        assert cluster.query(f"UPDATE {table} SET {rename} WHERE {mine} RETURNING recipe")
    refusal = there.http.post("/v2/models/exotic/infer", content=ONE)
    assert refusal.status_code == 503
    assert "runs on absent, which this server lacks" in refusal.json()["error"]


@pytest.mark.parametrize("fault", ["down", "hung"])
@pytest.mark.parametrize("service", ["postgres", "s3"])
def test_in_an_outage_loaded_models_answer_and_uploads_get_503(cluster, backends, service, fault):
    api, name = cluster.apis[0], f"{service}-{fault}"
    assert api.upload(scale(5), "steady").is_success
    with getattr(getattr(backends, service), fault)():
        refusal = api.http.post(f"/v2/models/{name}", content=b"bytes", timeout=20)
        assert (refusal.status_code, refusal.json()["code"]) == (503, "not_ready")
        assert "retry-after" in refusal.headers
        assert "127.0.0.1" not in refusal.text
        assert factor(api, "steady") == 5
        for path in ("health/ready", "models/steady", "models/steady/ready"):
            assert api.http.get(f"/v2/{path}").status_code == 200
    wait_for(lambda: api.upload(scale(5), name).status_code == 201)
    assert api.model(name).status["version"] == "1"


def test_with_s3_down_a_delete_holds_and_a_swap_follows_later(cluster, backends):
    here, there = cluster.apis
    for value in (11, 12, 13):
        here.serve(scale(value), "late")
    assert (factor(there, "late"), factor(there, "late/versions/2")) == (13, 12)
    with backends.s3.down():
        # Version 1 is loaded here, and not even cached there.
        here.http.put("/v2/models/late/aliases/default", json={"weights": {"1": 1}})
        here.http.delete("/v2/models/late/versions/2").raise_for_status()
        wait_for(lambda: factor(there, "late/versions/2") == 404, 20)
        assert factor(there, "late") == 13
    wait_for(lambda: factor(there, "late") == 11)


def compiling_child(worker):
    """The worker's children are its zygote and, during a compile, that one's fork."""
    with suppress(psutil.NoSuchProcess):
        return next((each for each in worker.family() if each.ppid() != worker.process.pid), None)


def freeze_mid_compile(worker):
    if child := compiling_child(worker):
        with suppress(psutil.NoSuchProcess):
            child.suspend()
            return child.status() == psutil.STATUS_STOPPED
    return False


def test_under_load_and_kills_no_acknowledged_upload_is_lost_or_published_twice(cluster, backends):
    survivor, victim = cluster.apis
    survivor.serve(scale(7), "busy")
    done, acknowledged, factors = threading.Event(), {}, itertools.count(1000)

    def infer():
        answers = Counter()
        while not done.wait(0.005):
            answers[factor(survivor, "busy")] += 1
        return answers

    def upload(api):
        while not done.wait(0.4):
            with suppress(httpx.TransportError):
                response = api.upload(scale(value := next(factors)), "load", wait=False)
                assert response.status_code in (201, 202, 503), response.text
                if response.is_success:
                    assert acknowledged.setdefault(response.json()["version"], value) == value

    def more_are_acknowledged():
        count = len(acknowledged)
        wait_for(lambda: len(acknowledged) > count + 1)

    with ThreadPoolExecutor() as pool:
        load = [pool.submit(infer), *(pool.submit(upload, api) for api in cluster.apis)]
        try:
            wait_for(lambda: freeze_mid_compile(cluster.workers[0]))
            cluster.workers[0].kill()
            cluster.worker()
            more_are_acknowledged()
            victim.kill()
            more_are_acknowledged()
            with backends.postgres.down():
                time.sleep(1)
            more_are_acknowledged()
        finally:
            done.set()
    assert [task.result() for task in load][0].keys() == {7}  # noqa: RUF015

    wait_for(lambda: not cluster.query("SELECT * FROM jobs WHERE NOT thorough"), 120)
    for version, value in acknowledged.items():
        assert factor(survivor, f"load/versions/{version}") == value
    logs = "".join(process.log for process in cluster.all)
    published = Counter(re.findall(r"load version (\d+) is ready", logs))
    # A publish that commits as the database stops is not logged.
    assert set(published.values()) == {1}
    assert len(acknowledged.keys() - published.keys()) <= 2


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda url: url.replace("kiln:", "kiln:wrong"), (), "password authentication failed"),
        (lambda url: url.replace("kiln:", "kiln:at@"), (), "with %40 for @"),
        (lambda url: url, ("--api-key", "sesame"), "must share one admin key"),
    ],
    ids=["wrong password", "bad URL", "no admin key"],
)
def test_a_bad_start_says_why_without_the_password(backends, tmp_path, change, flags, message):
    url = change(backends.postgres.new_catalog())
    server = Command("serve", tmp_path, "--port", "0", "--database-url", url, *flags)
    assert server.process.wait(60)
    assert message in server.log
    assert "Traceback" not in server.log
    assert backends.postgres.password not in server.log


def test_no_secret_reaches_the_sandbox(cluster, backends):
    [zygote, *_] = cluster.workers[1].family()
    known = repr([zygote.environ(), zygote.cmdline()])
    assert "tensorkiln.sandbox" in known
    assert backends.postgres.password not in known
    assert cluster.env["AWS_SECRET_ACCESS_KEY"] not in known
