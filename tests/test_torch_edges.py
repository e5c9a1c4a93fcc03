"""Where PyTorch's exporters change a model's meaning for inputs unlike the usual ones."""

import numpy as np
import pytest
import torch
from torch import nn

from tensorkiln.formats.torch.interface.clues import asserted_sizes
from tensorkiln.formats.torch.interface.ports import Port
from tensorkiln.formats.torch.interface.survey import Survey
from tensorkiln.runtimes.torch import Raised
from tests.conversions import ODD_VALUES, is_compiled
from tests.networks import floats
from tests.torch_models import assert_answers, exported, own_warnings, scripted, traced

pytestmark = own_warnings


class Bounded(nn.Module):
    def forward(self, x):
        assert x.size(1) <= 100
        return x[:, :100].sum(1)


class SumOrMean(nn.Module):
    def forward(self, x):
        return x.sum(1) if x.shape[1] <= 100 else x.mean(1)


class Halved(nn.Module):
    def forward(self, x, k: int):
        return x * (k // 2)


class ZeroedTail(nn.Module):
    def forward(self, x):
        y = x * 2
        for index in range(2000, x.size(1)):
            y.narrow(1, index, 1).zero_()
        return y


def test_lengths_that_pytorch_refuses_get_no_answer(server):
    free = {"x": {1: torch.export.Dim.AUTO}}
    for net, file in [
        (Bounded(), scripted(Bounded())),
        (SumOrMean(), exported(SumOrMean(), torch.zeros(2, 8), dynamic_shapes=free)),
    ]:
        served = server.serve(file)
        assert_answers(served, net, x=floats(2, 50))
        assert served.post({"x": floats(2, 150)}).status_code == 400


def test_floor_division_of_a_negative_number(server):
    served = server.serve(scripted(Halved()))
    assert is_compiled(served)
    assert_answers(served, Halved(), x=floats(2, 3), k=-3)


def test_a_write_through_a_view_in_a_loop_that_no_trial_enters(server):
    assert_answers(server.serve(scripted(ZeroedTail())), ZeroedTail(), x=floats(1, 2003))


def test_a_negative_id_is_not_counted_from_the_end(server):
    net = nn.Embedding(10, 4)
    served = server.serve(traced(net, torch.tensor([[1, 2, 3]])))
    assert is_compiled(served)
    assert_answers(served, net, input=np.array([[0, 9]]))
    assert "from 0 up, got -1" in served.post({"input": np.array([[-1, 2]])}).json()["error"]


class Reductions(nn.Module):
    def forward(self, x):
        return x.amax(1), x.min(1)[0], x.argmax(1), x.argmin(1), x.log1p(), x.expm1()


class Means(nn.Module):
    def forward(self, x):
        return x.mean(1), x - x.mean(1, keepdim=True)


class Even(nn.Module):
    def forward(self, x):
        assert x.size(1) % 2 == 0
        return x.sum(1)


class Short(nn.Module):
    def __init__(self, positions: int):
        super().__init__()
        self.longest, self.table = 3000, torch.ones(positions)

    def forward(self, x):
        assert x.size(1) > 0 and x.size(1) <= self.longest
        return x + self.table[torch.arange(x.size(1))]


class Between(nn.Module):
    def forward(self, x):
        assert 5 < x.size(1) < 300 and 4000 >= x.size(2) >= 2
        return x.sum(1)


def of_any_size(net, save):
    if save is traced:
        return traced(net, torch.ones(3, 8))
    free = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    return exported(net, torch.ones(3, 8), dynamic_shapes={"x": free})


@pytest.mark.parametrize("save", [traced, exported])
def test_nan_and_values_near_zero(server, save):
    served = server.serve(of_any_size(Reductions(), save))
    assert is_compiled(served)
    assert served.engine["batching"], served.engine["batching_reason"]
    expected = Reductions()(torch.tensor(ODD_VALUES))
    for output, wanted in zip(served.infer({"x": ODD_VALUES}).values(), expected, strict=True):
        np.testing.assert_allclose(output, wanted, rtol=1e-5)


def test_the_mean_of_nothing(server):
    served = server.serve(of_any_size(Means(), traced))
    assert is_compiled(served)
    assert served.engine["batching"], served.engine["batching_reason"]
    assert_answers(served, Means(), x=floats(2, 0))


@pytest.mark.parametrize(
    ("net", "good", "bad", "compiled"),
    [(Even(), 6, 7, False), (Short(4000), 3000, 3001, False), (Short(3000), 3000, 3001, True)],
    ids=["even", "bound", "bound that the ops hold too"],
)
def test_an_assert_on_a_size_keeps_holding(server, net, good, bad, compiled):
    served = server.serve(scripted(net), input="x:FP32:-1x-1")
    assert is_compiled(served) == compiled
    assert_answers(served, net, x=floats(2, good))
    assert served.post({"x": floats(2, bad)}).status_code == 400


def test_asserts_are_tried_without_a_run_at_the_greatest_length():
    net, lengths = Between(), []

    def run(inputs):
        try:
            result = net(torch.tensor(inputs["x"])).numpy()
        except AssertionError:
            raise Raised("out of bounds") from None
        lengths.append(inputs["x"].shape[1])
        return {"y": result}

    survey = Survey(run, [Port("x", ("FP32",), (-1, -1, -1))], layered=False)
    refused = survey.refusals(asserted_sizes(torch.jit.script(net).graph))
    assert {(2, 5, 8), (2, 300, 8), (2, 8, 1), (2, 8, 4001)} <= {x["x"].shape for x in refused}
    assert max(lengths) < 100
