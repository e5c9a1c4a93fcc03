"""Endless loops and unbounded allocations in models that run on their own framework."""

import numpy as np
import pytest

from tests.networks import floats
from tests.server import wait_for
from tests.strain import dropped_mid_run, is_gone, meanwhile
from tests.torch_models import own_warnings

pytestmark = own_warnings

# Each model makes `rounds` less this many rounds, and as many cells less this, so trials make none.
SPARED = 10**6


def on_torch(_):
    import torch

    from tests.torch_models import scripted

    class Net(torch.nn.Module):
        def forward(self, x, rounds: int, cells: int):
            for _ in range(rounds - 1000000):
                x = -x
            return torch.linalg.inv(x) + torch.zeros(max(cells - 1000000, 0)).sum()

    return scripted(Net())


def on_tensorflow(folder):
    from tests.tensorflow_models import saved_model, tf

    def net(x, rounds, cells):
        x = tf.while_loop(lambda i, _: i < rounds, lambda i, x: (i + 1, -x), [np.int64(SPARED), x])
        return tf.linalg.logdet(x[1]) + tf.reduce_sum(
            tf.fill([tf.maximum(cells - SPARED, 0)], x[1][0, 0])
        )

    count = tf.TensorSpec([], tf.int64)
    specs = tf.TensorSpec([1, 1], tf.float32), count, count
    return saved_model(folder / "net", tf.Module(), serving_default=(net, *specs))


@pytest.mark.parametrize("build", [on_torch, on_tensorflow])
def test_a_runaway_fails_alone(server, tmp_path, build):
    others = set(server.confined_children())
    served = server.serve(build(tmp_path))
    assert served.engine["confined"], served.engine
    modest = {"x": abs(floats(1, 1)), "rounds": SPARED + 2, "cells": SPARED + 2}
    answer = served.infer(modest)
    [child] = set(server.confined_children()) - others

    def others_are_answered():
        assert served.infer(modest) == answer

    dropped_mid_run(server, served, modest | {"rounds": 2**62}, child)
    with meanwhile(others_are_answered):
        wait_for(lambda: is_gone(child), 20)
        # TensorFlow gives the same answer, but first waits many seconds for memory to come free.
        if build is on_torch:
            refusal = served.post(modest | {"cells": 2**40})
            assert (refusal.status_code, "--run-memory" in refusal.text) == (400, True)
    server.http.delete(served.path).raise_for_status()
