"""The inputs and outputs that are worked out for TorchScript and exported programs."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from tests.conversions import is_compiled
from tests.networks import assert_close, floats, npz
from tests.torch_models import (
    assert_answers,
    edited,
    exported,
    inputs_of,
    own_warnings,
    scripted,
    traced,
)

pytestmark = own_warnings


def compiled(server, model=None, **options):
    served = server.serve(model, **options)
    assert is_compiled(served), served.engine["fallback_reason"]
    return served


def test_script_without_shapes_takes_every_rank(server):
    net = nn.Sequential(nn.Linear(24, 5), nn.Softmax(-1))
    served = compiled(server, scripted(net))
    assert served.metadata()["outputs"][0]["parameters"]["any_rank"]
    for shape in ([24], [3, 24], [2, 1, 4, 3, 2, 24]):
        assert_answers(served, net, input=floats(*shape))
    assert served.post({"input": floats(3, 23)}).json()["code"] == "inference_failed"


def test_image_size_is_found_by_trial(server):
    net = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten(), nn.Linear(2 * 43 * 43, 4))
    served = compiled(server, scripted(net))
    assert inputs_of(served) == {"input": ("FP32", [-1, 3, 45, 45])}
    assert served.engine["batching"]
    assert_answers(served, net, input=floats(5, 3, 45, 45))


class Digits(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.dense = nn.Conv2d(1, 2, 5), nn.Linear(72, 10)

    def forward(self, image):
        return self.dense(nn.functional.max_pool2d(self.conv(image), 4).view(-1, 72))


def test_a_view_that_would_spill_into_rows(server):
    net = Digits()
    served = compiled(server, traced(net, torch.ones(64, 1, 28, 28)))
    assert inputs_of(served) == {"image": ("FP32", [-1, 1, 28, 28])}
    assert served.engine["batching"]
    assert_answers(compiled(server, scripted(net)), net, image=floats(3, 1, 28, 28))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.gru = nn.Embedding(50, 6), nn.GRU(6, 4, batch_first=True)

    def forward(self, words, skipped):
        return self.gru(self.words(words))[0].masked_fill(skipped.unsqueeze(-1), 0)


def test_types_are_told_from_their_uses(server):
    served = compiled(server, scripted(net := Tagger()))
    assert [datatype for datatype, _ in inputs_of(served).values()] == ["INT64", "BOOL"]
    assert_answers(served, net, words=np.arange(45).reshape(5, 9), skipped=floats(5, 9) > 0)


class Joined(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.dense = nn.Linear(width, 2)

    def forward(self, a, b):
        return {"score": self.dense(torch.cat([a, b], 1))}


@pytest.mark.parametrize("width", [16, 101])
def test_sizes_that_trials_cannot_tell_stay_free(server, width):
    served = server.serve(scripted(net := Joined(width)))
    assert_answers(served, net, a=floats(3, 5), b=floats(3, width - 5))


def test_samples_and_stated_inputs_give_the_shapes(server):
    archive, a, b = scripted(net := Joined(101)), floats(9, 5), floats(9, 96)
    sampled = compiled(server, files={"model": archive, "samples": npz(a=a, b=b.astype(float))})
    stated = compiled(server, archive, input=["a:FP32:-1x5", "b:FP32:-1x96"])
    for served in (sampled, stated):
        assert inputs_of(served) == {"a": ("FP32", [-1, 5]), "b": ("FP32", [-1, 96])}
        assert served.engine["batching"]
        assert_answers(served, net, a=a, b=b)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=True)

    def forward(self, x, state):
        return self.lstm(x, state)


def test_sizes_that_are_tied_across_inputs(server):
    net, state = Recurrent(), (torch.ones(1, 1, 4), torch.ones(1, 1, 4))
    served = compiled(server, traced(net, torch.ones(1, 5, 3), state))
    shapes = {name: shape for name, (_, shape) in inputs_of(served).items()}
    assert list(shapes.values()) == [[-1, -1, 3], [1, -1, 4], [1, -1, 4]]
    x, h, c = floats(6, 2, 3), floats(1, 6, 4), floats(1, 6, 4, seed=1)
    outputs = served.infer(dict(zip(shapes, (x, h, c), strict=True)))
    expected = net(torch.tensor(x), (torch.tensor(h), torch.tensor(c)))[1][1].detach().numpy()
    assert_close({"c": outputs["output_2"]}, {"c": expected})


class Settings(nn.Module):
    def forward(self, x, shift: Tensor | None = None, scale: float = 2.5, flip: bool = False):
        if shift is not None:
            x = x + shift
        return -x * scale if flip else x * scale


def test_optional_arguments(server):
    served, x = compiled(server, scripted(Settings())), floats(2, 3)
    for more, expected in (
        ({}, x * 2.5),
        ({"shift": x[0]}, (x + x[0]) * 2.5),
        ({"scale": 4.0, "flip": True}, x * -4),
    ):
        assert_close(served.infer({"x": x} | more), {"output_0": expected})


class Extremes(NamedTuple):
    low: Tensor
    high: Tensor


class Nested(nn.Module):
    def forward(self, batch: dict[str, Tensor]):
        x = batch["left"] - batch["right"]
        return [x, -x], {"total": x.sum(-1)}, Extremes(x.amin(-1), x.amax(-1)), x.size(0)

    @torch.jit.export
    def halves(self, x):
        return [row / 2 for row in x.unbind(0)]


def test_nested_arguments_and_results(server):
    archive, x = scripted(Nested()), floats(4, 3)
    inputs = {"left": 2 * x, "right": x}
    expected = {"output_0": x, "output_1": -x, "total": x.sum(1), "low": x.min(1)}
    expected |= {"high": x.max(1), "output_5": np.array(4)}
    assert_close(compiled(server, archive).infer(inputs), expected)
    chosen = compiled(server, archive, output=["high", "output_1"])
    assert_close(chosen.infer(inputs), {"high": x.max(1), "output_1": -x})


def test_method_whose_list_varies_in_length(server):
    served = server.serve(scripted(Nested()), signature="halves")
    assert_close(served.infer({"x": floats(7, 2)}), {"output_0": floats(7, 2) / 2})


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(30, 4)

    def forward(self, tokenIds, extra, power):
        scores = self.words(tokenIds).mean(1) ** power + extra["bias"]
        return {"scores": scores, "best": scores.argmax(1)}


def test_program_with_nested_inputs_and_a_foreign_result_class(server):
    net, rows, length = Classifier(), torch.export.Dim("rows"), torch.export.Dim("length")
    example = (torch.ones(2, 3, dtype=torch.long), {"bias": torch.ones(4)}, 2)
    archive = exported(net, *example, dynamic_shapes=({0: rows, 1: length}, {"bias": None}, None))
    foreign = edited(
        archive,
        lambda _, data: data.replace(
            b'"out_spec": "[1, {\\"type\\": \\"builtins.dict',
            b'"out_spec": "[1, {\\"type\\": \\"a.B',
        ),
    )
    assert b"a.B" in foreign
    served = compiled(server, foreign)
    assert inputs_of(served) == {"tokenIds": ("INT64", [-1, -1]), "bias": ("FP32", [4])}
    ids, bias = np.arange(7)[None], floats(4)
    expected = net(torch.tensor(ids), {"bias": torch.tensor(bias)}, 2)
    outputs = served.infer({"tokenIds": ids, "bias": bias})
    assert_close(outputs, {name: each.detach().numpy() for name, each in expected.items()})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"input": "y:FP32:2"}, "none of the inputs: 'input'"),
        ({"input": "input:FP32:-1x4x4"}, "can only narrow"),
        ({"output": "logits"}, "'output_0'"),
        ({"signature": "predict"}, "among 'forward'"),
    ],
)
def test_options_that_do_not_fit(server, options, cause):
    code, message = server.refusal(traced(nn.Linear(4, 2), torch.ones(1, 4)), **options)
    assert code == "invalid_model"
    assert cause in message
