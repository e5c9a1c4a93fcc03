"""Who runs when. The engine is one whose runs end when the test says so."""

import asyncio
import queue
import threading
from functools import wraps
from types import SimpleNamespace

import numpy as np
import pytest

from tensorkiln.documents import EngineInfo
from tensorkiln.errors import InferenceFailed
from tensorkiln.serving.batcher import Batcher
from tensorkiln.serving.scheduler import Scheduler
from tensorkiln.tensors import Signature, TensorSpec


class Gated:
    loaded = True

    def __init__(self, **info):
        self.runs = queue.Queue()
        # On a GPU, so that nothing runs on the loop.
        usual = {"batching": True, "steady": True, "device": "cuda", "runtime": "test"}
        self.info = EngineInfo.model_construct(**usual | info)
        spec = TensorSpec(name="x", datatype="INT64", shape=(-1, -1))
        self.signature = Signature(inputs=[spec], outputs=[])
        self.batcher = Batcher(self)
        self.results = {}

    def run(self, inputs, *, spread=False, cancel=None):
        gate = threading.Event()
        cancel.on_request(gate.set)
        self.runs.put(SimpleNamespace(ids=inputs["x"][:, 0].tolist(), end=gate.set, cancel=cancel))
        assert gate.wait(20)
        if cancel.requested:
            raise InferenceFailed("cancelled")
        return {"y": inputs["x"]}

    def ask(self, scheduler, number, width=1, priority=0):
        self.results[number] = result = asyncio.get_running_loop().create_future()
        inputs = {"x": np.full((1, width), number)}
        # As if it had been timed, so that its batches do not depend on this machine's speed.
        self.batcher.groups.place(inputs)[0].seconds_per_row = 1e-4
        return scheduler.submit(self.batcher, inputs, result.set_result, priority)

    async def next_run(self):
        return await asyncio.to_thread(self.runs.get, timeout=20)

    async def finish(self, count):
        """The ids in each of the next runs."""
        runs = []
        for _ in range(count):
            run = await self.next_run()
            runs.append(run.ids)
            run.end()
        await asyncio.gather(*(self.results[number] for ids in runs for number in ids))
        return runs


def in_a_loop(test):
    return wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@in_a_loop
async def test_priority_goes_first_and_shapes_take_turns():
    scheduler, engine = Scheduler(cores=1), Gated(most_values=1)
    engine.ask(scheduler, 9, priority=3)
    for number in (1, 2, 3):
        engine.ask(scheduler, number)
    engine.ask(scheduler, 4, width=2)
    engine.ask(scheduler, 5, priority=1)
    assert await engine.finish(6) == [[5], [1], [4], [2], [3], [9]]


@in_a_loop
async def test_an_engine_gets_no_more_streams_or_rows_than_pay():
    scheduler, engine = Scheduler(cores=4), Gated(streams=1, most_values=2)
    for number in range(3):
        engine.ask(scheduler, number)
    first = await engine.next_run()
    assert (first.ids, engine.batcher.running) == ([0, 1], 1)
    first.end()
    assert await engine.finish(1) == [[2]]


@in_a_loop
async def test_a_spare_batch_takes_over_a_core_without_waiting_for_the_loop():
    scheduler, engine = Scheduler(cores=1), Gated(most_values=1)
    engine.batcher.seconds_per_job = 1e-3
    for number in range(2):
        engine.ask(scheduler, number)
    first = await engine.next_run()
    with pytest.raises(queue.Empty):
        engine.runs.get(timeout=0.05)
    first.end()
    # This blocks the loop.
    engine.runs.get(timeout=20).end()
    await asyncio.gather(*engine.results.values())


@in_a_loop
async def test_models_that_never_finish_leave_room_for_another():
    scheduler, hogs, other = Scheduler(cores=2), [Gated(most_values=1) for _ in range(3)], Gated()
    jobs = [(hog.batcher, hog.ask(scheduler, number)) for hog in hogs for number in range(3)]
    for hog in hogs:
        await hog.next_run()
    for number in range(3):
        other.ask(scheduler, number)
        assert await other.finish(1) == [[number]]
    assert [hog.batcher.running for hog in hogs] == [1, 1, 1]
    for job in jobs:
        scheduler.withdraw(*job)
    while any(hog.batcher.running for hog in hogs):
        await asyncio.sleep(0.01)


@in_a_loop
async def test_a_run_that_never_ends_makes_way_for_others_of_its_model():
    scheduler, engine = Scheduler(cores=1), Gated(steady=False, most_values=1)
    endless = engine.ask(scheduler, 0)
    stray = await engine.next_run()
    engine.ask(scheduler, 1)
    assert await engine.finish(1) == [[1]]
    scheduler.withdraw(engine.batcher, endless)
    assert stray.cancel.requested
    while engine.batcher.strays:
        await asyncio.sleep(0.01)


@in_a_loop
async def test_a_job_that_is_withdrawn_does_not_fail_the_others_of_its_run():
    scheduler, engine = Scheduler(cores=1), Gated()
    jobs = [engine.ask(scheduler, number) for number in range(4)]
    scheduler.withdraw(engine.batcher, jobs[3])
    merged = await engine.next_run()
    scheduler.withdraw(engine.batcher, jobs[1])
    assert (merged.ids, merged.cancel.requested) == ([0, 1, 2], False)
    # The run does not end, so it is stopped, and those who still wait get one each.
    assert await engine.finish(2) == [[0], [2]]
    assert [engine.results[number].result()["y"].item() for number in (0, 2)] == [0, 2]
    assert not engine.results[1].done()


@in_a_loop
async def test_endless_runs_past_their_room_are_put_off_and_do_not_fail(monkeypatch):
    monkeypatch.setattr("tensorkiln.serving.scheduler._STRAY_SECONDS", 0.01)
    scheduler, engine = Scheduler(cores=1), Gated(steady=False, most_values=1)
    for number in range(6):
        engine.ask(scheduler, number)
    runs = [await engine.next_run() for _ in range(6)]
    assert [run.cancel.requested for run in runs] == [False] * 3 + [True] * 2 + [False]
    for run in runs:
        run.end()
    assert sorted(await engine.finish(2)) == [[3], [4]]
    results = await asyncio.gather(*engine.results.values())
    assert [each["y"].item() for each in results] == [*range(6)]
