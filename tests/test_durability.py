"""The engine cache, and what is left after crashes and damage."""

import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pytest

from tensorkiln import machine
from tests.networks import assert_close, floats, mlp, reference, scale
from tests.server import Server, wait_for
from tests.strain import is_gone

X = {"x": floats(2, 96)}


def stored_files(server, table):
    with closing(sqlite3.connect(server.data_dir / "catalog.sqlite")) as database:
        [(document,)] = database.execute(f"SELECT document FROM {table}")
    return [server.data_dir / "blobs" / blob for blob in json.loads(document)["files"].values()]


def answers_throughout_a_rebuild(server):
    def rebuilt():
        served = server.model("m")
        assert served.status["state"] == "ready"
        assert_close(served.infer(X), reference(mlp(), X))
        return server.model("m").engine["optimization"] == "all"

    wait_for(rebuilt)


def test_engines_are_reused_across_names_and_restarts_but_not_options(start):
    server = start()
    assert not server.serve(mlp(), "first").engine["cached"]
    assert server.serve(mlp(), "second").engine["cached"]
    assert not server.serve(mlp(), "third", optimize="basic").engine["cached"]
    server.kill()
    server = start()
    assert server.serve(mlp(), "fourth").engine["cached"]
    assert_close(server.model("first").infer(X), reference(mlp(), X))


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("harmed"))
    yield server
    server.stop()


@pytest.fixture
def cold(own_server):
    """A server whose one model has to be loaded from its blobs."""
    own_server.serve(mlp(), "m")
    own_server.http.post("/v2/repository/models/m/unload").raise_for_status()
    wait_for(lambda: not list(own_server.data_dir.glob("scratch/*/*")))
    yield own_server
    own_server.http.delete("/v2/models/m").raise_for_status()


def load(server):
    server.http.post("/v2/repository/models/m/load").raise_for_status()


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0x40
    path.unlink()
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("tables", "harm"),
    [
        (["builds"], flip_a_byte),
        (["builds"], lambda path: path.unlink()),
        (["builds", "portables"], flip_a_byte),
    ],
    ids=["damaged", "missing", "portable model too"],
)
def test_a_harmed_engine_is_rebuilt_and_no_request_fails(cold, tables, harm):
    files = {path: path.read_bytes() for table in tables for path in stored_files(cold, table)}
    for path in files:
        harm(path)
    load(cold)
    answers_throughout_a_rebuild(cold)
    assert all(path.read_bytes() == content for path, content in files.items())


def test_a_version_that_lost_every_file_is_mended_by_the_same_upload(cold):
    for path in (cold.data_dir / "blobs").iterdir():
        path.unlink()
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(load, cold)
        wait_for(lambda: "upload it again" in cold.log)
        assert cold.upload(mlp(), "m").status_code == 200
        loading.result()
    answers_throughout_a_rebuild(cold)


@pytest.mark.skipif(machine.cpu_count() < 2, reason="needs two cores to take one away")
def test_a_server_that_no_worker_matches_builds_its_own_engine(own_server, request):
    own_server.serve(mlp(), "m")
    one_core = set(psutil.Process().cpu_affinity()[:1])
    other = Server(own_server.data_dir.parent, "--no-compile", cpus=one_core)
    request.addfinalizer(other.stop)
    assert other.model("m").engine["optimization"] == "portable"
    answers_throughout_a_rebuild(other)
    other.http.delete("/v2/models/m").raise_for_status()


def test_what_was_acknowledged_survives_a_kill(start):
    server = start("--no-compile")
    assert server.upload(mlp(), "m", wait=False).status_code == 202
    server.kill()
    server = start()
    wait_for(lambda: server.model("m").status["state"] == "ready")
    assert_close(server.model("m").infer(X), reference(mlp(), X))


def test_the_supervisor_restarts_its_children_and_they_leave_with_it(start):
    server = start("--workers", "2")
    served = server.serve(scale(2))
    for member in server.family():
        if "resource_tracker" not in " ".join(member.cmdline()):
            member.kill()
    server.http.close()
    server.http = type(server.http)(base_url=server.url, timeout=60, trust_env=False)
    assert server.model(served.name).infer({"x": np.float32([2])})["y"] == [4]
    assert server.serve(scale(3)).status["state"] == "ready"

    family = server.family()
    server.process.kill()

    wait_for(lambda: all(map(is_gone, family)))
