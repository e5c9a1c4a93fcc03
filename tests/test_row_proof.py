"""The proof of independent rows, against random graphs that mostly are not."""

import random

import numpy as np
import onnx
import onnxruntime

from tensorkiln.compiler.rows import Coupled, prove_independent
from tensorkiln.tensors import Signature, TensorSpec
from tests.networks import floats, model

GRAPHS = 200
SIGNATURE = Signature(
    inputs=[TensorSpec(name="x", datatype="FP32", shape=(-1, 2, 4))],
    outputs=[TensorSpec(name="y", datatype="FP32", shape=None)],
)


def random_step(dice, a, b, out):
    """Nodes that make `out` from the tensors `a` and `b`."""
    axis = dice.choice([0, 1, 2, -1, -2])
    sizes = [dice.choice([-1, 0, 1, 2, 4, 8]) for _ in range(dice.randint(1, 4))]
    ints = f"{out}k = Constant <value_ints = {{}}> () "
    axes, target = ints.format([axis]), ints.format(sizes)
    rows = f"{out}n = Shape <end = 1> (x) "
    parts = dice.sample([f"{out}n", f"{out}k"], 2)
    with_rows = f"{rows} {target} {out}t = Concat <axis = 0> ({', '.join(parts)}) "
    numbers = f"{rows} {out}s = Squeeze({out}n) {out}r = Range(zero, {out}s, one) "
    equation = dice.choice(["ij->ji", "...i->...", "i...->..."])
    bounds = dice.choice(["at0, far", "at1, far", "at0, at1"])
    return dice.choice(
        [
            f"{out} = Softmax <axis = {axis}> ({a})",
            f"{out} = Transpose <perm = {dice.sample(range(3), 3)}> ({a})",
            f"{out} = Transpose({a})",
            f"{out} = Flatten <axis = {axis}> ({a})",
            f"{out} = Add({a}, {b})",
            f"{out} = Mul({a}, w{dice.randrange(3)})",
            f"{out} = MatMul({a}, {dice.choice([b, 'w0', 'w1'])})",
            f"{out} = MatMul(w{dice.randrange(3)}, {a})",
            f"{out} = Gemm <transA = {axis % 2}> ({a}, w1, {b})",
            f"{out} = Concat <axis = {axis}> ({a}, {b})",
            f'{out} = Einsum <equation = "{equation}"> ({a})',
            f"{out} = Gather <axis = {axis}> ({a}, zero)",
            f"{out} = Trilu({a})",
            f"{axes} {out} = ReduceSum <keepdims = {dice.randrange(2)}> ({a}, {out}k)",
            f"{axes} {out} = Unsqueeze({a}, {out}k)",
            f"{axes} {out} = Squeeze({a}, {out}k)",
            f"{axes} {out} = CumSum({a}, {out}k)",
            f"{axes} {out} = Slice({a}, {bounds}, {out}k)",
            f'{axes} {out} = Pad({a}, shift, "", {out}k)',
            f"{target} {out} = Reshape({a}, {out}k)",
            f"{with_rows} {out} = Reshape({a}, {out}t)",
            f"{with_rows} {out} = Expand({a}, {out}t)",
            f"{with_rows} {out} = Tile({a}, {out}t)",
            f"{ints.format([dice.randint(1, 2) for _ in range(3)])} {out} = Tile({a}, {out}k)",
            f"{out}s = Shape({b}) {out} = Reshape({a}, {out}s)",
            f"{out}s = Shape(x) {out} = Reshape({a}, {out}s)",
            f"{numbers} {out} = Gather <axis = {axis}> ({a}, {out}r)",
        ]
    )


def build(steps):
    graph = f"(float[N, 2, 4] x) => (float[] y) {{ {' '.join(steps)} y = Identity(t{len(steps)}) }}"
    indexes = {"zero": 0, "one": 1, "at0": [0], "at1": [1], "far": [2**62], "shift": [1, -1]}
    return model(graph, w0=(4,), w1=(4, 4), w2=(4, 1, 1), **indexes)


def runner(proto):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return lambda x: session.run(None, {"x": x})[0]


def test_whatever_is_proven_independent_is():
    # Four rows, as many as another dimension has, let wrong broadcasts and reshapes run.
    x, dice, proven = floats(4, 2, 4), random.Random(0), 0
    for _ in range(GRAPHS):
        steps, names = [], ["x"]
        for _ in range(30):
            step = random_step(dice, names[-1], dice.choice(names), f"t{len(names)}")
            try:
                proto = build([*steps, step])
                run = runner(proto)
                together = run(x)
            except Exception:
                continue
            if not 0 < together.size < 5000:
                continue
            steps.append(step)
            names.append(f"t{len(names)}")
            try:
                prove_independent(proto, SIGNATURE, aligned=False)
            except Coupled:
                if len(steps) > 5 or dice.random() < 0.3:
                    break
                continue
            proven += 1
            apart = np.concatenate([run(x[:1]), run(x[1:])])
            np.testing.assert_allclose(
                apart, together, 1e-3, 1e-3, err_msg=onnx.printer.to_text(proto)
            )
    assert proven > GRAPHS // 2
