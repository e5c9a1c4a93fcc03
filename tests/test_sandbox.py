"""What a confined child can and cannot do."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path
from uuid import uuid4

import msgspec
import psutil
import pytest

from tensorkiln import machine
from tensorkiln.sandbox import launcher, zygote
from tensorkiln.sandbox.child import Order
from tests.chaos import is_gone
from tests.server import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="confinement needs Linux")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setitem(zygote._FIXED, "PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.setenv("TENSORKILN_ADMIN_KEY", "hush")
    for folder in ("in", "out"):
        (tmp_path / folder).mkdir()

    def run_entry(name, gpu=False, cancelled=None, memory=200 << 20, nice=0):
        sandbox = stack.enter_context(closing(launcher.Sandbox(f"escapes:{name}", nice)))
        order = Order(str(tmp_path / "in"), str(tmp_path / "out"), memory, gpu)
        return sandbox.run(order, 60, cancelled)

    with ExitStack() as stack:
        yield run_entry


@pytest.fixture
def assert_confined(tmp_path, run):
    """Sets up a file, a process and listeners of the test's own for the child to try."""
    secret, address = tmp_path / "secret", f"\0tensorkiln-test-{uuid4().hex}"
    secret.write_text("hush")
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_server(address, family=socket.AF_UNIX),
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander,
    ):
        plan = {"port": listener.getsockname()[1], "socket": address, "pid": bystander.pid}
        (tmp_path / "in/plan").write_text(json.dumps(plan))

        def check(ending):
            assert ending.code == 0, (tmp_path / "out/child.log").read_text()
            result = json.loads((tmp_path / "out/result").read_text())
            assert result["allowed"] == ["write its own folder"]
            assert (secret.read_text(), secret.stat().st_mode & 0o111) == ("hush", 0)
            assert os.sched_getaffinity(bystander.pid) == os.sched_getaffinity(0)
            assert "hush" not in str(result["environment"])
            assert result["environment"]["ORT_DISABLE_TELEMETRY"] == "1"

        assert run("tell_confinement").code == 0
        if missing := {"landlock", "seccomp"} - {p.name for p in (tmp_path / "out").iterdir()}:
            pytest.skip(f"this system lacks {missing}")
        yield check


@pytest.mark.parametrize("gpu", [False, True])
def test_the_child_reaches_nothing_outside_its_job(run, assert_confined, gpu):
    assert_confined(run("attempt_all", gpu))


@pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
def test_a_framework_is_preloaded_under_the_same_confinement_and_given_back(
    run, assert_confined, tmp_path, monkeypatch
):
    def zygotes():
        return [each for each in psutil.Process().children() if "torch" in each.cmdline()]

    monkeypatch.setattr(launcher, "_IDLE_SECONDS", 0.5)
    assert_confined(run("attempt_all_with_torch", memory=1 << 30))
    assert (tmp_path / "out/preloaded").exists()
    assert not (tmp_path / "out/left over").exists()
    [with_torch] = zygotes()
    wait_for(lambda: not with_torch.is_running())


def test_the_child_gives_way_within_its_session_and_between_sessions(run, tmp_path):
    assert run("tell_priority", nice=1).code == 0
    assert int((tmp_path / "out/nice").read_text()) == min(19, os.nice(0) + 1)
    if Path("/proc/self/autogroup").exists():
        assert (tmp_path / "out/group").read_text().endswith(" nice 1\n")


def test_shared_memory_counts_against_the_limit(run):
    assert run("hoard_shared_memory").exceeded == "memory"


def test_a_cancelled_run_is_abandoned(run):
    cancelled = threading.Event()
    cancelled.set()
    with pytest.raises(zygote.Abandoned):
        run("hoard_shared_memory", cancelled=cancelled)


def test_a_child_holds_nothing_of_its_siblings_and_ends_without_its_zygote(run, tmp_path):
    order = Order(str(tmp_path / "in"), str(tmp_path / "out"), 200 << 20, gpu=False)
    with closing(zygote.Zygote("escapes:linger")) as parent:
        first, second, third = (parent.fork(order, []) for _ in range(3))
        one, two, three = (psutil.Process(each.pid) for each in (first, second, third))
        wait_for(lambda: len(list((tmp_path / "out").glob("*.pid"))) == 3)
        assert one.num_fds() == three.num_fds()
        assert first.end() == -signal.SIGKILL
        second.kill()
        wait_for(lambda: not two.is_running())
        three.parent().kill()
        wait_for(lambda: is_gone(three))
        with pytest.raises(zygote.Abandoned):
            third.end()
        assert parent.fork(order, []).end() == -signal.SIGKILL


def test_the_order_of_a_caller_that_has_died_is_not_carried_out(run, tmp_path):
    order = Order(str(tmp_path / "in"), str(tmp_path / "out"), 200 << 20, gpu=False)
    leash, theirs = socket.socketpair()
    leash.close()
    with theirs, closing(zygote.Zygote("escapes:linger")) as parent:
        socket.send_fds(orders := parent.start(), [msgspec.json.encode(order)], [theirs.fileno()])
        orders.settimeout(60)
        assert orders.recv(1) == b""
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/cpu.max": "50000 100000"},
        {
            "proc/self/cgroup": "3:cpu,cpuacct:/app",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["v2", "v1"],
)
def test_threads_follow_the_cgroup_quota(tmp_path, files):
    assert machine.cpu_count(tmp_path) == len(os.sched_getaffinity(0))
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert machine.cpu_count(tmp_path) == 1
