"""Sketches an ONNX model, sound or not."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import onnx

from tensorkiln.formats.onnx import repairs, walk
from tensorkiln.formats.onnx.interface import datatype_of, shape_of
from tensorkiln.formats.original import Context, Found
from tensorkiln.graph.sketch import SHOWN_VALUES, Op, Sketch, Type, plain, weight
from tensorkiln.tensors import DTYPES, FREE

# Shape inference reads the values of small tensors only.
_SMALL = 64
_LONG_VECTOR = 1 << 18
# Inference copies the types of all tensors around a body, for each body.
_MOST_TYPE_COPIES = 10_000_000


def sketch_source(found: Found, context: Context) -> Sketch:
    return sketch_model(found.parsed)


def sketch_model(model: onnx.ModelProto, known: Mapping[str, Type] = {}) -> Sketch:
    """Inference takes the types in `known` as given."""
    light = onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
    )
    _copy_without_weights(model.graph, light.graph)
    repairs.name_nodes(light)
    for name, (datatype, shape) in known.items():
        if datatype in DTYPES and shape is not None:
            element = onnx.helper.np_dtype_to_tensor_dtype(DTYPES[datatype])
            sizes = [None if size == FREE else size for size in shape]
            light.graph.value_info.append(onnx.helper.make_tensor_value_info(name, element, sizes))
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        _infer_types(light)
    return _sketch(light.graph, weights_are_inputs=0 < model.ir_version < 4)


def _copy_without_weights(graph: onnx.GraphProto, copy: onnx.GraphProto) -> None:
    copy.input.extend(graph.input)
    copy.output.extend(graph.output)
    copy.value_info.extend(graph.value_info)
    copy.initializer.extend(map(_light, graph.initializer))
    for sparse in graph.sparse_initializer:
        values = sparse.values
        copy.initializer.add(name=values.name, data_type=values.data_type, dims=sparse.dims)
    for node in graph.node:
        if not any(each.HasField("t") or each.HasField("g") for each in node.attribute):
            copy.node.append(node)
            continue
        twin = copy.node.add(name=node.name, op_type=node.op_type, domain=node.domain)
        twin.input.extend(node.input)
        twin.output.extend(node.output)
        for each in node.attribute:
            if each.HasField("g"):
                _copy_without_weights(each.g, twin.attribute.add(name=each.name, type=each.type).g)
            elif each.HasField("t"):
                twin.attribute.add(name=each.name, type=each.type, t=_light(each.t))
            else:
                twin.attribute.append(each)


def _light(tensor: onnx.TensorProto) -> onnx.TensorProto:
    if math.prod(tensor.dims) <= _SMALL:
        return tensor
    return onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)


def _infer_types(model: onnx.ModelProto) -> None:
    """ONNX's inference can crash on a malformed node, so it gets none, nor any that follow one."""
    graph = model.graph
    bodies = len(walk.all_graphs(model)) - 1
    if bodies * (len(graph.node) + len(graph.initializer)) > _MOST_TYPE_COPIES:
        return
    known = walk.given_names(graph) | {value.name for value in graph.value_info}
    opsets = walk.opsets_of(model)
    functions = {(function.domain, function.name) for function in model.functions}
    sound = []
    for node in graph.node:
        domain = walk.domain_of(node)
        schema = walk.schema_of(node.op_type, opsets.get(domain, 0), domain)
        whole = schema and sum(map(bool, node.input[: schema.min_input])) == schema.min_input
        if (whole or (domain, node.op_type) in functions) and known.issuperset(walk.reads(node)):
            known.update(node.output)
            sound.append(node)
    trial = onnx.ModelProto()
    trial.CopyFrom(model)
    if len(sound) < len(graph.node):
        walk.keep_only(trial.graph.node, sound)
    reshapes = any(node.op_type == "Shape" for node in sound)
    # Propagating shapes as values spends memory on each element of a vector that it meets.
    vectors = [t.dims for t in graph.initializer] + [_type(v.type).shape or () for v in graph.input]
    short = all(len(shape) != 1 or shape[0] < _LONG_VECTOR for shape in vectors)
    inferred = onnx.shape_inference.infer_shapes(trial, data_prop=reshapes and short).graph
    walk.keep_only(graph.value_info, [*inferred.value_info, *inferred.output])
    for node, typed in zip(sound, inferred.node, strict=True):
        if any(walk.subgraphs(node)):
            node.CopyFrom(typed)


def _sketch(graph: onnx.GraphProto, *, weights_are_inputs: bool = False) -> Sketch:
    weights = {tensor.name: _weight(tensor) for tensor in graph.initializer}
    inputs = [v.name for v in graph.input if not (weights_are_inputs and v.name in weights)]
    values = (*graph.output, *graph.value_info, *graph.input)
    return Sketch(
        inputs={name: name for name in inputs},
        outputs={value.name: value.name for value in graph.output},
        ops=[_op(node) for node in graph.node],
        weights=weights,
        types={value.name: _type(value.type) for value in values},
    )


def _op(node: onnx.NodeProto) -> Op:
    op = Op(node.name, node.op_type, list(node.input), list(node.output))
    if op.outputs and ("/" not in op.name or op.name.endswith("/")):
        # Fused nodes get new names, but their results keep those of the scope.
        op.scope = op.outputs[0].rpartition("/")[0]
    if walk.domain_of(node):
        op.attributes["domain"] = node.domain
    for each in node.attribute:
        if each.HasField("g"):
            op.bodies[each.name] = _sketch(each.g)
        elif each.HasField("t"):
            tensor = _weight(each.t)
            op.attributes[each.name] = tensor.get("value", tensor)
        else:
            op.attributes[each.name] = plain(onnx.helper.get_attribute_value(each))
    return op


def _weight(tensor: onnx.TensorProto) -> dict[str, Any]:
    value = None
    if math.prod(tensor.dims) <= SHOWN_VALUES and not tensor.external_data:
        with suppress(ValueError, TypeError, KeyError):
            value = onnx.numpy_helper.to_array(tensor).tolist()
    return weight(Type(datatype_of(tensor.data_type), tuple(tensor.dims)), value)


def _type(type_: onnx.TypeProto) -> Type:
    if not type_.HasField("tensor_type"):
        kind = type_.WhichOneof("value")
        return Type(kind.removesuffix("_type").upper() if kind else None)
    return Type(datatype_of(type_.tensor_type.elem_type), shape_of(type_.tensor_type))
