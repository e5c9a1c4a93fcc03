"""Engines on a real GPU. `make gpu-check` runs these; `test_buckets.py` needs none."""

from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import onnx
import pytest

from tensorkiln.errors import DeviceLost, InferenceFailed
from tensorkiln.runtimes.gpu import find_gpu
from tensorkiln.runtimes.loading import load_compiled
from tests.networks import floats, model, reference
from tests.tuning import (
    VOCABULARY,
    branching_lookup,
    candidates,
    convnet,
    encoder,
    error_of,
    images,
    info,
    taking,
    tokens,
    with_samples,
)

GPU = find_gpu()
pytestmark = pytest.mark.skipif(not GPU.model, reason=f"the GPU is NOT tested: {GPU.problem}")


@pytest.fixture(scope="module")
def text(server):
    return server.serve(encoder(), device="cuda:0")


def test_the_default_is_full_precision_in_cuda_graphs(text):
    assert (text.engine["device"], text.engine["precision"]) == ("cuda", "fp32")
    assert text.engine["cuda_graphs"] and text.engine["batching"], text.report["candidates"]
    assert {"landlock", "seccomp"} <= set(text.report["confinement"])
    # TF32 would be off by about 3e-4.
    assert error_of(text.infer(tokens(3)), reference(encoder(), tokens(3))) < 2e-5


@pytest.mark.parametrize("name", ["text", "image"])
def test_callers_get_their_own_answers_while_graphs_are_captured(server, text, name):
    proto = encoder() if name == "text" else convnet()
    served = text if name == "text" else server.serve(proto)
    requests = [
        tokens(1 + n % 5, 7 + n % 3, seed=n) if name == "text" else images(1 + n % 5, seed=n)
        for n in range(30)
    ]
    expected = [reference(proto, inputs) for inputs in requests]
    with ThreadPoolExecutor(8) as pool:
        for _ in range(25):
            assert max(map(error_of, pool.map(served.infer, requests), expected)) < 2e-5
    assert "without a CUDA graph" not in server.log


def test_an_id_out_of_range_is_refused_with_and_without_a_graph(text):
    for length in (7, 7, 7, 101):
        response = text.post({"ids": np.full((1, length), VOCABULARY)})
        assert (response.status_code, response.json()["code"]) == (400, "inference_failed")
    assert text.post(tokens(1, 7)).status_code == 200


def test_a_scatter_out_of_range_fails_alone(server):
    graph = "(float[8] x, int64[1, 1] at) => (float[8] y) { y = ScatterND(x, at, one) }"
    served = server.serve(model(graph, opset=17, one=np.ones(1, np.float32)))
    assert served.post({"x": floats(8), "at": np.array([[10**9]])}).status_code == 400
    assert served.infer({"x": floats(8), "at": np.array([[-1]])})["y"][7] == 1


def test_a_tolerance_brings_fp16_and_tf32_into_play(server):
    served = server.serve(files=with_samples(convnet(), images(12)), tolerance=0.03)
    for precision in ("fp16", "tf32"):
        assert candidates(served, precision=precision)[-1]["items_per_second"] > 0
    assert error_of(served.infer(images(3, 9)), reference(convnet(), images(3, 9))) < 0.03


def test_a_model_that_no_graph_can_hold_runs_on_plain_cuda(server):
    graph = "(float[N] x) => (int64[1, M] y) { y = NonZero(x) }"
    served = server.serve(model(graph, opset=17), device="cuda")
    assert not served.engine["cuda_graphs"]
    assert "values" in served.report["candidates"][-1]["rejected"]
    assert served.infer({"x": np.float32([0, 2, 0, 1])})["y"].tolist() == [[1, 3]]


def test_a_gpu_that_is_not_there_is_an_error(server):
    code, message = server.refusal(encoder(), device=f"cuda:{GPU.count}")
    assert code == "device_unavailable" and f"cuda:{GPU.count - 1}" in message


def test_a_lookup_in_a_branch_is_watched_too(server):
    served = server.serve(branching_lookup(), device="cuda")
    inputs = {"x": floats(8), "go": np.array(True)}
    assert served.post(inputs | {"at": np.array([8])}).status_code == 400
    assert served.infer(inputs | {"at": np.array([-8])})["y"] == inputs["x"][0]


def test_a_fatal_error_is_told_from_a_bad_request(tmp_path):
    """What the server does about it is in `test_crashes.py`."""
    onnx.save(convnet(), tmp_path / "model.onnx")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool, pytest.raises(DeviceLost):
        pool.submit(run_after_a_device_assertion, tmp_path).result()


def run_after_a_device_assertion(folder):
    import torch

    engine = load_compiled(info(device="cuda", batching=False), taking(), folder, 1)
    with pytest.raises(InferenceFailed):
        engine.run({"x": floats(1, 2)})
    engine.run(images(1))
    with pytest.raises(RuntimeError):
        torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")].cpu()
    engine.run(images(1))
