"""Sketches a TensorFlow Lite model from its flatbuffer."""

import math
from typing import Any

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema

from tensorkiln.formats.original import Context, Found
from tensorkiln.formats.tensorflow.interface import DEFAULT_SIGNATURE
from tensorkiln.graph.sketch import SHOWN_VALUES, Op, Sketch, Type, plain, weight
from tensorkiln.tensors import DTYPES

_DEEPEST = 16


def _names_in(enumeration: Any) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if name.isupper()}


_OPS = _names_in(schema.BuiltinOperator)
_DATATYPES = {
    number: name.replace("BFLOAT", "BF").replace("FLOAT", "FP").replace("STRING", "BYTES")
    for number, name in _names_in(schema.TensorType).items()
}
_ENUMERATIONS = {
    "fusedActivationFunction": _names_in(schema.ActivationFunctionType),
    "padding": _names_in(schema.Padding),
}


def sketch_lite(found: Found, context: Context) -> Sketch:
    model = schema.ModelT.InitFromPackedBuf(found.path.read_bytes(), 0)
    signatures = {_text(each.signatureKey): each for each in model.signatureDefs or ()}
    wanted = context.options.signature or DEFAULT_SIGNATURE
    signature = signatures.get(wanted) or next(iter(signatures.values()), None)
    return _sketch(model, signature.subgraphIndex if signature else 0, signature, 0)


def _sketch(model: Any, number: int, signature: Any, depth: int) -> Sketch:
    graph, sketch, names = model.subgraphs[number], Sketch(), []
    for index, tensor in enumerate(graph.tensors or ()):
        name = _text(tensor.name)
        names.append(name := name if name and name not in sketch.types else f"{name}:{index}")
        shape = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
        sketch.types[name] = type_ = Type(_DATATYPES.get(tensor.type), tuple(_numbers(shape)))
        buffer = model.buffers[tensor.buffer]
        if buffer.data is not None or buffer.size or tensor.isVariable:
            sketch.weights[name] = weight(type_, _value(type_, buffer.data))

    def ends(indexes: Any, keyed: Any) -> dict[str, str]:
        keys = {each.tensorIndex: _text(each.name) for each in keyed or ()}
        return {keys.get(index, names[index]): names[index] for index in _numbers(indexes)}

    sketch.inputs = ends(graph.inputs, signature and signature.inputs)
    sketch.outputs = ends(graph.outputs, signature and signature.outputs)
    for operator in graph.operators or ():
        code = model.operatorCodes[operator.opcodeIndex]
        builtin = _OPS.get(max(code.builtinCode, code.deprecatedBuiltinCode), "UNKNOWN")
        inputs, outputs = (
            [names[index] if index >= 0 else "" for index in _numbers(indexes)]
            for indexes in (operator.inputs, operator.outputs)
        )
        # A fused op's result is named after all that went into it.
        name = next(iter(outputs), builtin).partition(";")[0]
        op = Op(name, _text(code.customCode) or builtin, inputs, outputs)
        for key, value in vars(operator.builtinOptions).items() if operator.builtinOptions else ():
            if not key.endswith("SubgraphIndex"):
                value = value.tolist() if isinstance(value, np.ndarray) else value
                op.attributes[key] = plain(
                    _ENUMERATIONS[key].get(value) if key in _ENUMERATIONS else value
                )
            elif depth < _DEEPEST:
                op.bodies[key.removesuffix("SubgraphIndex")] = _sketch(
                    model, value, None, depth + 1
                )
        sketch.ops.append(op)
    return sketch


def _value(type_: Type, data: Any) -> Any:
    dtype, count = DTYPES.get(type_.datatype or ""), math.prod(type_.shape or ())
    if data is None or dtype is None or dtype.hasobject or count > SHOWN_VALUES:
        return None
    whole = len(data) == count * dtype.itemsize
    return data.view(dtype).reshape(type_.shape).tolist() if whole else None


def _numbers(vector: Any) -> list[int]:
    return [] if vector is None else [int(number) for number in vector]


def _text(text: bytes | None) -> str:
    return (text or b"").decode(errors="replace")
