"""Native crashes, runs that do not stop, a lost GPU, and the supervisor's part in them."""

import platform
import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import numpy as np
import psutil
import pytest

from tests.networks import model, scale
from tests.server import Server, wait_for
from tests.sockets import Wire, infer_bytes
from tests.strain import ENDLESS, FOREVER, dropped_mid_run, is_gone, meanwhile, until_busy

SOUND = {"a": np.int64([6]), "b": np.int64([3])}
FATAL = {"a": np.int64([-(2**63)]), "b": np.int64([-1])}
ONE = {"x": np.float32([1])}

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="only x86 traps on a division that overflows"
)


def divide(name):
    """Each name makes another file, and so an engine of its own."""
    return model(f"(int64[N] a, int64[N] b) => (int64[N] {name}) {{ {name} = Div(a, b) }}")


def crash(server, served):
    api = server.api_process()
    with pytest.raises(httpx.TransportError):
        served.post(FATAL)
    wait_for(lambda: is_gone(api))


def engine_of(server, served):
    """On a new connection, which waits out a restart."""
    status = httpx.get(f"{server.url}{served.path}/status", timeout=60, trust_env=False)
    return status.json()["engine"]


@pytest.fixture(scope="module")
def frail(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("frail"), "--grace=0.3", "--probation=5")
    yield server
    server.stop()


def test_a_model_that_crashed_the_server_is_confined_in_every_process_and_for_good(start):
    server = start()
    served, healthy = server.serve(divide("y"), "divide"), server.serve(scale(2))
    assert not served.engine["confined"]
    crash(server, served)
    engine = engine_of(server, served)
    assert (engine["confined"], engine["confined_until"]) == (True, None)
    assert "floating point exception" in engine["confined_reason"]
    assert not engine_of(server, healthy)["confined"]
    server.stop()

    # Not even a new engine lifts it.
    with closing(sqlite3.connect(server.data_dir / "catalog.sqlite")) as database, database:
        database.execute("DELETE FROM builds")
    server = start("--workers=2")
    served, healthy = server.model("divide"), server.model(healthy.name)
    served.infer(SOUND)
    wait_for(lambda: engine_of(server, served)["optimization"] == "all")

    def offend(_):
        with Wire(server) as wire:
            wire.send(infer_bytes(served, FATAL))
            return wire.outputs()

    def others_are_answered():
        assert served.infer(SOUND)["y"] == [2]
        assert healthy.infer(ONE)["y"] == [2]

    with meanwhile(others_are_answered), ThreadPoolExecutor(4) as pool:
        refusals = list(pool.map(offend, range(12)))
    assert all(
        each["code"] == "inference_failed" and "crashed" in each["error"] for each in refusals
    )
    assert "restarting" not in server.log


def test_of_those_running_at_a_crash_only_the_one_that_crashes_again_stays_confined(frail):
    guilty, innocent = frail.serve(divide("quotient")), frail.serve(ENDLESS)
    # Cheap runs stay on the event loop, so this takes no second core.
    for _ in range(3):
        guilty.infer(SOUND)
    with Wire(frail) as wire:
        with until_busy(frail.api_process()):
            wire.send(infer_bytes(innocent, FOREVER))
        crash(frail, guilty)
    assert all(engine_of(frail, suspect)["confined_until"] for suspect in (guilty, innocent))
    assert "crashed" in guilty.post(FATAL).text
    assert innocent.infer({"n": 10**6 + 3})["y"] == 3
    wait_for(lambda: engine_of(frail, guilty)["confined_until"] is None)

    wait_for(lambda: not engine_of(frail, innocent)["confined"])
    assert engine_of(frail, guilty)["confined"]
    frail.http.delete(guilty.path).raise_for_status()
    wait_for(lambda: not frail.confined_children())
    assert innocent.infer({"n": 10**6 + 3})["y"] == 3


def test_a_run_that_outlives_its_cancel_costs_one_restart_and_then_only_its_child(frail):
    # A run can be stopped only between nodes, and this is one node of hours.
    pooling = model(
        """(int64[4] shape) => (float y) {
        ones = ConstantOfShape <value = float[1] {1}> (shape)
        pooled = LpPool <kernel_shape = [1000, 1000], p = 3, auto_pad = "SAME_UPPER"> (ones)
        y = ReduceMax <keepdims = 0> (pooled)
    }"""
    )
    short, long = {"shape": np.int64([1, 1, 1, 1])}, {"shape": np.int64([1, 1, 2000, 2000])}
    served, api = frail.serve(pooling), frail.api_process()
    dropped_mid_run(frail, served, long, api)
    wait_for(lambda: is_gone(api))
    assert "after it was cancelled" in engine_of(frail, served)["confined_reason"]

    assert served.infer(short)["y"] == 1
    api, [child] = frail.api_process(), frail.confined_children()
    dropped_mid_run(frail, served, long, child)
    assert served.infer(short)["y"] == 1
    wait_for(lambda: is_gone(child))
    assert served.infer(short)["y"] == 1
    assert frail.api_process() == api
    frail.http.delete(served.path).raise_for_status()


LOSES_ITS_DEVICE = """
import sys

if "--multiprocessing-fork" in sys.orig_argv:
    from tensorkiln.errors import DeviceLost
    from tensorkiln.runtimes.ort import OrtEngine

    def run(self, inputs, *, sound=OrtEngine.run, **options):
        if inputs["x"][0] == 13:
            raise DeviceLost("CUDA failure 700: an illegal memory access was encountered")
        return sound(self, inputs, **options)

    OrtEngine.run = run
"""


def test_a_lost_device_restarts_the_process(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LOSES_ITS_DEVICE)
    server = start(env={"PYTHONPATH": str(tmp_path)})
    served, api = server.serve(scale(2)), server.api_process()
    with Wire(server) as wire:
        wire.send(infer_bytes(served, {"x": np.float32([13])}))
        status, headers, body = wire.reply()
    assert (status, "retry-after" in headers, b"illegal memory" in body) == (503, True, True)
    wait_for(lambda: is_gone(api))
    assert engine_of(server, served)["confined_until"]
    assert served.infer(ONE)["y"] == [2]

    # Nor does the zygote, or a child of its, outlive a supervisor that is killed.
    family = server.family()
    assert set(server.confined_children()) & set(family)
    server.process.kill()
    wait_for(lambda: all(map(is_gone, family)))


def test_a_process_that_keeps_dying_waits_longer_each_time_and_sigterm_drains(start):
    server = start()
    served, api = server.serve(ENDLESS), server.api_process()

    def pauses():
        return [float(each) for each in re.findall(r"run_worker .* in ([\d.]+) s", server.log)]

    def kill_the_worker():
        for member in psutil.Process(server.process.pid).children():
            with suppress(psutil.Error):
                if member != api and "--multiprocessing-fork" in member.cmdline():
                    member.kill()
        return len(pauses()) >= 4

    wait_for(kill_the_worker)
    assert pauses()[:4] == [0, 0.25, 0.5, 1]

    with Wire(server) as wire:
        with until_busy(api):
            wire.send(infer_bytes(served, {"n": 2 * 10**6}))
        server.process.terminate()
        assert wire.outputs()["y"] == 10**6
    assert server.process.wait(30) == 0
    assert is_gone(api)
