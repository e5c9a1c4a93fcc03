"""The budget for loaded engines, runs that allocate without bound, and files that go bad."""

import hashlib
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from pathlib import Path
from threading import Event
from types import SimpleNamespace as Bag
from weakref import WeakSet

import numpy as np
import pytest

from tensorkiln import machine
from tensorkiln.errors import NotReady
from tensorkiln.serving.engines import managed
from tensorkiln.serving.engines.flight_recorder import FlightRecorder
from tensorkiln.serving.engines.pool import Pool
from tensorkiln.serving.engines.watchdog import Watchdog
from tests.networks import assert_close, floats, mlp, model, reference
from tests.server import Server, wait_for
from tests.strain import FILL, meanwhile, wide

MIB = 1 << 20
X = {"x": floats(2, 96)}
WIDE = {"x": floats(1, 1024)}

OUTER = model("""(float[N, 1] a, float[1, M] b) => (float y) {
    product = MatMul(a, b)
    y = ReduceMax <keepdims = 0> (product)
}""")
DOUBLING = model(
    """(int64 n, float[1] x) => (float y) {
    rounds = Sub(n, spared)
    grown = Loop(rounds, yes, x) <body = f (int64 i, bool go, float[K] a) => (bool on, float[L] b) {
        on = Identity(go)
        b = Concat <axis = 0> (a, a)
    }>
    y = ReduceMax <keepdims = 0> (grown)
}""",
    yes=np.array(True),
    # So that the inputs of the trials at upload make no round at all.
    spared=np.int64(10**6),
)
REPEAT = model(
    """(string[1] word, int64[1] n) => (string y) {
    words = Tile(word, n)
    y = Gather(words, first)
}""",
    first=np.int64(0),
)


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    flags = {"memory-budget": 40, "run-memory": 64, "max-request": 2, "max-queue-bytes": 16}
    words = [f"--{flag}={size}MiB" for flag, size in flags.items()]
    server = Server(tmp_path_factory.mktemp("tight"), *words)
    # The first load also pays for the runtime's own start.
    delete(server.serve(mlp()))
    yield server
    server.stop()
    assert "Traceback" not in server.log, server.log


def mapped_weights(server):
    lines = Path(f"/proc/{server.api_process().pid}/maps").read_text().splitlines()
    return {line.split()[5] for line in lines if "weights.bin" in line}


def build_of(server, served):
    query = "SELECT document FROM builds JOIN versions USING (recipe) WHERE name = ?"
    with closing(sqlite3.connect(server.data_dir / "catalog.sqlite")) as database:
        return json.loads(database.execute(query, [served.name]).fetchone()[0])


def delete(*models):
    for served in models:
        served.http.delete(served.path).raise_for_status()


def test_the_engine_used_longest_ago_is_evicted_and_the_rest_take_turns(tight):
    # Packed weights are stored beside the plain ones, so two of these fit and three do not.
    protos = [wide(seed, 8) for seed in range(3)]
    answers = [reference(proto, WIDE) for proto in protos]
    models, files = [], []
    for proto in protos[:2]:
        before = mapped_weights(tight)
        models.append(tight.serve(proto))
        models[-1].infer(WIDE)
        files += mapped_weights(tight) - before
    models[0].infer(WIDE)
    models.append(tight.serve(protos[2]))
    assert [file in mapped_weights(tight) for file in files] == [True, False]

    def ask(turn):
        assert_close(models[turn % 3].infer(WIDE), answers[turn % 3])

    def within_budget():
        assert len(mapped_weights(tight)) <= 2

    with meanwhile(within_budget), ThreadPoolExecutor(6) as pool:
        list(pool.map(ask, range(90)))
    delete(*models)
    wait_for(lambda: not mapped_weights(tight))
    wait_for(lambda: not any(Path(file).exists() for file in files))


def test_an_engine_larger_than_the_whole_budget_is_served(tight):
    proto = wide(3, 24)
    large, small = tight.serve(proto), tight.serve(mlp())
    for _ in range(2):
        assert_close(large.infer(WIDE), reference(proto, WIDE))
        assert_close(small.infer(X), reference(mlp(), X))
    delete(large, small)


@pytest.mark.parametrize(
    ("proto", "modest", "greedy"),
    [
        (FILL, {"n": [5]}, {"n": [1 << 36]}),
        (
            OUTER,
            {"a": floats(3, 1), "b": floats(1, 2)},
            {"a": floats(16_000, 1), "b": floats(1, 16_000)},
        ),
        (DOUBLING, {"n": 10**6 + 2, "x": floats(1)}, {"n": 10**6 + 100, "x": floats(1)}),
        (REPEAT, {"word": ["kiln"], "n": [3]}, {"word": ["x" * MIB], "n": [100_000]}),
    ],
    ids=["one tensor", "outer product", "growing loop", "strings"],
)
def test_a_run_that_allocates_without_bound_fails_alone(tight, proto, modest, greedy):
    modest = {name: np.asarray(value) for name, value in modest.items()}
    served, bystander = tight.serve(proto), tight.serve(FILL)
    api, answer = tight.api_process(), reference(proto, modest)
    before = api.memory_info().rss

    def others_are_answered():
        assert_close(served.infer(modest), answer)
        assert bystander.infer({"n": [MIB]})["y"] == 1

    with meanwhile(others_are_answered):
        refusal = served.post(greedy)
    assert (refusal.status_code, refusal.json()["code"]) == (400, "inference_failed")
    assert "--run-memory" in refusal.text
    assert tight.api_process() == api
    wait_for(lambda: api.memory_info().rss < before + 24 * MIB)
    # Only the heap is shared with the rest of the server.
    wait_for(lambda: tight.model(served.name).engine["confined"] == (proto is REPEAT))
    delete(served, bystander)


@pytest.mark.parametrize(
    ("proto", "inputs"), [(mlp(), X), (wide(4, 2), WIDE)], ids=["small", "big"]
)
def test_weights_overwritten_in_place_give_no_wrong_answer(tight, proto, inputs):
    served = tight.serve(proto)
    blob = tight.data_dir / "blobs" / build_of(tight, served)["files"]["weights.bin"]
    blob.chmod(0o600)
    with blob.open("r+b") as file:
        file.write(bytes(blob.stat().st_size))

    def answered():
        response = served.post(inputs)
        assert response.status_code == 200 or response.json()["code"] == "not_ready"
        return response.is_success

    wait_for(answered)
    assert_close(served.infer(inputs), reference(proto, inputs))
    wait_for(lambda: tight.model(served.name).engine["optimization"] == "all")
    assert_close(served.infer(inputs), reference(proto, inputs))
    delete(served)


def test_a_file_that_was_only_touched_is_opened_again_and_not_rebuilt(tight):
    proto = wide(5, 2)
    served = tight.serve(proto)
    (tight.data_dir / "blobs" / build_of(tight, served)["files"]["weights.bin"]).touch()
    wait_for(lambda: served.post(WIDE).is_success)
    assert_close(served.infer(WIDE), reference(proto, WIDE))
    assert tight.model(served.name).engine["optimization"] == "all"
    assert f"{served.name} version 1 has a new engine" not in tight.log
    delete(served)


def test_an_engine_that_the_runtime_refuses_gives_way_to_the_portable_model(tight):
    served = tight.serve(mlp(), promote=False, optimize="basic")
    build, nonsense = build_of(tight, served), b"not a model"
    build["files"]["model.onnx"] = hashlib.sha256(nonsense).hexdigest()
    (tight.data_dir / "blobs" / build["files"]["model.onnx"]).write_bytes(nonsense)
    with closing(sqlite3.connect(tight.data_dir / "catalog.sqlite")) as database, database:
        recipes = "SELECT recipe FROM versions WHERE name = ?"
        update = f"UPDATE builds SET document = ? WHERE recipe IN ({recipes})"
        database.execute(update, [json.dumps(build), served.name])
    twin = tight.serve(mlp(), optimize="basic")
    assert_close(twin.infer(X), reference(mlp(), X))
    assert tight.model(twin.name).engine["optimization"] == "portable"


@pytest.fixture
def manage(tmp_path, monkeypatch):
    """Makes engines of size 1 in one pool, of a class that the test brings."""
    monkeypatch.setattr(managed, "_OVERHEAD", 1)
    watchdog = Watchdog(None, None, FlightRecorder())
    files = Bag(folder=tmp_path, size=0, watched={}, changed=lambda: False)

    def in_pool(kind, budget):
        monkeypatch.setattr(managed, "load_compiled", kind)
        pool = Pool(budget, Bag(lifted=nullcontext))

        def used(device="cpu", gpu=None, **info):
            plan = Bag(
                info=Bag(runtime="any", confined=False, device=device, gpu=gpu, **info),
                signature=None,
                cores=1,
            )
            engine = managed.ManagedEngine(pool, watchdog, "1" * 64, files, Bag(plan=plan), None)
            assert engine.run(X) is X
            return engine

        return used

    return in_pool


def test_a_long_run_keeps_no_other_engine_from_loading(manage):
    class Engine:
        def __init__(self, *_):
            pass

        def run(self, inputs, **_):
            return inputs if inputs is X else inputs.wait(60)

    used, ends = manage(Engine, 2), [Event(), Event()]
    slow, busy = used(), used()
    with ThreadPoolExecutor() as threads:
        try:
            for engine, end in zip((slow, busy), ends, strict=True):
                threads.submit(engine.run, end)
                wait_for(lambda engine=engine: engine.seat.runs)
            third = threads.submit(used)
            wait_for(lambda: not (slow.loaded or busy.loaded), 10)
            ends[1].set()
            assert third.result(10).loaded
            assert (slow.loaded, len(slow.seat.runs), busy.loaded) == (True, 1, False)
        finally:
            for end in ends:
                end.set()


def test_what_an_engine_keeps_of_its_largest_run_counts_and_makes_room(manage, monkeypatch):
    class Engine:
        def __init__(self, *_):
            self.kept = []

        def run(self, inputs, **_):
            self.kept.append(np.ones(inputs["x"].size, np.uint8))
            return inputs

    monkeypatch.setattr(managed, "_KEEPS_BUFFERS", "any")
    used = manage(Engine, 40 * MIB)
    other, growing = used(), used()
    growing.run({"x": np.broadcast_to(0, 64 * MIB)})
    assert growing.seat.size > 48 * MIB
    wait_for(lambda: not other.loaded)


def test_a_full_gpu_gives_up_its_own_engines_until_the_new_one_fits(manage):
    on_gpus = WeakSet()

    class Engine:
        def __init__(self, info, *_):
            self.info = info
            if (
                info.takes + sum(each.info.takes for each in on_gpus if each.info.gpu == info.gpu)
                > 2
            ):
                raise RuntimeError("Failed to allocate memory for requested buffer of size 1024")
            on_gpus.add(self)

        def run(self, inputs, **_):
            return inputs

    make = manage(Engine, 1 << 40)

    def used(gpu, takes):
        return make(device="cuda", gpu=gpu, takes=takes)

    engines = [used(1, 2), used(0, 1), used(0, 1)]
    wait_for(lambda: all(engine.seat.has_had_its_turn() for engine in engines))
    engines.append(used(0, 1))
    assert [engine.loaded for engine in engines] == [True, False, True, True]
    with pytest.raises(NotReady, match="Failed to allocate"):
        used(0, 3)


def test_the_tightest_limit_on_tasks_counts(tmp_path):
    files = {"proc/self/cgroup": "0::/pod/container"}
    for group, current, limit in [("pod", 90, 100), ("pod/container", 10, "max")]:
        files[f"sys/fs/cgroup/{group}/pids.current"] = current
        files[f"sys/fs/cgroup/{group}/pids.max"] = limit
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert machine.share_of_tasks(tmp_path) == 0.9
