"""Every release must open a data folder of each format. Never write an archive anew.

Commit d6ea83a wrote format 1 and cc851b8 format 2, each on one core. Beside each folder lie that
release's replies. Both hold the same models, and format 2 some more for what it added.
"""

import hashlib
import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from tensorkiln.settings import WorkerSettings
from tensorkiln.store import Store
from tensorkiln.store.migrate import migrate
from tests.networks import assert_close, floats, mlp, reference, scale
from tests.optimizers import assert_holds
from tests.server import Server, wait_for
from tests.test_optimizer import adam_state

ONE = {"x": np.float32([1])}


def unpack(format, folder):
    with tarfile.open(Path(__file__).with_name(f"format_{format}.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module", params=[1, 2], ids="format {}".format)
def format(request):
    return request.param


@pytest.fixture(scope="module")
def folder(format, tmp_path_factory):
    return unpack(format, tmp_path_factory.mktemp("stored"))


@pytest.fixture(scope="module")
def server(folder):
    upgraded = Server(folder)
    yield upgraded
    upgraded.stop()
    assert "Traceback" not in upgraded.log, upgraded.log


def cut_to(new, old):
    """Without the fields that were added since."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: cut_to(new[key], old[key]) for key in new if key in old}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(cut_to, new, old))
    return new


def test_statuses_graphs_and_optimizer_state_read_as_they_did(server, folder):
    replies = json.loads((folder / "replies.json").read_text())
    assert replies["/v2/models/cycle/versions/1/status"]["error"]["code"] == "graph_cycle"
    for path, old in replies.items():
        assert cut_to(server.http.get(path).raise_for_status().json(), old) == old, path


def test_engines_and_reports_read_whole_on_the_machine_that_they_were_built_for(format, tmp_path):
    settings = WorkerSettings(data_dir=unpack(format, tmp_path) / "data")
    with closing(sqlite3.connect(settings.data_dir / "catalog.sqlite")) as catalog:
        query = "SELECT name, number, target, document FROM versions JOIN builds USING (recipe)"
        stored = catalog.execute(query).fetchall()
    assert len(stored) == {1: 9, 2: 12}[format]
    migrate(settings)
    store = Store(settings)
    with closing(store.database):
        store.sweep()
        for name, number, target, document in stored:
            build, old = store.catalog.version(name, number, target).build, json.loads(document)
            assert cut_to(build.model_dump(mode="json"), old) == old, name
            assert all(map(store.blobs.is_sound, build.files.values()))


def test_every_model_answers(server):
    versions = server.model("scale")
    assert [versions.infer(ONE, version=v)["y"] for v in (1, 2, 3, None)] == [2, 3, 4, 3]
    assert server.model("twin").infer(ONE)["y"] == 2
    rows = {"x": floats(3, 96)}
    assert_close(server.model("mlp").infer(rows), reference(mlp(), rows))
    assert server.model("graphdef").infer({"x": np.float32([3])})["y"] == 9
    x = np.float32([[2, 0], [0, -4]])
    assert_close(server.model("script").infer({"x": x}), {"output_0": np.maximum(x, 0) + 1})
    assert_close(server.model("inverse").infer({"x": x}), {"output_0": np.linalg.inv(x)})


def test_files_pictures_and_optimizer_tensors_are_there(server):
    for name in ("twin", "cycle"):
        served = server.model(name)
        source = server.http.get(f"{served.path}/file").content
        assert hashlib.sha256(source).hexdigest() == served.status["sha256"]
    assert "Relu" in server.http.get("/v2/models/cycle/graph?stage=source&format=svg").text
    document = server.http.get("/v2/models/adam/optimizer").json()
    assert_holds(server, "/v2/models/adam", document, adam_state())


def test_a_queued_upload_is_compiled_and_old_engines_are_rebuilt(server):
    wait_for(lambda: server.model("queued").status["state"] == "ready")
    assert server.model("queued").infer(ONE)["y"] == 7
    rows = {"x": floats(3, 96)}
    server.model("mlp").infer(rows)
    wait_for(lambda: server.model("mlp").engine["optimization"] == "basic")
    assert_close(server.model("mlp").infer(rows), reference(mlp(), rows))


def test_the_number_of_a_deleted_version_is_not_given_again(server):
    assert server.serve(scale(6), "scale", promote=False).status["version"] == "5"


def test_what_format_2_added_still_works(start, tmp_path):
    unpack(2, tmp_path)
    server = start()
    assert server.model("scale").infer(ONE, version="canary")["y"] in (2, 4)
    assert server.http.delete("/v2/models/scale/versions/3").status_code == 409
    shift = {"signature_name": "shift", "instances": [2]}
    assert server.http.post("/v1/models/saved:predict", json=shift).json() == {"predictions": [5]}
    assert "unloaded" in server.model("resting").post(ONE).json()["error"]

    x = {"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2]}
    body = {"inputs": [x], "outputs": [{"name": "y", "parameters": {"classification": 1}}]}
    [best] = server.http.post("/v2/models/triton/infer", json=body).json()["outputs"][0]["data"]
    assert best.endswith(":1:dog")
    assert server.upload(scale(6), "triton").status_code == 409
