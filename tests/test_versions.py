"""Uploads, versions, listing and deletion."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest

from tests.networks import mlp, scale
from tests.server import wait_for
from tests.sockets import Wire, infer_bytes, request_bytes

ONE = {"x": np.float32([1])}


def test_upload_without_waiting(server):
    content = scale(31).SerializeToString()
    response = server.upload(content, "patient", wait=False)
    assert response.status_code == 202
    wait_for(lambda: server.http.get(response.headers["location"]).json()["state"] == "ready")
    served = server.model("patient")
    assert served.status["sha256"] == hashlib.sha256(content).hexdigest()
    assert (served.status["size"], served.status["format"]) == (len(content), "onnx")
    assert server.http.get(f"{served.path}/file").content == content
    assert served.infer(ONE)["y"] == [31]


def test_the_default_is_the_newest_ready_version_that_was_promoted(server):
    served = server.serve(scale(1))
    server.serve(scale(2), served.name)
    server.serve(scale(3), served.name, promote=False)
    assert server.upload(b"rubbish", served.name).json()["version"] == "4"
    assert served.post(ONE, binary=False).json()["model_version"] == "2"
    assert [served.infer(ONE, version=number)["y"] for number in (1, 2, 3)] == [[1], [2], [3]]
    assert served.metadata()["versions"] == ["1", "2", "3"]
    assert server.model(served.name).status["state"] == "failed"
    response = server.http.get(f"{served.path}/versions/4/ready")
    assert (response.status_code, response.json()["code"]) == (400, "not_ready")
    assert (
        served.post(ONE, version=5).status_code == served.post(ONE, version="01").status_code == 404
    )


def test_the_same_upload_makes_no_new_version_unless_it_failed(server):
    served = server.serve(scale(5))
    for wait in (True, False):
        again = server.upload(scale(5), served.name, wait=wait)
        assert (again.status_code, again.json()["version"]) == (200, "1")
    assert server.serve(scale(5), served.name, promote=False).status["version"] == "2"
    assert [server.upload(b"rubbish", served.name).json()["version"] for _ in "ab"] == ["3", "4"]


def test_delete_falls_back_frees_the_disk_and_never_reuses_a_number(server):
    served = server.serve(scale(61))
    second = server.serve(scale(62), served.name)
    assert server.http.delete(f"{served.path}/versions/2").status_code == 200
    assert not (server.data_dir / "blobs" / second.status["sha256"]).exists()
    assert served.infer(ONE)["y"] == [61]
    twin = server.serve(scale(61))
    assert server.http.delete(served.path).json()["deleted"] == ["1"]
    assert served.post(ONE).status_code == server.http.delete(served.path).status_code == 404
    assert server.http.get(f"{twin.path}/file").content == scale(61).SerializeToString()
    assert server.serve(scale(63), served.name).status["version"] == "3"


def test_a_request_in_flight_outlives_the_delete(server):
    served = server.serve(scale(7))
    request = infer_bytes(served, ONE)
    with Wire(server) as wire:
        wire.send(request[:-1])
        server.http.get("/v2/health/live")
        assert server.http.delete(served.path).status_code == 200
        wire.send(request[-1:])
        assert wire.outputs()["y"] == [7]


def test_swaps_under_load_fail_no_request(server):
    served, done = server.serve(scale(1)), Event()

    def load():
        replies = []
        while not done.is_set() and len(replies) < 20_000:
            replies.append(served.post(ONE, binary=False).raise_for_status().json())
        return replies

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(load) for _ in range(2)]
        try:
            for factor in range(2, 7):
                server.serve(scale(factor), served.name)
                assert served.infer(ONE)["y"] == [factor]
                server.http.delete(f"{served.path}/versions/{factor - 1}")
        finally:
            done.set()
    replies = [reply for each in loads for reply in each.result()]
    assert replies and all(r["outputs"][0]["data"] == [int(r["model_version"])] for r in replies)


def test_statistics_count_the_requests_of_loaded_versions(server):
    def counts():
        stats = server.http.get("/v2/models/stats").json()["model_stats"]
        own = [each["inference_stats"] for each in stats if each["name"] == "counted"]
        return [(each["success"]["count"], each["fail"]["count"]) for each in own]

    served = server.serve(scale(1), "counted")
    for inputs in (ONE, ONE, {}):
        served.post(inputs)
    assert counts() == [(2, 1)]
    server.http.delete(served.path)
    wait_for(lambda: counts() == [], seconds=5)


def test_concurrent_uploads_get_a_number_each(server):
    with ThreadPoolExecutor(6) as pool:
        versions = list(pool.map(lambda factor: server.serve(scale(factor), "crowd"), range(6)))
    for factor, served in enumerate(versions):
        assert served.infer(ONE, version=served.status["version"])["y"] == [factor]


def test_listing_pages_and_a_server_without_a_worker(start):
    server = start("--no-compile")
    for name in "ecadb":
        assert server.upload(scale(1), name, wait=False).status_code == 202
    assert server.upload(scale(1), "a", wait=False).json()["version"] == "1"
    pages, after = [], ""
    while after is not None:
        page = server.http.get("/v2/models", params={"limit": 2, "after": after}).json()
        pages.append([model["name"] for model in page["models"]])
        after = page["next"]
    assert pages == [["a", "b"], ["c", "d"], ["e"]]
    assert page["models"][0]["versions"][0]["state"] == "queued"
    response = server.model("a").post(ONE)
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")


@pytest.mark.parametrize(
    ("request_options", "words"),
    [
        ({"name": "stats"}, "reserved"),
        ({"name": "-x"}, "not a model name"),
        ({"name": "x" * 129}, "not a model name"),
        ({"optimise": "all"}, "'optimise': this server has no such option"),
        ({"device": "tpu"}, "not auto, cpu, cuda"),
        ({"input": "x:float:1x2"}, "not a datatype"),
        ({"input": "x"}, "NAME:DATATYPE:SHAPE"),
        ({"output": ["y", "y"]}, "twice"),
        ({"model": b""}, "holds no model"),
        ({"model": None, "files": {"file": b"x"}}, "named 'model'"),
        ({"model": None, "files": {"samples": b"x"}}, "holds no model"),
        ({"model": None, "files": [("model", ("a", b"x"))] * 2}, "repeats"),
    ],
)
def test_bad_uploads_are_refused_at_once(server, request_options, words):
    response = server.upload(**{"model": mlp()} | request_options)
    assert (response.status_code, words in response.json()["error"]) == (400, True), response.text


def test_an_upload_that_is_cut_off_leaves_nothing(server):
    with Wire(server) as wire:
        wire.send(request_bytes("/v2/models/cut", mlp().SerializeToString())[:-10])
    part = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nhalf'
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    assert server.http.post("/v2/models/cut", content=part, headers=headers).status_code == 400
    assert server.http.get("/v2/models/cut/status").status_code == 404
