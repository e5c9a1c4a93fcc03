"""`make compose-check`: builds the stack that COMPOSE_FILE names, and uses it as a user would.

It runs as a project of its own, so a stack that is up, and its volumes, are left alone.
"""

import json
import os
import re
import secrets

import httpx
import keras
import numpy as np
import pytest
import torch

from tests.deployment.programs import ROOT, free_port, run
from tests.networks import assert_close, floats, mlp, reference
from tests.server import Served, wait_for
from tests.tensorflow_models import keras_file
from tests.torch_models import own_warnings, scripted

pytestmark = own_warnings


class Stack:
    def __init__(self, folder):
        env_file, port = folder / "env", free_port()
        self._project = ("-p", f"tensorkiln-check-{secrets.token_hex(4)}", "--env-file", env_file)
        self._env = {k: v for k, v in os.environ.items() if not k.startswith("TENSORKILN_")}
        env_file.write_text(f"TENSORKILN_PORT={port}\n")
        if "cluster" in os.environ.get("COMPOSE_FILE", ""):
            run(ROOT / "docker/make-secrets", env_file)
        self.services = json.loads(self.compose("config", "--format", "json"))["services"]
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=600, trust_env=False)

    def compose(self, *arguments, **streams):
        return run("docker", "compose", *self._project, *arguments, env=self._env, **streams)

    def up(self):
        self.compose("up", "--detach", "--wait", "--wait-timeout", "300", "--no-build")
        key = self.services["api"]["environment"]["TENSORKILN_ADMIN_KEY"]
        key = key or self.compose("exec", "-T", "api", "cat", "/data/admin.key")
        # After a restart, the first key must still be good.
        self.http.headers.setdefault("Authorization", f"Bearer {key}")
        wait_for(self._is_ready)

    def containers(self, *services):
        ids = self.compose("ps", "--all", "--quiet", *services).split()
        return json.loads(run("docker", "inspect", *ids))

    def python(self, service, code):
        return self.compose("exec", "-T", service, "python", "-c", code)

    def _is_ready(self):
        try:
            return self.http.get("/v2/health/ready").is_success
        except httpx.TransportError:
            return False


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("stack"))
    stack.compose("build")
    try:
        stack.up()
        yield stack
    finally:
        print(stack.compose("logs", "--tail", "100"))
        stack.http.close()
        stack.compose("down", "--volumes")


class Inverse(torch.nn.Module):
    def forward(self, x):
        return torch.linalg.inv(x)


@pytest.fixture(scope="module")
def models(stack, tmp_path_factory):
    """By name: the served model, its inputs, and the answer of its own framework."""
    x, square = floats(3, 96), floats(2, 3, 3)
    dense = keras.Sequential([keras.Input((96,), name="x"), keras.layers.Dense(4, name="y")])
    linear = torch.nn.Linear(96, 4).requires_grad_(False)
    uploads = {
        "onnx": (mlp().SerializeToString(), {"x": x}, reference(mlp(), {"x": x})["y"]),
        "keras": (
            keras_file(dense, tmp_path_factory.mktemp("keras") / "dense.keras"),
            {"x": x},
            dense(x).numpy(),
        ),
        "torchscript": (scripted(linear), {"input": x}, linear(torch.tensor(x)).numpy()),
        "fallback": (scripted(Inverse()), {"x": square}, np.linalg.inv(square)),
    }
    served = {}
    for name, (content, inputs, answer) in uploads.items():
        reply = stack.http.post(f"/v2/models/{name}", content=content)
        assert reply.status_code == 202, reply.text
        status = settled(stack.http, reply.headers["location"])
        assert status["state"] == "ready", status["error"]
        served[name] = (Served(stack.http, status), inputs, answer)
    return served


def settled(http, location):
    def status():
        document = http.get(location).raise_for_status().json()
        return document["state"] in ("ready", "failed") and document

    return wait_for(status, 600)


def assert_all_answer(stack, models):
    for name, (served, inputs, answer) in models.items():
        if name == "fallback" and stack.services["api"]["build"]["target"] == "slim":
            refusal = served.post(inputs)
            assert refusal.is_error
            assert "torch" in refusal.json()["error"] and "install" in refusal.json()["error"]
        else:
            [output] = served.infer(inputs).values()
            assert_close({name: output}, {name: answer})


def test_the_examples_answer_but_not_without_a_key(stack):
    body = (ROOT / "models/fahrenheit.request.json").read_bytes()
    reply = stack.http.post("/v2/models/fahrenheit/infer", content=body)
    assert reply.json()["outputs"][0]["data"] == [-40, 32, 212]
    assert httpx.post(reply.url, content=body, trust_env=False).status_code == 401


def test_only_loopback_is_published(stack):
    ports = [port for service in stack.services.values() for port in service.get("ports", [])]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"]


@pytest.mark.parametrize("service", ["api", "worker"])
def test_containers_have_no_privilege(stack, service):
    lines = stack.python(service, "print(open('/proc/self/status').read())").splitlines()
    status = {name: values for name, *values in map(str.split, lines)}
    assert "0" not in status["Uid:"]
    assert int(status["CapBnd:"][0], 16) == 0
    assert (status["NoNewPrivs:"], status["Seccomp:"]) == (["1"], ["2"])
    assert stack.python(service, "import os; print(os.statvfs('/').f_flag & os.ST_RDONLY)") == "1"


def test_the_image_needs_to_compile_no_module(stack):
    importing = "python -v -c 'import tensorkiln.api.server' 2>&1"
    log = stack.compose("exec", "-T", "api", "sh", "-c", importing)
    assert set(re.findall(r"code object from .*\.(pyc?)", log)) == {"pyc"}


def test_the_workers_engines_fit_the_api(stack):
    target = "from tensorkiln.runtimes.target import Target; print(Target.here().id)"
    assert stack.python("api", target) == stack.python("worker", target)


def test_each_family_is_compiled_in_confinement_and_answers(stack, models):
    for served, *_ in models.values():
        assert {"landlock", "seccomp"} <= set(served.report["confinement"])
    assert [name for name, (s, *_) in models.items() if s.engine["runtime"] == "torch"] == [
        "fallback"
    ]
    assert_all_answer(stack, models)


def test_graphs_are_drawn(stack, models):
    picture = stack.http.get("/v2/models/onnx/graph", params={"format": "png"})
    assert picture.content.startswith(b"\x89PNG"), picture.text


def test_a_replica_can_go(stack, models):
    first, *others = stack.containers("api")
    if not others:
        pytest.skip("this stack has one API")
    run("docker", "stop", first["Id"])
    assert_all_answer(stack, models)


def test_a_stop_is_clean_and_new_containers_have_every_model(stack, models):
    stack.compose("stop")
    assert {each["State"]["ExitCode"] for each in stack.containers("api", "worker")} == {0}
    assert "Traceback" not in stack.compose("logs", "api", "worker")
    stack.compose("rm", "--force", "--volumes")
    stack.up()
    assert_all_answer(stack, models)


def test_a_backup_is_restored_as_the_manual_says(stack, models, tmp_path):
    if "postgres" in stack.services:
        pytest.skip("a cluster keeps nothing in its data folders")
    tar = ("run", "--rm", "-T", "--entrypoint", "tar", "worker")
    with (tmp_path / "backup.tar.gz").open("w+b") as backup:
        stack.compose("stop")
        stack.compose(*tar, "-czf", "-", "-C", "/data", ".", stdout=backup)
        stack.compose("down", "--volumes")
        backup.seek(0)
        stack.compose(*tar, "-xzf", "-", "-C", "/data", stdin=backup)
    stack.up()
    assert_all_answer(stack, models)
