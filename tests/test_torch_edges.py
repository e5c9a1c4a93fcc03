"""Where PyTorch's exporters change a model's meaning for inputs unlike the usual ones."""

import numpy as np
import torch
from torch import nn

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
    assert served.engine["runtime"] in ("onnxruntime", "openvino")
    assert_answers(served, Halved(), x=floats(2, 3), k=-3)


def test_a_write_through_a_view_in_a_loop_that_no_trial_enters(server):
    assert_answers(server.serve(scripted(ZeroedTail())), ZeroedTail(), x=floats(1, 2003))


def test_a_negative_id_is_not_counted_from_the_end(server):
    net = nn.Embedding(10, 4)
    served = server.serve(traced(net, torch.tensor([[1, 2, 3]])))
    assert served.engine["runtime"] in ("onnxruntime", "openvino")
    assert_answers(served, net, input=np.array([[0, 9]]))
    assert "from 0 up, got -1" in served.post({"input": np.array([[-1, 2]])}).json()["error"]
