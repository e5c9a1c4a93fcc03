"""Aliases: canaries, rollback, and changes under load."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest

from tests.networks import scale

ONE = {"x": np.float32([1])}


def point(served, alias, **weights):
    """`point(served, "canary", v1=90, v2=10)`"""
    body = {"weights": {key[1:]: weight for key, weight in weights.items()}}
    return served.http.put(f"{served.path}/aliases/{alias}", json=body)


def answerer(served, version=None):
    reply = served.post(ONE, binary=False, version=version).raise_for_status().json()
    assert reply["outputs"][0]["data"] == [int(reply["model_version"])]
    return int(reply["model_version"])


@pytest.fixture
def served(server):
    """Version N multiplies by N. The third is not promoted."""
    first = server.serve(scale(1))
    server.serve(scale(2), first.name)
    server.serve(scale(3), first.name, promote=False)
    return first


def test_the_default_alias_rolls_back_and_holds_against_uploads(server, served):
    reply = point(served, "default", v1=1).json()
    assert reply == {"name": served.name, "alias": "default", "weights": {"1": 1}, "previous": None}
    assert answerer(served) == 1
    server.serve(scale(4), served.name)
    assert (answerer(served), served.metadata()["version"]) == (1, "1")
    assert server.model(served.name).status["version"] == "4"

    previous = point(served, "default", v3=1).json()["previous"]
    assert answerer(served) == 3
    server.http.put(f"{served.path}/aliases/default", json=previous)
    assert answerer(served) == 1
    assert server.http.delete(f"{served.path}/aliases/default").status_code == 200
    assert answerer(served) == 4


def test_each_request_is_drawn_by_weight(server, served):
    assert point(served, "canary", v1=0, v2=3, v3=1).status_code == 200
    counts = Counter(answerer(served, "canary") for _ in range(300))
    # Six standard deviations each way.
    assert counts.keys() == {2, 3} and 30 <= counts[3] <= 120
    assert answerer(served) == 2
    listed = server.http.get("/v2/models", params={"after": served.name[:-1], "limit": 1000}).json()
    [model] = (each for each in listed["models"] if each["name"] == served.name)
    assert model["aliases"] == {"canary": {"weights": {"1": 0, "2": 3, "3": 1}}}


def test_an_alias_stands_for_a_version_in_every_route(server, served):
    point(served, "stable", v1=60, v2=40)
    path = f"{served.path}/versions/stable"
    assert server.http.get(f"{path}/status").json()["version"] == "1"
    assert server.http.get(path).json()["version"] == "1"
    assert server.http.get(f"{path}/file").content == scale(1).SerializeToString()
    for route in ("ready", "graph", "optimizer", "config", "stats"):
        assert server.http.get(f"{path}/{route}").status_code == 200, route
    predict = f"/v1/models/{served.name}/labels/stable:predict"
    assert server.http.post(predict, json={"instances": [1]}).json()["predictions"] in ([1], [2])
    missing = served.post(ONE, version="beta")
    assert (missing.status_code, "'stable'" in missing.json()["error"]) == (404, True)


def test_a_targeted_version_cannot_be_deleted_but_the_model_can(server, served):
    point(served, "stable", v1=1, v2=0)
    for version in ("1", "2", "stable"):
        response = server.http.delete(f"{served.path}/versions/{version}")
        assert (response.status_code, response.json()["code"]) == (409, "conflict")
    assert server.http.delete(served.path).json()["deleted"] == ["1", "2", "3"]
    server.serve(scale(4), served.name)
    assert served.post(ONE, version="stable").status_code == 404
    assert server.http.delete(f"{served.path}/aliases/stable").status_code == 404


def test_a_refused_alias_changes_nothing(server, served):
    server.upload(b"rubbish", served.name)
    point(served, "stable", v1=1)
    refusals = {
        '{"weights": {"1": 1, "4": 1}}': (409, "is failed"),
        '{"weights": {"9": 1}}': (404, "no version 9"),
        '{"weights": {"2": 1, "2": 5}}': (400, "twice"),
        '{"weights": {"2": -1}}': (400, "from 0"),
        '{"weights": {"2": NaN}}': (400, "from 0"),
        '{"weights": {"2": true}}': (400, "from 0"),
        '{"weights": {"2": 0}}': (400, "above 0"),
        '{"weights": {"v2": 1}}': (400, "not a version"),
        '{"2": 1}': (400, "no object 'weights'"),
        "weights=2": (400, "not JSON"),
    }
    for body, (status, words) in refusals.items():
        response = server.http.put(f"{served.path}/aliases/stable", content=body)
        assert (response.status_code, words in response.json()["error"]) == (status, True), body
    assert point(served, "2nd", v1=1).status_code == 400
    assert server.http.get(f"{served.path}/aliases/stable").json()["weights"] == {"1": 1}


def test_rollouts_under_load_on_two_processes_fail_no_request(start):
    server, done = start("--workers", "2"), Event()
    served = server.serve(scale(1))
    point(served, "live", v1=1)
    # A new connection each time, so that both processes take part.
    server.http.headers["connection"] = "close"

    def load(version):
        seen = set()
        while not done.is_set():
            seen.add(answerer(served, version))
        return seen

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(load, version) for version in (None, "live")]
        try:
            for new in range(2, 6):
                server.serve(scale(new), served.name)
                point(served, "live", **{f"v{new - 1}": 1, f"v{new}": 1}).raise_for_status()
                point(served, "live", **{f"v{new}": 1}).raise_for_status()
                server.http.delete(f"{served.path}/versions/{new - 1}").raise_for_status()
        finally:
            done.set()
    assert all(len(each.result()) > 1 for each in loads)
    assert "Traceback" not in server.log
