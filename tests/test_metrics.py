"""Statistics and metrics add up over the API processes."""

import signal

import numpy as np
import pytest

from tensorkiln.serving import counters
from tests.metrics import figure, samples
from tests.networks import scale
from tests.server import Server, wait_for
from tests.sockets import Wire, infer_bytes, request_bytes


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    several = Server(tmp_path_factory.mktemp("metrics"), "--workers", "2")
    yield several
    several.stop()


def workers(server):
    return [
        member
        for member in server.family()
        if any(link.laddr.port == server.port for link in member.net_connections())
    ]


def test_counts_cover_every_worker_and_outlive_one(server):
    served = server.serve(scale(2), "counted")
    wait_for(lambda: sum("resident" in s.name and s.value > 0 for s in samples(server)) == 2)
    for paused in workers(server):
        paused.suspend()
        try:
            with Wire(server) as wire:
                # Enough for the later ones to go by the express.
                for _ in range(30):
                    wire.send(infer_bytes(served, {"x": np.float32([1, 2, 3])}))
                    assert wire.outputs()["y"].tolist() == [2, 4, 6]
                wire.send(request_bytes(f"{served.path}/infer", b"{"))
                assert wire.reply()[0] == 400
        finally:
            paused.resume()

    def check():
        own = {"model": "counted", "version": "1"}
        assert figure(server, "requests_total", outcome="success", **own) == 60
        assert figure(server, "requests_total", outcome="invalid", **own) == 2
        assert figure(server, "request_seconds_bucket", le="+Inf", **own) == 60
        buckets = [figure(server, "batch_rows_bucket", le=le, **own) for le in ("2.0", "4.0")]
        assert (buckets, figure(server, "batch_rows_sum", **own)) == ([0, 60], 180)
        seconds = figure(server, "request_seconds_sum", **own)
        assert figure(server, "phase_seconds_total", **own) == pytest.approx(seconds)
        [stats] = server.http.get(f"{served.path}/stats").json()["model_stats"]
        assert (stats["inference_count"], stats["execution_count"]) == (180, 60)
        assert [stats["inference_stats"][key]["count"] for key in ("queue", "fail")] == [60, 2]

    check()
    victim = next(w for w in workers(server) if not any(c.raddr for c in w.net_connections()))
    victim.send_signal(signal.SIGKILL)
    wait_for(lambda: not victim.is_running() and len(workers(server)) == 2)
    check()


def test_compiles_and_cache_hits_show_until_a_model_is_deleted(server):
    first, second = (server.serve(scale(3)) for _ in range(2))
    assert figure(server, "compile_seconds", model=first.name) > 0
    assert [figure(server, "engine_cache_hit", model=m.name) for m in (first, second)] == [0, 1]
    assert figure(server, "engine_memory_bytes") > 0
    ready = figure(server, "versions", state="ready")
    server.http.delete(first.path)
    assert figure(server, "versions", state="ready") == ready - 1
    assert not [each for each in samples(server) if each.labels.get("model") == first.name]


def test_a_slot_is_reused_only_when_nothing_writes_to_it():
    [boards] = counters.boards(1)
    shared = counters.Counters(boards)
    old = shared.tally(("x" * 128, 10**18))
    shared.forget("x" * 128, None)
    shared.tally(("new", 1))
    old.failed("error", 1)
    assert {key: sum(cells) for key, cells in shared.totals().items()} == {("new", 1): 0}
    for number in range(5000):
        shared.tally(("many", number)).failed("error", 0)
    totals = counters.Counters(boards).totals()
    assert ("many", 4999) in totals
    assert {sum(cells) for cells in totals.values()} == {1}
