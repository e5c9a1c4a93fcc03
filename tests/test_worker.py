"""A real worker and its real child, a job at a time, with the child's verdicts steered."""

import json
import os
import sys
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from tensorkiln.compiler.job import OUTCOME_FILE, TASK_FILE, Task
from tensorkiln.errors import Unavailable
from tensorkiln.runtimes.target import Target
from tensorkiln.sandbox.launcher import Sandbox
from tensorkiln.settings import WorkerSettings
from tensorkiln.store import Store, jobs
from tensorkiln.store.blobs import Blobs
from tensorkiln.store.jobs import Claimant
from tensorkiln.store.migrate import migrate
from tensorkiln.worker import lease
from tensorkiln.worker.loop import MAX_ATTEMPTS, Worker
from tests.networks import scale
from tests.server import wait_for
from tests.stores import let_pass, upload


class Bench:
    def __init__(self, settings, worker):
        self.store, self.worker = Store(settings), worker
        self.tasks, self.provisional, self.before = [], False, lambda task, cancelled: None

    def upload(self, name="m", factor=2):
        upload(self.store, name, scale(factor).SerializeToString())

    def version(self, name="m"):
        return self.store.catalog.version(name, 1, Target.here().id)

    def work(self, after=0):
        let_pass(self.store, after)
        return self.worker.work_once()


@pytest.fixture
def bench(tmp_path, monkeypatch):
    run = Sandbox.run

    def steered(sandbox, order, seconds, cancelled):
        own.tasks.append(Task.model_validate_json(Path(order.readable, TASK_FILE).read_text()))
        own.before(own.tasks[-1], cancelled)
        ending = run(sandbox, order, seconds, cancelled)
        outcome = json.loads((path := Path(order.writable, OUTCOME_FILE)).read_text())
        outcome["build"]["provisional"] = own.provisional
        outcome["build"]["engine"]["batching_reason"] = f"build {len(own.tasks)}"
        path.write_text(json.dumps(outcome))
        return ending

    monkeypatch.setattr(Sandbox, "run", steered)
    # At its usual priority a compile would wait for every other test on the machine.
    migrate(settings := WorkerSettings(data_dir=tmp_path / "data", compile_nice=0))
    with closing(Worker(settings, replica=False)) as worker:
        own = Bench(settings, worker)
        yield own
    own.store.database.close()


def test_a_firm_build_replaces_a_provisional_one_and_no_request_fails(bench, start):
    bench.upload()
    bench.provisional = True
    assert bench.work()
    assert bench.work(after=jobs.THOROUGH_DELAYS[0])
    assert [task.thorough for task in bench.tasks] == [False, True]
    assert bench.version().build.engine.batching_reason == "build 1"

    server = start("--no-compile")
    served, bench.provisional = server.model("m"), False
    assert served.infer({"x": np.float32([3])})["y"] == [6]
    rebuild = threading.Thread(target=bench.work, args=(jobs.THOROUGH_DELAYS[1],))
    rebuild.start()

    def replaced():
        assert served.infer({"x": np.float32([3])})["y"] == [6]
        return server.model("m").engine["batching_reason"] != "build 1"

    wait_for(replaced)
    rebuild.join()
    assert served.infer({"x": np.float32([3])})["y"] == [6]
    assert not bench.work(after=jobs.THOROUGH_DELAYS[-1])


def test_a_thorough_job_is_given_up_for_an_upload_and_taken_up_again(bench):
    bench.upload()
    bench.provisional = True
    assert bench.work()
    bench.provisional = False

    def interrupt(task, cancelled):
        bench.upload("urgent", 3)
        assert cancelled.wait(30)

    quiet, bench.before = bench.before, interrupt
    assert bench.work(after=jobs.THOROUGH_DELAYS[0])
    bench.before = quiet
    assert bench.work(after=jobs.THOROUGH_DELAYS[0])
    assert (bench.version("urgent").state, bench.version().build.provisional) == ("ready", True)
    assert bench.work()
    assert not bench.version().build.provisional


def test_an_engine_for_another_target_is_built_without_the_upload(bench):
    bench.upload()
    assert bench.work()
    before = bench.version()
    bench.store.blobs.path(before.parts[0].sha256).unlink()
    bench.store.jobs.rebuild(before, Target.here().id)
    assert bench.version().build is None
    assert bench.work()
    assert (bench.tasks[-1].parts, bench.tasks[-1].portable) == ([], before.portable)
    assert bench.version().portable == before.portable
    assert bench.version().build.engine.batching_reason == "build 2"


def test_a_short_outage_costs_no_second_compile_and_a_long_one_no_attempt(bench, monkeypatch):
    stage, refusals = Blobs.stage, [Unavailable("down")]

    def unsteady(*arguments):
        if refusals:
            raise refusals.pop()
        return stage(*arguments)

    bench.upload()
    bench.upload("later", 3)
    monkeypatch.setattr(Blobs, "stage", unsteady)
    assert bench.work()
    assert (bench.version().state, len(bench.tasks), refusals) == ("ready", 1, [])

    monkeypatch.setattr(lease, "OUTAGE_SECONDS", 0.1)
    refusals.append(Unavailable("down"))
    assert bench.work()
    assert bench.store.jobs.claim(Claimant("another")).attempts == 1


def test_a_job_that_kills_its_workers_fails_and_the_queue_moves_on(bench):
    bench.upload()
    for _ in range(MAX_ATTEMPTS):
        # To the store, a worker that died is one that claimed and was never heard of again.
        assert bench.store.jobs.claim(Claimant("dead"))
        let_pass(bench.store, jobs.LEASE_SECONDS)
    bench.upload("next", 3)
    assert bench.work() and bench.work()
    assert bench.version().error.code == "compile_limit"
    assert (bench.version("next").state, len(bench.tasks)) == ("ready", 1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
def test_by_default_a_compile_takes_only_idle_time(tmp_path):
    before = set(psutil.Process().children())
    with closing(Sandbox("json:loads", WorkerSettings(data_dir=tmp_path).compile_nice)) as sandbox:
        sandbox.warm_up()
        [zygote] = set(psutil.Process().children()) - before
        wait_for(lambda: os.sched_getscheduler(zygote.pid) == os.SCHED_IDLE)
