"""Models that no exporter converts run on PyTorch, in a child of the API process."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
from torch import nn

from tests.conversions import is_compiled
from tests.networks import floats
from tests.server import wait_for
from tests.torch_models import assert_answers, exported, own_warnings, scripted

pytestmark = own_warnings


class Inverse(nn.Module):
    def forward(self, x):
        return torch.linalg.inv(x)


class Singular(nn.Module):
    def forward(self, x):
        return torch.linalg.svdvals(x)


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.rfft(x).abs()


def test_life_of_the_child(start):
    server, net, x = start(), Inverse(), floats(2, 3, 3)
    served = server.serve(scripted(net), "inverse")
    assert served.engine["runtime"] == "torch"
    assert "aten::linalg_inv" in served.engine["fallback_reason"]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: assert_answers(served, net, x=floats(n, n)), range(1, 25)))

    [child] = server.confined_children()
    rejected = served.post({"x": x * 0})
    assert (rejected.status_code, rejected.json()["code"]) == (400, "inference_failed")
    assert "singular" in rejected.text
    assert "Traceback" not in rejected.text
    assert server.confined_children() == [child]

    child.kill()
    assert_answers(served, net, x=x)
    [replacement] = server.confined_children()
    assert replacement != child

    server.stop()
    wait_for(lambda: not replacement.is_running() or replacement.status() == psutil.STATUS_ZOMBIE)
    server = start()
    assert_answers(server.model("inverse"), net, x=x)
    assert len(server.confined_children()) == 1
    server.http.delete("/v2/models/inverse").raise_for_status()
    wait_for(lambda: not server.confined_children(), 15)


def test_exported_program(server):
    rows = {0: torch.export.Dim("rows")}
    served = server.serve(exported(Singular(), torch.ones(2, 3, 3), dynamic_shapes=[rows]))
    assert served.engine["runtime"] == "torch"
    assert "svd" in served.engine["fallback_reason"]
    for count in (1, 5):
        assert_answers(served, Singular(), x=floats(count, 3, 3))


def test_the_advice_gets_a_script_compiled(server):
    archive = scripted(net := Spectrum())
    served = server.serve(archive)
    assert served.engine["runtime"] == "torch"
    assert_answers(served, net, x=floats(2, 3, 10))
    advised = server.serve(archive, input=served.engine["fallback_reason"].split("input=")[-1])
    assert is_compiled(advised)
    assert_answers(advised, net, x=floats(5, 8))
