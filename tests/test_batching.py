"""A caller's answer never depends on another caller's data."""

import asyncio

import numpy as np
import pytest

from tensorkiln.compiler.batching import check_by_running
from tensorkiln.compiler.rows import Coupled
from tensorkiln.compiler.trials.cases import Case
from tensorkiln.documents import EngineInfo
from tensorkiln.errors import InferenceFailed
from tensorkiln.serving.batcher import Batcher
from tensorkiln.serving.scheduler import Scheduler
from tensorkiln.tensors import Signature, TensorSpec
from tests.networks import assert_close, floats, mlp, model, reference
from tests.sockets import all_at_once

WEIGHTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "at0": [0],
    "at1": [1],
    "two": [2],
    "four": [4],
    "rest": [-1],
    "far": [2**62],
    "back": [-(2**62)],
    "pairs": [-1, 2],
    "fours": [-1, 4],
    "across": [4, -1],
    "big": np.float32(1e6),
    "w": (4, 4),
    "lstm_w": (1, 12, 2),
    "lstm_r": (1, 12, 3),
}
ROWS = "s = Shape(x) n = Gather(s, at0) "
NUMBERS = "s = Shape(x) n = Gather(s, zero) r = Range(zero, n, one) "

COUPLED = {
    "mean": "m = ReduceMean(x, at0) y = Sub(x, m)",
    "global max": "m = ReduceMax(x) y = Div(x, m)",
    "softmax": "y = Softmax <axis = 0> (x)",
    "softmax, transposed": "t = Transpose(x) s = Softmax(t) y = Transpose(s)",
    "layer norm": "y = LayerNormalization <axis = 0> (x, big)",
    "cumulative sum": "y = CumSum(x, zero)",
    "gram matrix": "t = Transpose(x) g = MatMul(t, x) y = MatMul(x, g)",
    "all pairs": "t = Transpose(x) g = MatMul(x, t) y = ReduceMax(g, at1)",
    "einsum": 'y = Einsum <equation = "ni,mi->n"> (x, x)',
    "reversal": "y = Slice(x, rest, back, at0, rest)",
    "first row": "f = Gather(x, at0) y = Sub(x, f)",
    "scramble": "r = Reshape(x, across) y = Transpose(r)",
    "scramble back": "t = Transpose(x) y = Reshape(t, fours)",
    "dynamic quantization": "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
    "row count": ROWS + "f = Cast <to = 1> (n) y = Div(x, f)",
    "row number": NUMBERS + "u = Unsqueeze(r, at1) f = Cast <to = 1> (u) y = Add(x, f)",
    "next row": NUMBERS + "p = Sub(r, one) y = Gather(x, p)",
    "interpolation": 'k = Constant <value_floats = [1.0, 2.0]> () y = Resize <mode = "linear"> '
    '(x, "", k)',
    "only past 1e6": "m = ReduceMax(x) c = Greater(m, big) n = Neg(x) y = Where(c, n, x)",
    "only past 2^62 rows": ROWS + "c = Greater(n, far) m = Neg(x) y = Where(c, m, x)",
    "rows as time": "s = Constant <value_ints = [-1, 2, 2]> () r = Reshape(x, s) "
    "y = LSTM <hidden_size = 3> (r, lstm_w, lstm_r)",
    "two rows out for one in": "y = Reshape(x, pairs)",
}
INDEPENDENT = {
    "softmax, transposed": "t = Transpose(x) s = Softmax <axis = 0> (t) y = Transpose(s)",
    "folded and unfolded": "r = Reshape(x, pairs) s = Softmax(r) y = Reshape(s, fours)",
    "computed shape": ROWS + "t = Concat <axis = 0> (n, two, rest) y = Reshape(x, t)",
    "class token": ROWS
    + "t = Concat <axis = 0> (n, four) e = Expand(big, t) y = Concat <axis = 1> (e, x)",
    "own row by number": NUMBERS + "y = Gather(x, r)",
    "padding, as torch spells it": "p = Constant <value = int64[2, 2] {1, 1, 0, 0}> () "
    "r = Slice(p, rest, back, at0, rest) t = Transpose(r) f = Reshape(t, rest) y = Pad(x, f)",
    "static quantization": "z = Constant <value = uint8 {128}> () q = QuantizeLinear(x, big, z) "
    "s = com.microsoft.QLinearAdd(q, big, z, q, big, z, big, z) y = DequantizeLinear(s, big, z)",
    "weights first": "t = Transpose(x) p = MatMul(w, t) y = Transpose(p)",
    "einsum": 'y = Einsum <equation = "...i,ij->...j"> (x, w)',
    "whole slice": "y = Slice(x, at0, far, at0)",
    "top k": "y, i = TopK(x, two)",
    "lstm": "s = Constant <value_ints = [-1, 2, 2]> () r = Reshape(x, s) "
    "t = Transpose <perm = [1, 0, 2]> (r) a, h = LSTM <hidden_size = 3> (t, lstm_w, lstm_r) "
    "y = Squeeze(h, at0)",
}


def network(body):
    return model(f"(float[N, 4] x) => (float[] y) {{ {body} }}", **WEIGHTS)


def check_concurrent_answers(server, served, proto):
    requests = [
        {"x": floats(1 + seed % 3, 4, seed=seed) * 10.0 ** (seed % 8)} for seed in range(24)
    ]
    for inputs, outputs in zip(requests, all_at_once(server, served, requests), strict=True):
        assert_close(outputs, reference(proto, inputs))


@pytest.mark.parametrize("name", COUPLED)
def test_coupled_rows_are_never_merged(server, name):
    served = server.serve(network(COUPLED[name]), device="cpu")
    assert not served.engine["batching"]
    # It is the analysis that must notice, since trial runs miss some of these.
    assert served.engine["batching_reason"].startswith(("node '", "output 'y'")), served.engine
    check_concurrent_answers(server, served, network(COUPLED[name]))


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_merged(server, name):
    served = server.serve(network(INDEPENDENT[name]))
    assert served.engine["batching"], served.engine
    check_concurrent_answers(server, served, network(INDEPENDENT[name]))


def test_a_reshape_that_is_right_only_at_some_lengths(server):
    graph = """(float[N, L] x) => (float[] y) {
        r = Reshape(x, pairs) m = Softmax(r) s = Shape(x) y = Reshape(m, s)
    }"""
    assert "regroups" in server.serve(model(graph, pairs=[-1, 2])).engine["batching_reason"]


def test_a_mask_that_is_indexed_by_row_number_is_merged_only_if_it_fits_its_ids(server):
    # As transformers exports it. With too short a mask, a row would read on into the next one.
    graph = """(float[N, L] ids, float[N, L] mask) => (float[] y) {
        size = Shape(ids) rows = Gather(size, zero) length = Gather(size, one)
        row = Range(zero, rows, one) column = Unsqueeze(row, at1)
        position = Range(zero, length, one)
        width = Shape <start = 1> (mask) start = Mul(column, width) index = Add(start, position)
        flat = Reshape(mask, rest) picked = Gather(flat, index) y = Mul(ids, picked)
    }"""
    served = server.serve(model(graph, **WEIGHTS))
    assert served.engine["batching"] and served.engine["batching_aligned"]
    short = {"ids": floats(1, 3), "mask": floats(1, 2)}
    whole = {"ids": floats(1, 3), "mask": floats(1, 3)}
    for _ in range(3):
        outputs = all_at_once(server, served, [short, whole] * 8)
        assert all(each["code"] == "inference_failed" for each in outputs[::2])
        assert all((each["y"] == floats(1, 3) ** 2).all() for each in outputs[1::2])


@pytest.mark.parametrize(("shape", "merged"), [("N, 1, 3, 3", True), ("N, 3, 3", False)])
def test_an_attention_mask_must_have_its_rows_on_the_batch_axis(server, shape, merged):
    graph = f"(float[N, 2, 3, 4] x, bool[{shape}] m) => (float[] y) {{ y = Attention(x, x, x, m) }}"
    engine = server.serve(model(graph, 23)).engine
    assert (engine["batching"], "lines the rows up" in engine["batching_reason"]) == (
        merged,
        not merged,
    )


def test_a_model_of_any_rank_is_merged_only_at_the_rank_that_was_proven(server):
    proto = model("(float[] x) => (float[] y) { y = Softmax(x) }")
    served = server.serve(proto)
    assert served.engine["batching"]
    requests = [{"x": floats(*shape, seed=seed)} for seed in range(8) for shape in ([3], [2, 3])]
    for _ in range(3):
        for inputs, outputs in zip(requests, all_at_once(server, served, requests), strict=True):
            assert_close(outputs, reference(proto, inputs))


def test_a_comparison_of_weights_in_an_old_opset(server):
    graph = "(float[N, 4] x) => (float[] y) { c = GreaterOrEqual(a, b) y = Where(c, x, a) }"
    assert server.serve(model(graph, 14, a=(4,), b=(4,))).engine["batching"]


def test_batching_option(server):
    assert server.serve(mlp()).engine["batching"]
    assert not server.serve(mlp(), batching="off").engine["batching"]


def test_a_bad_request_fails_alone(server):
    proto = model("(int64[N] id) => (float[N, 3] y) { y = Gather(table, id) }", table=(10, 3))
    served = server.serve(proto)
    assert served.engine["batching"]
    requests = [{"id": np.array([index])} for index in [1, 2, 99, 3] * 10]
    for _ in range(3):
        for inputs, outputs in zip(requests, all_at_once(server, served, requests), strict=True):
            if inputs["id"] == 99:
                assert outputs["code"] == "inference_failed"
            else:
                assert_close(outputs, reference(proto, inputs))


class Function:
    """An engine that is plain NumPy, and notes the size of each run."""

    loaded = True

    def __init__(self, function):
        self.function, self.runs = function, []

    def run(self, inputs, *, spread=False, cancel=None):
        self.runs.append(inputs["x"].shape)
        if (inputs["x"] == 13).any():
            raise InferenceFailed("unlucky")
        return {"y": self.function(inputs["x"])}


@pytest.mark.parametrize(
    "function", [lambda x: x - x.mean(axis=0), lambda x: x * (1 + (np.abs(x).max() > 1000))]
)
def test_running_catches_an_engine_that_couples_what_its_graph_did_not(function):
    case = Case("test", {"x": floats(3, 4)}, {"y": function(floats(3, 4))})
    with pytest.raises(Coupled, match="answer changes"):
        check_by_running(Function(function), [case])


@pytest.mark.parametrize("steady", [True, False])
def test_waiting_requests_share_a_run_by_shape(steady):
    engine = Function(np.negative)
    engine.info = EngineInfo.model_construct(
        batching=True, steady=steady, device="cpu", runtime="onnxruntime"
    )
    spec = TensorSpec(name="x", datatype="FP32", shape=(-1, -1))
    engine.signature = Signature(inputs=[spec], outputs=[])
    batcher = Batcher(engine)
    arrays = [np.full((1, 2 + value % 2), value, np.float32) for value in range(40)]

    async def rounds():
        scheduler = Scheduler(cores=2)
        for _ in range(3):
            futures = [asyncio.get_running_loop().create_future() for _ in arrays]
            for array, future in zip(arrays, futures, strict=True):
                scheduler.submit(batcher, {"x": array}, future.set_result)
            results = await asyncio.gather(*futures)
        return results

    for array, result in zip(arrays, asyncio.run(rounds()), strict=True):
        assert str(result) == "unlucky" if array[0, 0] == 13 else (result["y"] == -array).all()
    assert {width for rows, width in engine.runs if rows > 1} == {2, 3}
