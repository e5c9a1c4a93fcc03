"""Sketches a TensorFlow Lite model."""

import math
from typing import Any

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema

from tensorkiln.formats.original import Context, Found
from tensorkiln.formats.tensorflow.interface import DEFAULT_SIGNATURE
from tensorkiln.formats.tensorflow.read import lite
from tensorkiln.graph.sketch import SHOWN_VALUES, Op, Sketch, Type, plain, weight
from tensorkiln.tensors import DTYPES

_DEEPEST = 16


_ENUMERATIONS = {
    "fusedActivationFunction": lite.names_in(schema.ActivationFunctionType),
    "padding": lite.names_in(schema.Padding),
}


def sketch_lite(found: Found, context: Context) -> Sketch:
    model = lite.model_of(found)
    signatures = lite.signatures_of(model)
    wanted = context.options.signature or DEFAULT_SIGNATURE
    signature = signatures.get(wanted) or next(iter(signatures.values()), None)
    return _sketch(model, signature.subgraphIndex if signature else 0, signature, 0)


def _sketch(model: Any, number: int, signature: Any, depth: int) -> Sketch:
    graph, sketch, names = model.subgraphs[number], Sketch(), []
    for index, tensor in enumerate(graph.tensors or ()):
        name = lite.text(tensor.name)
        names.append(name := name if name and name not in sketch.types else f"{name}:{index}")
        sketch.types[name] = type_ = lite.type_of(tensor)
        buffer = model.buffers[tensor.buffer]
        if buffer.data is not None or buffer.size or tensor.isVariable:
            sketch.weights[name] = weight(type_, _value(type_, buffer.data))

    def ends(indexes: Any, keyed: Any) -> dict[str, str]:
        keys = {each.tensorIndex: lite.text(each.name) for each in keyed or ()}
        return {keys.get(index, names[index]): names[index] for index in lite.numbers(indexes)}

    sketch.inputs = ends(graph.inputs, signature and signature.inputs)
    sketch.outputs = ends(graph.outputs, signature and signature.outputs)
    sketch.ops = [_op(model, operator, names, depth) for operator in graph.operators or ()]
    return sketch


def _op(model: Any, operator: Any, names: list[str], depth: int) -> Op:
    kind = lite.op_of(model.operatorCodes[operator.opcodeIndex])
    inputs, outputs = (
        [names[index] if index >= 0 else "" for index in lite.numbers(indexes)]
        for indexes in (operator.inputs, operator.outputs)
    )
    # A fused op's result is named after all that went into it.
    op = Op(next(iter(outputs), kind).partition(";")[0], kind, inputs, outputs)
    for key, value in vars(operator.builtinOptions).items() if operator.builtinOptions else ():
        if key in _ENUMERATIONS:
            op.attributes[key] = _ENUMERATIONS[key].get(value)
        elif not key.endswith("SubgraphIndex"):
            op.attributes[key] = plain(value.tolist() if isinstance(value, np.ndarray) else value)
        elif depth < _DEEPEST:
            op.bodies[key.removesuffix("SubgraphIndex")] = _sketch(model, value, None, depth + 1)
    return op


def _value(type_: Type, data: Any) -> Any:
    dtype, count = DTYPES.get(type_.datatype or ""), math.prod(type_.shape or ())
    if data is None or dtype is None or dtype.hasobject or count > SHOWN_VALUES:
        return None
    whole = len(data) == count * dtype.itemsize
    return data.view(dtype).reshape(type_.shape).tolist() if whole else None
