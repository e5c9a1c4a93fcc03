"""What a model takes and gives: as it declares, narrowed by `input=` and moved by `output=`."""

import re
from contextlib import suppress
from functools import cache
from typing import Any

import onnx

from tensorkiln.errors import InvalidModel, UnsupportedOp
from tensorkiln.formats import refusals
from tensorkiln.formats.onnx import training, walk
from tensorkiln.formats.onnx.repairs import Labels
from tensorkiln.formats.stated import narrow, no_such_input, no_such_output
from tensorkiln.tensors import DATATYPES, DTYPES, FREE, Shape, Signature, TensorSpec


def state_inputs(model: onnx.ModelProto, stated: list[TensorSpec]) -> None:
    inputs = {value.name: value for value in model.graph.input}
    for spec in stated:
        if spec.name not in inputs:
            raise no_such_input(spec.name, inputs)
        [narrowed] = narrow([spec_of(inputs[spec.name], "input")], [spec])
        declared = _tensor_type(inputs[spec.name]).shape
        declared.SetInParent()
        for axis, size in enumerate(narrowed.shape or ()):
            dim = declared.dim[axis] if axis < len(declared.dim) else declared.dim.add()
            if size != FREE:
                dim.dim_value = size


def choose_outputs(model: onnx.ModelProto, names: list[str]) -> None:
    """Serve `names`, or else the model's inference outputs, and drop all that they do not need."""
    graph = model.graph
    tensors = walk.given_names(graph).union(*(node.output for node in graph.node)) - {""}
    for name in names:
        if name not in tensors:
            raise no_such_output(name, [value.name for value in graph.output], tensors)
    declared = {value.name: value for value in (*graph.input, *graph.output)}
    if not names:
        updates = set(training.update_outputs(graph))
        names = list(dict.fromkeys(each.name for each in graph.output if each.name not in updates))
    if not names:
        raise InvalidModel("the model declares no outputs; choose some with output=")
    walk.keep_only(graph.output, (declared.get(n) or onnx.ValueInfoProto(name=n) for n in names))

    needed = walk.needed_by(graph, names)
    kept = [node for node in graph.node if needed.intersection(node.output)]
    if len(kept) < len(graph.node):
        walk.keep_only(graph.node, kept)
    walk.keep_only(graph.initializer, (each for each in graph.initializer if each.name in needed))
    # Notes on shapes go stale when a model is edited, and an optimizer would trust them.
    for each in walk.all_graphs(model):
        each.ClearField("value_info")


def without_output_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy for the runtime. What the outputs declare is only for people to read."""
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    inputs = {value.name for value in bare.graph.input}
    walk.forget_shapes(value for value in bare.graph.output if value.name not in inputs)
    return bare


def type_outputs(model: onnx.ModelProto, session: Any) -> None:
    """Complete and correct the outputs from the runtime, which knows ops that `onnx` does not."""
    free = {dim.dim_param for each in model.graph.input for dim in _tensor_type(each).shape.dim}
    for value, found in zip(model.graph.output, session.get_outputs(), strict=True):
        element = re.fullmatch(r"tensor\((\w+)\)", found.type)
        if element and not value.type.tensor_type.elem_type:
            value.type.tensor_type.elem_type = onnx.TensorProto.DataType.Value(element[1].upper())
        # The runtime gives [] for a scalar and for an unknown rank alike.
        if element and found.shape:
            declared = value.type.tensor_type.shape.dim
            if len(declared) != len(found.shape):
                walk.keep_only(declared, (onnx.TensorShapeProto.Dimension() for _ in found.shape))
            for dim, size in zip(declared, found.shape, strict=True):
                if isinstance(size, int):
                    dim.dim_value = size
                elif size in free:
                    dim.dim_param = size


def drop_unused_inputs(model: onnx.ModelProto) -> list[TensorSpec]:
    """Return those that a client might still send."""
    graph = model.graph
    needed = {name for node in graph.node for name in walk.reads(node)}
    needed.update(value.name for value in graph.output)
    unused = []
    for value in graph.input:
        if value.name not in needed:
            with suppress(UnsupportedOp):
                unused.append(spec_of(value, "input", optional=True, unused=True))
    walk.keep_only(graph.input, (value for value in graph.input if value.name in needed))
    return unused


def signature_of(model: onnx.ModelProto, unused: list[TensorSpec], labels: Labels) -> Signature:
    graph = model.graph
    defaults = walk.weight_names(graph)
    inputs = [
        spec_of(
            each, "input", optional=each.name in defaults or each.type.HasField("optional_type")
        )
        for each in graph.input
    ]
    outputs = [spec_of(each, "output", labels=labels.get(each.name)) for each in graph.output]
    return Signature(inputs=(*inputs, *unused), outputs=tuple(outputs))


def _tensor_type(value: onnx.ValueInfoProto) -> onnx.TypeProto.Tensor:
    optional = value.type.HasField("optional_type")
    return (value.type.optional_type.elem_type if optional else value.type).tensor_type


def spec_of(value: onnx.ValueInfoProto, role: str, **more: Any) -> TensorSpec:
    tensor = _tensor_type(value) if role == "input" else value.type.tensor_type
    if (datatype := datatype_of(tensor.elem_type)) in DTYPES:
        return TensorSpec(name=value.name, datatype=datatype, shape=shape_of(tensor), **more)
    kind = f"tensor of {datatype}" if datatype else value.type.WhichOneof("value") or "untyped"
    remedy = "choose plain tensors with output=" if role == "output" else "export it with tensors"
    raise refusals.cannot_carry(f"the {role} {value.name!r}", kind.removesuffix("_type"), remedy)


def shape_of(tensor: onnx.TypeProto.Tensor) -> Shape | None:
    sizes = (max(d.dim_value, FREE) if d.HasField("dim_value") else FREE for d in tensor.shape.dim)
    return tuple(sizes) if tensor.HasField("shape") else None


@cache
def datatype_of(element: int) -> str | None:
    if element not in onnx.helper.get_all_tensor_dtypes():
        return None
    own: str = onnx.TensorProto.DataType.Name(element)
    return DATATYPES.get(onnx.helper.tensor_dtype_to_np_dtype(element), own)
