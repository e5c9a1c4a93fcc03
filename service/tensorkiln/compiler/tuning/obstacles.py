"""Why a kind of engine is not even tried on a model: for faults that trials need not reveal."""

from collections import Counter
from importlib.util import find_spec

import onnx

from tensorkiln.compiler.designs import OPENVINO
from tensorkiln.compiler.trials.generate import is_mask
from tensorkiln.compiler.workshop import Workshop
from tensorkiln.formats.onnx import hints, walk

# OpenVINO's time to compile grows with the square of each, and every load of the engine pays it.
_MOST_NODES, _MOST_EDGES_AT_A_NODE = 10_000, 1000


def to_cuda_graphs(workshop: Workshop) -> str | None:
    signature = workshop.trials.signature
    for spec in (*signature.inputs, *signature.outputs):
        if spec.datatype in ("BYTES", "BF16"):
            return f"{spec.name!r} is {spec.datatype}"
    return _to_a_fixed_plan(workshop)


def to_openvino(workshop: Workshop) -> str | None:
    """It computes in 32 bits whatever the model says."""
    model = workshop.imported.model
    if not find_spec(OPENVINO):
        return "not installed; the `openvino` extra brings it"
    if workshop.precision != "fp32" or _has_doubles(model) or _has_wide_integers(model):
        return "it would not keep to the model's own types"
    if obstacle := _to_a_fixed_plan(workshop):
        return obstacle
    ids = hints.hints_of(model).table_sizes
    for spec in workshop.trials.signature.required:
        is_small = spec.dtype.kind == "i" and (spec.name in ids or is_mask(spec))
        if not (is_small or spec.datatype in ("FP32", "BOOL", "UINT8")):
            return f"it would not keep to the type of input {spec.name!r}"
    return "it would take too long to compile a graph this large" if _is_huge(model) else None


def _to_a_fixed_plan(workshop: Workshop) -> str | None:
    if not workshop.steady:
        return "which ops run, or on what sizes, depends on the inputs' values"
    for spec in workshop.trials.signature.inputs:
        if not spec.unused and (spec.optional or spec.shape is None):
            return f"input {spec.name!r} is optional or of any rank"
    return None


def _is_huge(model: onnx.ModelProto) -> bool:
    nodes = [node for node in model.graph.node if node.op_type != "Constant"]
    readers = Counter(name for node in nodes for name in node.input)
    fans = [readers[value.name] for value in model.graph.input]
    fans += (max(len(node.input), sum(readers[n] for n in node.output if n)) for node in nodes)
    return len(nodes) > _MOST_NODES or max(fans, default=0) > _MOST_EDGES_AT_A_NODE


def _has_wide_integers(model: onnx.ModelProto) -> bool:
    """Those that floats are cast to, as timestamps are, and those that are hashed."""
    kind, inputs = onnx.TensorProto, model.graph.input
    nodes = [node for node in model.graph.node if node.op_type not in ("Shape", "Size")]
    varying = walk.derived_from(nodes, (value.name for value in inputs))
    float_inputs = (v.name for v in inputs if v.type.tensor_type.elem_type == kind.FLOAT)
    floats = walk.derived_from(nodes, float_inputs)
    return any(
        (walk.attribute(node, "to") in (kind.INT64, kind.UINT64) and node.input[0] in floats)
        or (node.op_type == "Mod" and node.input[0] in varying)
        for node in nodes
    )


def _has_doubles(model: onnx.ModelProto) -> bool:
    double = onnx.TensorProto.DOUBLE
    return any(walk.attribute(node, "to") == double for node in model.graph.node) or any(
        tensor.data_type == double for tensor in walk.all_tensors(model)
    )
