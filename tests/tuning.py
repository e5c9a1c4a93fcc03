"""Models that are small to compile but worth tuning, and what tests of tuned engines share."""

import numpy as np
import onnx

from tensorkiln.compiler.trials.compare import worst_difference
from tensorkiln.documents import EngineInfo
from tensorkiln.tensors import Signature, TensorSpec
from tests.networks import floats, model, npz

VOCABULARY, WIDTH = 500, 256


def weights(*shape, seed):
    fan_in = np.prod(shape[1:]) if len(shape) > 2 else shape[0]
    return floats(*shape, seed=seed) / np.float32(np.sqrt(fan_in))


def convnet():
    """A residual block and a classifier."""
    return model(
        """(float[N, 3, 32, 32] x) => (float[N, 10] scores) {
            stem = Conv<pads = [1, 1, 1, 1]>(x, w0, b)
            a = Relu(stem)
            first = Conv<pads = [1, 1, 1, 1]>(a, w1, b)
            c = Relu(first)
            second = Conv<pads = [1, 1, 1, 1]>(c, w2, b)
            sum = Add(second, a)
            d = Relu(sum)
            third = Conv<pads = [1, 1, 1, 1]>(d, w3, b)
            pooled = GlobalMaxPool(third)
            flat = Flatten(pooled)
            scores = Gemm(flat, w4)
        }""",
        opset=17,
        w0=weights(64, 3, 3, 3, seed=0),
        **{f"w{n}": weights(64, 64, 3, 3, seed=n) for n in (1, 2, 3)},
        w4=weights(64, 10, seed=4),
        b=floats(64) / 10,
    )


def encoder():
    """Looks ids up in a table, and then multiplies a lot."""
    return model(
        """(int64[N, L] ids) => (float[N, L, 256] y) {
            embedded = Gather(table, ids)
            wide = MatMul(embedded, w0)
            active = Relu(wide)
            narrow = MatMul(active, w1)
            y = Add(narrow, embedded)
        }""",
        opset=17,
        table=floats(VOCABULARY, WIDTH),
        w0=weights(WIDTH, 2048, seed=1),
        w1=weights(2048, WIDTH, seed=2),
    )


def branching_lookup():
    return model(
        """(float[8] x, int64[K] at, bool go) => (float[M] y) {
            y = If(go) <
                then_branch = a () => (float[K] found) { found = Gather(x, at) },
                else_branch = b () => (float[8] same) { same = Identity(x) }>
        }""",
        opset=17,
    )


def images(rows, seed=1):
    return {"x": floats(rows, 3, 32, 32, seed=seed)}


def tokens(rows, length=48, seed=1):
    return {"ids": np.random.default_rng(seed).integers(VOCABULARY, size=(rows, length))}


def with_samples(proto, samples):
    return {"model": proto.SerializeToString(), "samples": npz(**samples)}


def saved(proto, folder):
    onnx.save(proto, folder / "model.onnx")
    return folder / "model.onnx"


def info(runtime="onnxruntime", device="cpu", batching=True, **facts):
    texts = dict.fromkeys(("provider", "precision", "optimization", "batching_reason"), "")
    return EngineInfo(runtime=runtime, device=device, batching=batching, **texts, **facts)


def taking(**shapes):
    specs = (TensorSpec(name=name, datatype="FP32", shape=shape) for name, shape in shapes.items())
    return Signature(inputs=tuple(specs), outputs=())


def error_of(answer, expected):
    return worst_difference([answer], [expected]).error


def candidates(served, **wanted):
    return [each for each in served.report["candidates"] if wanted.items() <= each.items()]
