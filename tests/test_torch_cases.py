"""Public and recorded PyTorch files."""

import numpy as np
import pytest
import torch

from tests.conversions import is_compiled
from tests.data import CORPUS, DATA, needs_data
from tests.networks import assert_close, floats
from tests.torch_models import own_warnings

pytestmark = [needs_data, own_warnings]

CASES = sorted([*DATA.glob("cases/ts_*/model.pt"), *DATA.glob("cases/pt2_*/model.pt2")])
BLOCKED_BY = {
    "ts_script_fft": "aten::fft_rfft",
    "ts_script_inv": "aten::linalg_inv",
    "ts_script_transformer": "aten::",
}
X, Y = floats(3, 2), floats(3, 2, seed=1)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.parent.name)
def test_recorded_outputs(server, path):
    inputs, outputs = (dict(np.load(path.parent / f"{end}puts.npz")) for end in ("in", "out"))
    served = server.serve(path.read_bytes())
    assert_close(served.infer(inputs), outputs)
    assert served.report["verification"]["reference"] == "torch"
    if op := BLOCKED_BY.get(path.parent.name):
        assert served.engine["runtime"] == "torch"
        assert op in served.engine["fallback_reason"]
    else:
        assert is_compiled(served)


@pytest.mark.parametrize(
    ("name", "options", "inputs", "outputs"),
    [
        ("foo", {}, {"x": X, "y": Y}, [2 * X + Y + 42]),
        ("foo1", {}, {"x": X[0], "y": Y}, [2 * X[0] + Y]),
        ("foo2", {}, {"x": X, "y": Y}, [2 * X + Y, X - Y]),
        ("foo3", {}, {"x": X}, [X.prod(0)]),
        ("foo4", {}, {"x_0": 2.0, "x_1": 3.0, "x_2": 4}, [np.array(14.0)]),
        ("foo5", {}, {"xs": ["foo", "quux"]}, [np.array(["fo", "quu"], object)]),
        ("foo8", {"signature": "generate"}, {"foo": X, "bar": Y}, [X, Y]),
    ],
)
def test_small_scripts(server, name, options, inputs, outputs):
    served = server.serve((CORPUS / f"tch-rs/{name}.pt").read_bytes(), **options)
    assert_close(served.infer(inputs), {f"output_{i}": each for i, each in enumerate(outputs)})


@pytest.mark.parametrize(
    ("file", "options", "code", "cause"),
    [
        ("tch-rs/foo6.pt", {}, "unsupported_op", "TorchScriptClass"),
        ("tch-rs/foo7.pt", {}, "invalid_model", "'add_them', 'make_input_object'"),
        ("tch-rs/foo7.pt", {"signature": "add_them"}, "unsupported_op", "InputObject"),
        ("silero-vad/silero_vad.jit", {}, "stateful_model", "'_state'"),
    ],
)
def test_refusals(server, file, options, code, cause):
    refusal = server.refusal((CORPUS / file).read_bytes(), **options)
    assert refusal[0] == code
    assert cause in refusal[1]


def test_method_that_resets_its_state_first(server):
    path = CORPUS / "silero-vad/silero_vad.jit"
    served = server.serve(path.read_bytes(), signature="audio_forward")
    for rate, audio in ((16000, floats(2, 3000) / 8), (8000, floats(1, 700) / 8)):
        expected = torch.jit.load(path).audio_forward(torch.from_numpy(audio), rate)
        assert_close(served.infer({"x": audio, "sr": rate}), {"output_0": expected.numpy()})


def test_state_that_is_passed_in_and_out(server):
    path = CORPUS / "triton-qa/L0_request_cancellation/implicit_state_model/model.pt"
    numbers = {"delay_itrs": [3], "seq_id": [2**40 + 1], "seq_state_in": [7]}
    served = server.serve(path.read_bytes(), input=[f"{name}:INT64:1" for name in numbers])
    for start, source in ((1, "seq_id"), (0, "seq_state_in")):
        outputs = served.infer(numbers | {"seq_start": np.float32([start])})
        assert outputs["output_0"].tolist() == numbers[source]
