"""PyTorch checkpoints in the `checkpoint` part, against the optimizers that wrote them."""

import argparse
import io

import numpy as np
import pytest
import torch
from torch import nn, optim

from tests.networks import scale
from tests.optimizers import assert_holds, download, inspect, roles, values

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def train(net, optimizer):
    for _ in range(3):
        optimizer.zero_grad()
        net(torch.randn(5, 3, dtype=net[0].weight.dtype)).square().sum().backward()
        optimizer.step()
    return optimizer.state_dict()


def saved(content, save=torch.save, **options):
    buffer = io.BytesIO()
    save(content, buffer, **options)
    return buffer.getvalue()


def parts(checkpoint, model=None):
    content = checkpoint if isinstance(checkpoint, bytes) else saved(checkpoint)
    return {"model": model or scale(2).SerializeToString(), "checkpoint": content}


def test_adamw_beside_its_model(server):
    net = network()
    optimizer = optim.AdamW(net.parameters(), 0.02, (0.8, 0.95), weight_decay=0.1)
    extras = {"args": argparse.Namespace(seed=1), "best": np.float64(0.5), "losses": np.ones(2)}
    checkpoint = {"optimizer": train(net, optimizer)} | extras
    script = saved(torch.jit.trace(net.eval(), torch.ones(2, 3)), torch.jit.save)
    path, document = inspect(server, files=parts(checkpoint, script))

    assert (document["optimizer"], document["step"]) == ("adamw", 3)
    [note] = document["notes"]
    assert "told apart by position" in note
    expected = {"learning_rate": 0.02, "beta1": 0.8, "beta2": 0.95, "weight_decay": 0.1}
    assert values(document).items() >= (expected | {"epsilon": 1e-8}).items()
    kinds = {"step": "step", "exp_avg": "first_moment", "exp_avg_sq": "second_moment"}
    tensors, owners = {}, {}
    for index, (weight, parameter) in enumerate(net.named_parameters()):
        for key, kind in kinds.items():
            name = f"optimizer/state/{index}/{key}"
            tensors[name], owners[name] = optimizer.state[parameter][key].numpy(), (kind, weight)
    assert roles(document["state"]) == owners
    assert_holds(server, path, document, tensors)


def test_groups_are_tied_only_where_shapes_tell(server):
    net = network()
    groups = [
        {"params": [p for p in net.parameters() if p.ndim == rank], "lr": rank / 8}
        for rank in (2, 1)
    ]
    state = train(net, optim.SGD(groups, momentum=0.9))
    checkpoint = {"state_dict": net.state_dict(), "optimizer_states": [state]}
    old_format = saved(checkpoint, _use_new_zipfile_serialization=False)
    _, document = inspect(server, files=parts(old_format))
    assert (document["optimizer"], document["step"]) == ("sgd", None)
    assert list(roles(document["state"]).values()) == [
        ("momentum", weight) for weight in ("0.weight", "2.weight", None, None, None, "2.bias")
    ]
    assert "named_parameters" in document["notes"][0]
    rates = [h["value"] for h in document["hyperparameters"] if h["kind"] == "learning_rate"]
    assert rates == [0.25, 0.125]


def test_every_optimizer_is_told_from_the_others(server):
    names = [
        "ASGD",
        "Adadelta",
        "Adafactor",
        "Adagrad",
        "Adam",
        "Adamax",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
    ]
    net = network().bfloat16()
    checkpoint = {name: train(net, getattr(optim, name)(net.named_parameters())) for name in names}
    checkpoint["Own"] = {"state": {0: {"odd": torch.ones(2)}}, "param_groups": [{"params": [0]}]}
    path, document = inspect(server, files=parts(checkpoint))
    assert document["optimizer"].split("+") == [*sorted(map(str.lower, names)), "unknown"]
    found = roles(document["state"])
    assert found["Adagrad/state/1/sum"] == ("sum_of_squares", "0.bias")
    assert found["Own/state/0/odd"] == ("unknown", None)
    bits = checkpoint["Adam"]["state"][0]["exp_avg"].view(torch.int16).numpy()
    assert download(server, path, "Adam/state/0/exp_avg").tobytes() == bits.tobytes()


def test_a_tensor_that_only_pretends_to_be_huge_is_not_stored(server):
    state = {0: {"exp_avg": torch.ones(1).expand(1 << 34), "step": 2}}
    _, document = inspect(server, files=parts({"state": state, "param_groups": [{"params": [0]}]}))
    assert [each["stored"] for each in document["state"]] == [False, True]
    assert any("far larger than the upload" in note for note in document["notes"])


@pytest.mark.parametrize(
    ("checkpoint", "code", "words"),
    [
        (b"some text", "invalid_model", "not a PyTorch checkpoint"),
        ({"weight": torch.ones(2)}, "invalid_model", "holds no optimizer state"),
        ({"state": 1, "param_groups": 2}, "invalid_model", "not those of an optimizer"),
        (saved([1], _use_new_zipfile_serialization=False)[:-9], "invalid_model", "cut short"),
        ({"model": nn.ReLU()}, "unsafe_model", "'torch.nn.modules.activation.ReLU'"),
    ],
    ids=["text", "weights", "lookalike", "cut", "object"],
)
def test_what_is_not_a_checkpoint_is_refused(server, checkpoint, code, words):
    refusal = server.refusal(files=parts(checkpoint))
    assert (refusal[0], words in refusal[1]) == (code, True), refusal
