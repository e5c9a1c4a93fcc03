"""What a model takes and gives: as it declares, narrowed by `input=` and moved by `output=`."""

import difflib
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import onnx

from tensorkiln.errors import InvalidModel, UnsupportedOp, listing
from tensorkiln.formats.onnx import training, walk
from tensorkiln.formats.onnx.repairs import Labels
from tensorkiln.tensors import DATATYPES, FREE, Shape, Signature, TensorSpec


def state_inputs(model: onnx.ModelProto, stated: list[TensorSpec]) -> None:
    inputs = {value.name: value for value in model.graph.input}
    for spec in stated:
        if spec.name not in inputs:
            raise InvalidModel(f"input={spec.name!r} is none of the inputs: {listing(inputs)}")
        own = spec_of(inputs[spec.name], "input")
        assert spec.shape is not None
        # A size that the model fixes stays fixed where the user leaves it free.
        sizes = zip(spec.shape, own.shape or spec.shape, strict=False)
        shape = [fixed if size == FREE else size for size, fixed in sizes]
        if spec.datatype != own.datatype or len(shape) != len(spec.shape) or not own.admits(shape):
            raise InvalidModel(
                f"input={spec.name!r} says {spec}, but the model declares {own}; "
                "input= can only narrow that"
            )
        declared = _tensor_type(inputs[spec.name]).shape
        declared.SetInParent()
        for axis, size in enumerate(shape):
            dim = declared.dim[axis] if own.shape is not None else declared.dim.add()
            if size != FREE:
                dim.dim_value = size


def choose_outputs(model: onnx.ModelProto, names: list[str]) -> None:
    """Serve `names`, or else the model's inference outputs, and drop all that they do not need."""
    graph = model.graph
    tensors = walk.given_names(graph).union(*(node.output for node in graph.node)) - {""}
    for name in names:
        if name not in tensors:
            alike = difflib.get_close_matches(name, tensors, n=5, cutoff=0.4)
            raise InvalidModel(
                f"output={name!r} is no tensor of the model; alike: {listing(alike)}"
            )
    declared = {value.name: value for value in (*graph.input, *graph.output)}
    if not names:
        updates = set(training.update_outputs(graph))
        names = list(dict.fromkeys(each.name for each in graph.output if each.name not in updates))
    if not names:
        raise InvalidModel("the model declares no outputs; choose some with output=")
    walk.keep_only(graph.output, (declared.get(n) or onnx.ValueInfoProto(name=n) for n in names))

    needed, kept = set(names), []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(walk.reads(node))
            kept.append(node)
    if len(kept) < len(graph.node):
        walk.keep_only(graph.node, reversed(kept))
    walk.keep_only(graph.initializer, (each for each in graph.initializer if each.name in needed))
    # Notes on inner shapes go stale when a model is edited, and the optimizer would trust them.
    graph.ClearField("value_info")


def type_outputs(model: onnx.ModelProto, session: Any) -> None:
    """Fill in undeclared output types from the runtime, which knows ops that `onnx` does not."""
    for value, found in zip(model.graph.output, session.get_outputs(), strict=True):
        element = re.fullmatch(r"tensor\((\w+)\)", found.type)
        if element and not value.type.tensor_type.elem_type:
            value.type.tensor_type.elem_type = onnx.TensorProto.DataType.Value(element[1].upper())
        # The runtime gives [] for a scalar and for an unknown rank alike.
        if element and found.shape:
            inferred = onnx.helper.make_tensor_type_proto(0, found.shape).tensor_type.shape
            value.type.tensor_type.shape.CopyFrom(inferred)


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
    kind = (value.type.WhichOneof("value") or "untyped value").removesuffix("_type")
    if tensor.elem_type in onnx.helper.get_all_tensor_dtypes():
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if dtype in DATATYPES:
            shape = _shape_of(tensor.shape.dim) if tensor.HasField("shape") else None
            return TensorSpec(name=value.name, datatype=DATATYPES[dtype], shape=shape, **more)
        kind = f"tensor of {dtype}"
    remedy = "choose plain tensors with output=" if role == "output" else "export it with tensors"
    raise UnsupportedOp(
        f"the {role} {value.name!r} is of a kind that the protocol cannot carry ({kind}); {remedy}"
    )


def _shape_of(dims: Iterable[onnx.TensorShapeProto.Dimension]) -> Shape:
    return tuple(max(dim.dim_value, FREE) if dim.HasField("dim_value") else FREE for dim in dims)
