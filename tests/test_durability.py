"""The engine cache, and what is left after crashes and damage."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import psutil
import pytest

from tensorkiln import machine
from tests.networks import assert_close, floats, mlp, reference, scale
from tests.server import wait_for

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
def test_a_harmed_engine_is_rebuilt_and_no_request_fails(start, tables, harm):
    server = start()
    server.serve(mlp(), "m")
    server.stop()
    files = {path: path.read_bytes() for table in tables for path in stored_files(server, table)}
    for path in files:
        harm(path)
    answers_throughout_a_rebuild(start())
    assert all(path.read_bytes() == content for path, content in files.items())


@pytest.mark.skipif(machine.cpu_count() < 2, reason="needs two cores to take one away")
def test_a_server_that_no_worker_matches_builds_its_own_engine(start):
    server = start()
    server.serve(mlp(), "m")
    server.stop()
    server = start("--no-compile", cpus=set(psutil.Process().cpu_affinity()[:1]))
    assert server.model("m").engine["optimization"] == "portable"
    answers_throughout_a_rebuild(server)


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

    def is_gone(member):
        try:
            return member.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(is_gone, family)))
