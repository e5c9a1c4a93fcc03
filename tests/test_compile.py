"""Validation, verification and the options of an upload."""

import numpy as np
import pytest

from tensorkiln.runtimes.gpu import find_gpu
from tests.networks import assert_close, floats, mlp, model, npz, reference

HAS_GPU = find_gpu().model is not None
FLOATS = "(float[N, 3] x) => (float[N, 3] y)"


@pytest.mark.parametrize(
    ("body", "code", "named"),
    [
        ("[a] p = Add(x, q) [b] q = Relu(p) [c] y = Neg(p)", "graph_cycle", ["'a'", "'b'", "->"]),
        ("[me] y = Add(x, y)", "graph_cycle", ["'me' (Add) -> 'me' (Add)"]),
        ("[sum] y = Add(x, ghost)", "missing_input", ["'sum'", "'ghost'"]),
        ("y = Add(x, ghost)", "missing_input", ["'Add_y'", "'ghost'"]),
        ("z = Neg(x)", "missing_input", ["'y'"]),
        ("[one] y = Neg(x) [two] y = Abs(x)", "invalid_model", ["'one'", "'two'"]),
        ("[odd] y = Frobnicate(x)", "unsupported_op", ["'odd'", "Frobnicate"]),
        ("i = Cast <to = 7> (x) [mix] y = Add(x, i)", "invalid_model", ["mix", "int64"]),
        ("[dense] y = MatMul(x, w)", "invalid_model", ["dense", "Incompatible dimensions"]),
        ("[blob] y = com.microsoft.EPContext(x)", "unsafe_model", ["'blob'", "precompiled"]),
        (
            """c = Constant <value = bool {1}> ()
            y = If (c) <then_branch = a () => (float[N, 3] p) { [inner] p = Neg(ghost) },
                        else_branch = b () => (float[N, 3] q) { q = Abs(x) }>""",
            "missing_input",
            ["'inner'", "'ghost'"],
        ),
    ],
)
def test_broken_graphs_are_refused_by_name(server, body, code, named):
    response = server.upload(model(f"{FLOATS} {{ {body} }}", w=(4, 3)))
    refusal = response.json()
    assert (response.status_code, refusal["code"], refusal["version"]) == (422, code, "1"), refusal
    assert all(name in refusal["error"] for name in named), refusal
    assert str(server.data_dir) not in refusal["error"] and ".cc:" not in refusal["error"]


def test_a_model_that_can_never_run_is_refused(server):
    graph = "(float[2, 3] x) => (float[] y) { s = Shape(x) t = Add(s, s) [fit] y = Reshape(x, t) }"
    code, message = server.refusal(model(graph))
    assert (code, "fit" in message) == ("invalid_model", True)


def test_a_model_that_is_choosy_about_its_floats_is_served(server):
    graph = """(float[1] year) => (float[1] y) {
        n = Sub(year, first) i = Cast <to = 7> (n) y = Gather(t, i)
    }"""
    served = server.serve(model(graph, first=np.float32(2000), t=np.float32([5, 6])))
    assert served.infer({"year": np.float32([2001])})["y"] == [6]


def test_the_optimizer_does_not_trust_a_declared_output_shape(server):
    graph = """(float[3] x) => (float[3] y, int64[1] n) {
        small = Less(x, limit) y = Compress(x, small) n = Shape(y)
    }"""
    served = server.serve(model(graph, limit=np.float32(1000)))
    assert served.infer({"x": np.float32([1, 2, 5000])})["n"] == [2]


def test_an_optimization_that_changes_answers_is_dropped(server):
    # Folding the two factors into one rounds differently, and the subtraction lays that bare.
    graph = """(float[N, 4, 5, 5] x) => (float[N, 4, 5, 5] y) {
        conv = Conv(x, kernel, bias)
        up = Add(conv, huge)
        y = Sub(up, huge)
    }"""
    proto = model(graph, kernel=(4, 4, 1, 1), bias=(4,), huge=np.full((4, 1, 1), 1e5, "f"))
    served, inputs = server.serve(proto, device="cpu"), {"x": floats(2, 4, 5, 5)}
    first, *_, last = served.report["candidates"]
    assert (first["chosen"], "over the limit" in first["rejected"]) == (False, True)
    assert (last["chosen"], served.engine["optimization"]) == (True, "none")
    assert_close(served.infer(inputs), reference(proto, inputs))


@pytest.mark.parametrize("level", ["none", "basic"])
def test_optimize_option(server, level):
    served, inputs = server.serve(mlp(), optimize=level), {"x": floats(2, 96)}
    assert served.engine["optimization"] == level
    assert served.report["passes"][0]["nodes_after"] == 3
    assert_close(served.infer(inputs), reference(mlp(), inputs))


def test_a_random_model_is_served_untouched(server):
    served = server.serve(model(f"{FLOATS} {{ [dice] y = RandomUniformLike(x) }}"))
    assert (served.engine["optimization"], served.engine["batching"]) == ("none", False)
    assert "'dice' (RandomUniformLike) is random" in served.report["verification"]["skipped"]
    first, second = (served.infer({"x": floats(1, 3)})["y"] for _ in range(2))
    assert not np.array_equal(first, second)


FUSSY = model(
    "(float[77] x, int64[2] shape) => (float[A, B] y) { y = Reshape <allowzero = 1> (x, shape) }"
)


def test_a_model_that_takes_no_generated_input_is_served_and_says_so(server):
    served = server.serve(FUSSY)
    assert served.report["verification"]["inputs"] == "none"
    assert "`samples`" in served.report["verification"]["skipped"]
    assert served.infer({"x": floats(77), "shape": [7, 11]})["y"].shape == (7, 11)


def with_samples(proto, samples):
    return {"model": proto.SerializeToString(), "samples": samples}


def test_samples_get_such_a_model_verified(server):
    samples = npz(x=floats(2, 77).astype(float), shape=[[7, 11], [11, 7]])
    verification = server.serve(files=with_samples(FUSSY, samples)).report["verification"]
    assert (verification["inputs"], verification["cases"]) == ("samples", 2)


def test_generated_inputs_are_added_to_samples(server):
    served = server.serve(files=with_samples(mlp(), npz(x=floats(20, 96))))
    assert served.report["verification"]["inputs"] == "samples+generated"


@pytest.mark.parametrize(
    ("samples", "words"),
    [
        (b"1,2,3", "not an .npz"),
        (npz(image=floats(2, 96)), "the inputs are 'x'"),
        (npz(x=floats(2, 95)), "[2, 95]"),
        (npz(x=np.array([["a"] * 96])), "does not fit FP32"),
    ],
    ids=["csv", "name", "shape", "type"],
)
def test_samples_that_do_not_fit(server, samples, words):
    assert words in server.refusal(files=with_samples(mlp(), samples))[1]


def test_generated_inputs_that_crash_the_runtime_do_not_cost_the_model(server):
    graph = """(int64[1] x) => (int64[1] y) {
        sign = Sign(x)
        minus = Neg(sign)
        y = Div(least, minus)
    }"""
    served = server.serve(model(graph, least=[-(2**63)]))
    assert served.infer({"x": [-5]})["y"] == [-(2**63)]
    assert "crashed" in served.report["verification"]["skipped"]


def test_output_option_shows_an_inner_tensor_beside_the_served_version(server):
    served, inputs = server.serve(mlp()), {"x": floats(2, 96)}
    server.serve(mlp(), served.name, output=["hidden", "sums"], promote=False)
    inner = served.infer(inputs, version=2)
    assert list(inner) == ["hidden", "sums"]
    assert_close({"hidden": inner["hidden"]}, {"hidden": np.maximum(inner["sums"], 0)})
    assert list(served.infer(inputs)) == ["y"]
    assert "'hidden'" in server.refusal(mlp(), output="hiden")[1]


def test_output_option_cuts_off_unknown_ops_and_the_inputs_that_only_they_need(server):
    graph = "(float[N] x, float[N] k) => (float[N] y) { h = Neg(x) y = Frobnicate(h, k) }"
    served, x = server.serve(model(graph), output="h"), np.float32([1])
    assert served.infer({"x": x})["h"] == served.infer({"x": x, "k": x})["h"] == [-1]


def test_input_option_states_and_narrows(server):
    proto = model('(float[] "x:0") => (float[] y) { y = Neg("x:0") }')
    served = server.serve(proto, input="x:0:FP32:-1x3")
    assert served.metadata()["inputs"] == [{"name": "x:0", "datatype": "FP32", "shape": [-1, 3]}]
    assert served.engine["batching"]
    assert served.post({"x:0": floats(1, 4)}).status_code == 400
    assert server.serve(mlp(), input="x:FP32:2x-1").metadata()["outputs"][0]["shape"] == [2, 4]


@pytest.mark.parametrize(
    "stated", ["x:FP32:1x95", "x:INT64:1x96", "x:FP32:1", "x:FP32:1x96x1", "z:FP32:1"]
)
def test_input_option_cannot_contradict_the_model(server, stated):
    code, message = server.refusal(mlp(), input=stated)
    assert (code, "input=" in message) == ("invalid_model", True)


def test_the_provider_that_really_runs_is_reported(server):
    assert server.serve(mlp(), device="cpu").engine["provider"] == "CPUExecutionProvider"
    assert server.serve(mlp()).engine["device"] == ("cuda" if HAS_GPU else "cpu")


@pytest.mark.skipif(HAS_GPU, reason="this machine has a GPU")
def test_cuda_without_a_gpu_is_an_error(server):
    assert server.refusal(mlp(), device="cuda")[0] == "device_unavailable"


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_cuda_gives_full_precision(server):
    served, inputs = server.serve(mlp(), device="cuda"), {"x": floats(64, 96)}
    assert served.engine["provider"] == "CUDAExecutionProvider"
    assert_close(served.infer(inputs), reference(mlp(), inputs))


ENDLESS = model(
    """(float[1] x) => (float[1] y) {
        go = Constant <value = bool {1}> ()
        y = Loop ("", go, x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
            d = Identity(c)
            w = Neg(v)
        }>
    }"""
)


def test_compile_limits(start):
    server = start("--compile-timeout", "1", "--compile-memory", "1GiB")
    code, message = server.refusal(ENDLESS)
    assert (code, "--compile-timeout" in message) == ("compile_limit", True)
    assert server.serve(mlp(), device="cpu").status["state"] == "ready"
