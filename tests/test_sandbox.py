"""What a confined child can and cannot do."""

import json
import os
import socket
import sys
import threading
from pathlib import Path

import pytest

from tensorkiln import machine
from tensorkiln.sandbox import launcher
from tensorkiln.sandbox.child import Order

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="confinement needs Linux")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setitem(launcher._FIXED, "PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.setenv("TENSORKILN_ADMIN_KEY", "hush")
    for folder in ("in", "out"):
        (tmp_path / folder).mkdir()

    def run_entry(name, gpu=False, cancelled=None):
        sandbox = launcher.Sandbox(f"escapes:{name}")
        order = Order(str(tmp_path / "in"), str(tmp_path / "out"), 60, 200 << 20, gpu)
        try:
            return sandbox.run(order, cancelled or threading.Event())
        finally:
            sandbox.close()

    return run_entry


@pytest.mark.parametrize("gpu", [False, True])
def test_the_child_reaches_nothing_outside_its_job(run, tmp_path, gpu):
    (tmp_path / "secret").write_text("hush")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        plan = {"port": listener.getsockname()[1], "pid": os.getpid()}
        (tmp_path / "in/plan").write_text(json.dumps(plan))
        assert run("attempt_all", gpu).code == 0, (tmp_path / "out/child.log").read_text()
    result = json.loads((tmp_path / "out/result").read_text())
    if missing := {"landlock", "seccomp"} - set(result["confinement"]):
        pytest.skip(f"this system lacks {missing}")
    assert result["allowed"] == ["write its own folder"]
    assert not (tmp_path / "secret").stat().st_mode & 0o111
    assert "hush" not in str(result["environment"])
    assert result["environment"]["ORT_DISABLE_TELEMETRY"] == "1"


def test_shared_memory_counts_against_the_limit(run):
    assert run("hoard_shared_memory").exceeded == "memory"


def test_a_cancelled_run_is_abandoned(run):
    cancelled = threading.Event()
    cancelled.set()
    with pytest.raises(launcher.Abandoned):
        run("hoard_shared_memory", cancelled=cancelled)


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
