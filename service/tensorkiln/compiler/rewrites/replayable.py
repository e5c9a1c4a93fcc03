"""Readies an optimized GPU model to be opened once for each shape. See `runtimes.cuda`."""

import math
from pathlib import Path

import numpy as np
import onnx

from tensorkiln.compiler.rewrites import Inapplicable
from tensorkiln.documents import MODEL_FILE, WEIGHTS_FILE
from tensorkiln.formats.onnx import walk
from tensorkiln.runtimes.cuda.buckets import SHARED_FILE, size_name

_LARGE = 4096
# These take a weight as it is. Convolutions rearrange theirs, once if it is a constant.
_SHARING = {"Attention", "FusedMatMul", "Gather", "Gemm", "MatMul"}
_MOST_UNSHARED_BYTES = 512 << 20


def make_replayable(folder: Path) -> None:
    model = onnx.load(folder / MODEL_FILE)
    graph = model.graph
    for node in graph.node:
        # Where data must cross to the CPU is decided anew, once the shapes are fixed.
        if node.op_type in ("MemcpyFromHost", "MemcpyToHost"):
            node.op_type = "Identity"
    del graph.value_info[:]
    walk.forget_shapes(graph.output)
    for value in graph.input:
        for axis, size in enumerate(value.type.tensor_type.shape.dim):
            if not size.HasField("dim_value"):
                size.dim_param = size_name(value.name, axis)
    np.savez(folder / SHARED_FILE, allow_pickle=False, **_weights_as_inputs(graph))
    if sum(len(weight.raw_data) for weight in graph.initializer) > _MOST_UNSHARED_BYTES:
        raise Inapplicable("each CUDA graph would need its own copy of too many weights")
    (folder / MODEL_FILE).write_bytes(model.SerializeToString())
    (folder / WEIGHTS_FILE).unlink(missing_ok=True)


def _weights_as_inputs(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    bound = {name for node in graph.node if node.op_type not in _SHARING for name in node.input}
    bound |= {value.name for value in graph.output}
    shared = [w for w in graph.initializer if math.prod(w.dims) > _LARGE and w.name not in bound]
    names = {weight.name: f"shared weight {number}" for number, weight in enumerate(shared)}
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    arrays = {names[weight.name]: onnx.numpy_helper.to_array(weight) for weight in shared}
    walk.keep_only(graph.input, (value for value in graph.input if value.name not in names))
    graph.input.extend(
        onnx.helper.make_tensor_value_info(names[w.name], w.data_type, w.dims) for w in shared
    )
    walk.keep_only(graph.initializer, (w for w in graph.initializer if w.name not in names))
    return arrays
