"""TorchScript IR text."""

import numpy as np
import pytest

from tests.conversions import is_compiled
from tests.networks import assert_close, floats
from tests.test_compile import HAS_GPU

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not HAS_GPU, reason="no GPU"))]
MATMUL_SHAPES = [
    ([3], [3]),
    ([1, 1536], [1536, 2]),
    ([3], [3, 512]),
    ([512], [512, 3]),
    ([512, 3], [3]),
    ([1, 30, 1024], [1024]),
    ([1, 30, 1024], [1024, 214]),
    ([8], [512, 8, 10]),
    ([254, 8], [512, 8, 10]),
    ([10, 3, 512], [10, 512, 214]),
    ([10, 1, 24, 224], [7, 224, 5]),
]


def binary(op):
    return f"graph(%0 : Tensor, %1 : Tensor):\n  %2 : Tensor = {op}(%0, %1)\n  return (%2)"


def compiled(server, text, device):
    served = server.serve(text, device=device)
    assert (is_compiled(served), served.engine["device"]) == (True, device)
    return served


def assert_precise(served, shapes, compute):
    arrays = [floats(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    [result] = served.infer({f"input_{i}": array for i, array in enumerate(arrays)}).values()
    exact = compute(*(array.astype(np.float64) for array in arrays))
    assert result.shape == exact.shape
    assert np.abs(result - exact).max() <= 2e-6 * np.abs(exact).max(), shapes


@pytest.mark.parametrize("device", DEVICES)
def test_one_matmul_serves_every_rank(server, device):
    served = compiled(server, binary("aten::matmul"), device)
    for shapes in MATMUL_SHAPES:
        assert_precise(served, shapes, np.matmul)


@pytest.mark.parametrize("device", DEVICES)
def test_bmm(server, device):
    served = compiled(server, binary("aten::bmm"), device)
    assert_precise(served, ([10, 3, 4], [10, 4, 5]), np.matmul)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "beta", "alpha"), [("int", 1, 1), ("float", 3.3, 2.2)])
def test_addmm(server, device, kind, beta, alpha):
    text = f"""
        graph(%0 : Tensor, %1 : Tensor, %2 : Tensor):
          %3 : {kind} = prim::Constant[value={beta}]()
          %4 : {kind} = prim::Constant[value={alpha}]()
          %5 : Tensor = aten::addmm(%0, %1, %2, %3, %4)
          return (%5)"""
    served = compiled(server, text, device)
    for bias in ([2, 3], [3]):
        assert_precise(served, (bias, [2, 3], [3, 3]), lambda c, a, b: beta * c + alpha * a @ b)


def test_names_types_and_several_results(server):
    served = server.serve("""graph(%ids.1 : Long(2, 3, strides=[3, 1]), %step : int):
          %a : Long(2, 3, strides=[3, 1]) = aten::mul(%ids.1, %step)
          %b : Long(2, 3, strides=[3, 1]) = aten::neg(%ids.1)
          return (%a, %b)""")
    ids = np.arange(20).reshape(4, 5)
    assert_close(served.infer({"ids": ids, "step": 7}), {"output_0": ids * 7, "output_1": -ids})


@pytest.mark.parametrize(
    ("text", "code", "cause"),
    [
        (binary("aten::matmull"), "unsupported_op", "aten::matmull"),
        (binary("aten::matmul").replace("%0, %1)", "%0, %9)"), "missing_input", "%9"),
        (binary("aten::matmul").replace("=", ""), "invalid_model", "expected"),
    ],
)
def test_broken_text(server, text, code, cause):
    refusal = server.refusal(text)
    assert refusal[0] == code
    assert cause in refusal[1]
