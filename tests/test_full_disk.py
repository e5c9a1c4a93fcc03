"""A server on a small file system of its own, which is filled at each step of an upload."""

import errno
import itertools
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.networks import model, scale
from tests.server import Server, wait_for

MIB = 1 << 20
# The mount is private to the server's processes, and goes when they do.
ON_TMPFS = 'mkdir -p "$0" && mount -t tmpfs -o size=64m tmpfs "$0" && exec "$@"'
X = {"x": np.float32([1])}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full")
    wrapper = ("unshare", "--map-root-user", "--mount", "sh", "-c", ON_TMPFS, folder / "data")
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"]).returncode:
        pytest.skip("this system lets no user mount a tmpfs")
    server = Server(folder, wrapper=wrapper)
    server.serve(scale(2), "steady")
    yield server
    server.stop()
    assert "Traceback" not in server.log, server.log


@pytest.fixture
def fill(small):
    filler = Path(f"/proc/{small.process.pid}/root{small.data_dir}/filler")

    def leave(free):
        with filler.open("ab", 0) as file:
            try:
                while shutil.disk_usage(filler).free > free:
                    file.write(bytes(65536))
            except OSError as error:
                assert error.errno == errno.ENOSPC

    leave.undo = filler.unlink
    yield leave
    filler.unlink(missing_ok=True)


def heavy(mib):
    graph = "(int64[N] x) => (float[N] y) { y = Gather(table, x) }"
    return model(graph, table=np.random.default_rng(mib).random(mib * MIB // 4, np.float32))


def assert_full(response):
    assert (response.status_code, response.json()["code"]) == (507, "storage_full"), response.text


@pytest.mark.parametrize(
    ("free", "step"),
    [(0, "at once"), (4, "receiving"), (12, "keeping"), (19, "compiling")],
)
def test_a_full_disk_gives_507_and_the_same_upload_works_once_there_is_room(
    small, fill, free, step
):
    name = step.replace(" ", "-")
    fill(free * MIB)
    response = small.upload(heavy(10 if step == "compiling" else 6), name)
    assert_full(response)
    assert ("version" in response.json()) == (step == "compiling")
    assert small.model("steady").infer(X)["y"] == [2]
    fill.undo()
    served = small.serve(heavy(10 if step == "compiling" else 6), name)
    assert served.infer({"x": np.int64([5])})["y"].shape == (1,)
    small.http.delete(served.path).raise_for_status()


def test_a_delete_works_on_a_disk_with_no_byte_left(small, fill):
    served = small.serve(heavy(6))
    fill(0)
    assert small.http.delete(served.path).status_code == 200
    assert small.serve(scale(3)).infer(X)["y"] == [3]


def test_when_even_the_catalog_cannot_write_it_says_507_and_recovers(small, fill):
    aliases = (f"/v2/models/steady/aliases/a{number}" for number in itertools.count())

    def refused():
        fill(0)
        response = small.http.put(next(aliases), json={"weights": {"1": 1}})
        return None if response.is_success else [response]

    assert_full(*wait_for(refused))
    assert small.model("steady").infer(X)["y"] == [2]
    fill.undo()
    assert small.serve(scale(4)).infer(X)["y"] == [4]
