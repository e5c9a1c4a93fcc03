"""Generated inputs must show up an engine that is wrong, and must not condemn one that is right."""

import numpy as np

from tests.networks import floats, model


def test_integers_are_varied_enough_to_show_a_wrong_fusion(server):
    """ONNX Runtime rewrites (1 / a) * b as b / a, which is another number for integers."""
    graph = "(int64[N] a, int64[N] b) => (int64[N] y) { r = Div(one, a)\n y = Mul(r, b) }"
    served = server.serve(model(graph, one=np.array(1)))
    assert served.infer({"a": [2, -3, 1], "b": [10, 900, 7]})["y"].tolist() == [0, 0, 7]


def test_normalized_images_keep_every_optimization(server):
    graph = """(float[N, 3, H, W] x) => (float[N, 16, _, _] y) {
        first = Conv(x, w1, b)
        normal = InstanceNormalization(first, b, b)
        second = Conv(normal, w2, b)
        y = InstanceNormalization(second, b, b)
    }"""
    weights = {"w1": floats(16, 3, 3, 3), "w2": floats(16, 16, 3, 3), "b": floats(16)}
    assert server.serve(model(graph, **weights)).engine["optimization"] == "all"
