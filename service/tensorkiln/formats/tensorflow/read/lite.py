"""Reads a TensorFlow Lite model from its flatbuffer."""

from typing import Any

from tensorflow.lite.python import schema_py_generated as schema

from tensorkiln.formats.original import Found
from tensorkiln.graph.sketch import Type


def names_in(enumeration: Any) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if name.isupper()}


_OPS = names_in(schema.BuiltinOperator)
_DATATYPES = {
    number: name.replace("BFLOAT", "BF").replace("FLOAT", "FP").replace("STRING", "BYTES")
    for number, name in names_in(schema.TensorType).items()
}


def model_of(found: Found) -> Any:
    return schema.ModelT.InitFromPackedBuf(found.path.read_bytes())


def signatures_of(model: Any) -> dict[str, Any]:
    return {text(each.signatureKey): each for each in model.signatureDefs or ()}


def op_of(code: Any) -> str:
    builtin = max(code.builtinCode, code.deprecatedBuiltinCode)
    return text(code.customCode) or _OPS.get(builtin, "UNKNOWN")


def type_of(tensor: Any) -> Type:
    shape = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
    return Type(_DATATYPES.get(tensor.type), tuple(numbers(shape)))


def numbers(vector: Any) -> list[int]:
    return [] if vector is None else [int(number) for number in vector]


def text(string: bytes | None) -> str:
    return (string or b"").decode(errors="replace")
