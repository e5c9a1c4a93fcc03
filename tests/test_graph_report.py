"""What the compile report says of the optimizer's passes and of where the time goes."""

import itertools

import numpy as np
import pytest

from tests.graphs import graph, ops, wires
from tests.networks import mlp, model


def test_each_pass_tells_what_it_removed_and_fused(server):
    proto = model(
        """(float[N, 96] x) => (float[N, 64] y) {
            same = Identity(x)
            bias = Neg(b)
            product = MatMul(same, w)
            sums = Add(product, bias)
            y = Relu(sums)
        }""",
        w=(96, 64),
        b=(64,),
    )
    served = server.serve(proto, device="cpu")
    basic, extended, last = passes = served.report["passes"]
    assert basic["removed"] == {"Identity": 1, "Neg": 1, "MatMul": 1, "Add": 1}
    assert basic["fused"] == [{"ops": ["MatMul", "Add"], "into": "Gemm", "count": 1}]
    assert extended["added"] == {"FusedGemm": 1}
    assert extended["fused"] == [{"ops": ["Gemm", "Relu"], "into": "FusedGemm", "count": 1}]
    assert (basic["nodes_before"], last["nodes_after"]) == (5, len(ops(graph(served))))
    assert all(a["nodes_after"] == b["nodes_before"] for a, b in itertools.pairwise(passes))


def test_the_profile_finds_the_slow_op(server):
    nodes = "a = MatMul(x, w) b = MatMul(a, w) y = Neg(b)"
    proto = model(f"(float[256, 512] x) => (float[256, 512] y) {{ {nodes} }}", w=(512, 512))
    served = server.serve(proto)
    profile = served.report["profile"]
    assert [(each["op"], each["calls"]) for each in profile["ops"]] == [("MatMul", 2), ("Neg", 1)]
    assert profile["ops"][0]["provider"] == served.engine["provider"]
    assert sum(each["seconds"] for each in profile["ops"]) == pytest.approx(profile["seconds"])
    assert "[256, 512]" in profile["inputs"]


def loop(trips, size):
    body = f"""l (int64 i, bool c, float[{size}, {size}] v) => (bool d, float[{size}, {size}] w) {{
        d = Identity(c)
        square = MatMul(v, v)
        w = Tanh(square)
    }}"""
    ends = f"(float[{size}, {size}] x) => (float[{size}, {size}] y)"
    return model(f"{ends} {{ y = Loop(trips, , x) <body = {body}> }}", trips=np.int64(trips))


def test_a_body_is_not_counted_twice(server):
    times = {each["op"]: each for each in server.serve(loop(5, 256)).report["profile"]["ops"]}
    assert (times["Loop"]["calls"], times["MatMul"]["calls"]) == (1, 5)
    assert times["Loop"]["seconds"] < times["MatMul"]["seconds"]


def test_a_long_loop_is_served_without_a_profile(server):
    served = server.serve(loop(50_000, 1))
    assert (served.report["profile"], served.engine["optimization"]) == (None, "all")


def test_a_size_that_values_decide_is_not_shown_as_fixed(server):
    nodes = (
        "found = NonZero(x) real = Cast<to=1>(found) soft = com.microsoft.Gelu(real) y = Neg(soft)"
    )
    served = server.serve(model(f"(float[4] x) => (float[1, M] y) {{ {nodes} }}"))
    assert next(shape for source, _, _, shape in wires(graph(served)) if source == "Gelu")[1] == -1


def test_without_optimization_nothing_changes(server):
    (only,) = server.serve(mlp(), optimize="none").report["passes"]
    assert (only["removed"], only["added"], only["fused"]) == ({}, {}, [])


def test_a_model_that_is_served_untouched_has_its_graph(server):
    served = server.serve(model("(float[4] x) => (float[4] y) { y = RandomUniformLike(x) }"))
    assert (served.report["passes"], served.report["profile"]) == ([], None)
    assert graph(served)["nodes"][1]["provider"] == served.engine["provider"]
