"""PyTorch files that would give wrong answers if served as they are, or that cannot be served."""

import argparse

import pytest
import torch
from torch import Tensor, nn

from tests.conversions import is_compiled
from tests.networks import floats
from tests.torch_models import (
    assert_answers,
    edited,
    exported,
    own_warnings,
    saved,
    scripted,
    traced,
)

pytestmark = own_warnings

X = torch.ones(4, 5, 8)
SAVERS = {
    "script": scripted,
    "trace": lambda module: traced(module, X),
    "export": lambda module: exported(module, X),
}


class Training(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(5), nn.Dropout()
        self.norm.momentum = 0.0  # Or else tracing would move the statistics after they are saved.
        self.per_batch = nn.BatchNorm1d(5, track_running_stats=False)

    def forward(self, x):
        x = self.drop(self.norm(x)) + self.per_batch(x)
        dropout = 0.5 if self.training else 0.0
        return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=dropout)


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_train_mode_is_turned_off(server, save):
    served = server.serve(save(net := Training()))
    assert served.report["verification"]["cases"]
    assert_answers(served, net, x=floats(4, 5, 8))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(2))

    def forward(self, x):
        self.calls[0].add_(1)
        return x * (self.calls[0] < 1000)


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_state_is_named_though_no_trial_shows_it(server, save):
    code, message = server.refusal(save(nn.Sequential(Counting())))
    assert code == "stateful_model"
    assert "'0.calls'" in message


class Placed(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(8, 2)

    def forward(self, x):
        return self.dense(x) + torch.ones(2, device="cpu")


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_saved_on_a_gpu(server, save):
    def to_gpu(name, data):
        if "sample_inputs" in name:
            return edited(data, to_gpu)
        data = data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:0")
        data = data.replace(b'device("cpu")', b'device("cuda:0")')
        return data.replace(b'"type": "cpu", "index": null', b'"type": "cuda", "index": 0')

    archive = edited(save(net := Placed()), to_gpu)
    assert b"cuda" in archive
    assert_answers(server.serve(archive), net, x=floats(4, 5, 8))


class Checked(nn.Module):
    def forward(self, x):
        if x.max() > 1000:
            raise ValueError("too bright")
        return x / 1000


def test_a_check_of_values_is_not_compiled_away(server):
    served = server.serve(scripted(net := Checked()))
    assert_answers(served, net, x=floats(3))
    error = served.post({"x": floats(3) + 2000}).json()["error"]
    assert error == "the model rejected these inputs: too bright"


class Rescaling(nn.Module):
    def forward(self, x):
        y = x.clone()
        if x.max() > 500:
            y.view(-1).div_(255)
        return y


def test_a_write_through_a_view_in_a_branch_that_no_trial_takes(server):
    assert_answers(server.serve(scripted(net := Rescaling())), net, x=floats(3, 2) + 1000)


class Doubling(nn.Module):
    def forward(self, x):
        while x.abs().sum() < 100:
            x = x * 2
        return x


def test_a_loop_that_some_trials_never_leave(server):
    served = server.serve(scripted(net := Doubling()))
    assert is_compiled(served)
    assert_answers(served, net, x=floats(2, 3))


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


def test_random_model_stays_random(server):
    served = server.serve(scripted(Noisy()))
    assert "aten::randn_like is random" in served.report["verification"]["skipped"]
    first, second = (served.infer({"x": floats(9)})["output_0"] for _ in range(2))
    assert (first != second).all()


class Saving(nn.Module):
    def forward(self, x):
        torch.save(x, "seen.pt")
        return x


class Summing(nn.Module):
    def forward(self, parts: dict[str, Tensor]):
        return torch.stack(list(parts.values())).sum(0)


def with_pickled_object():
    content = saved(argparse.Namespace(), torch.save)
    archive = exported(nn.ReLU(), X)
    return edited(archive, lambda name, data: content if "sample_inputs" in name else data)


def with_code_for_a_size():
    archive = exported(nn.ReLU(), X, dynamic_shapes=({0: torch.export.Dim("rows")},))
    return edited(archive, lambda _, data: data.replace(b"Symbol(", b"print("))


def with_foreign_op():
    return edited(scripted(Noisy()), lambda _, data: data.replace(b"torch.randn_", b"ops.vision."))


@pytest.mark.parametrize(
    ("make", "code", "cause"),
    [
        (lambda: saved(Placed().state_dict(), torch.save), "unknown_format", "state_dict"),
        (lambda: saved(Placed(), torch.save), "unknown_format", "pickled PyTorch module"),
        (
            lambda: saved(Placed(), torch.save, _use_new_zipfile_serialization=False),
            "unknown_format",
            "torch.jit.trace",
        ),
        (lambda: scripted(Placed())[:-200], "invalid_model", "cut short"),
        (lambda: scripted(Saving()), "unsafe_model", "aten::save"),
        (lambda: scripted(Summing()), "inputs_needed", "'parts'"),
        (with_pickled_object, "unsafe_model", "argparse.Namespace"),
        (with_code_for_a_size, "unsafe_model", "print("),
        (with_foreign_op, "unsupported_op", "vision::like"),
    ],
)
def test_refusals(server, make, code, cause):
    refusal = server.refusal(make())
    assert refusal[0] == code
    assert cause in refusal[1]
