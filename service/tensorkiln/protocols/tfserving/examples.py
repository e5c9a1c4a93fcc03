"""`:regress` and `:classify`, for signatures that take serialized `tf.Example`s."""

from typing import Any

import msgspec
import numpy as np

from tensorkiln.errors import InvalidRequest, InvalidTensor, listing
from tensorkiln.protocols.binary_tensors import to_bytes
from tensorkiln.protocols.codec import Body, Contract, Decoded
from tensorkiln.protocols.json_body import JsonBody
from tensorkiln.protocols.json_tensors import TensorReader
from tensorkiln.protocols.messages import message
from tensorkiln.protocols.ports import Ports, faulty
from tensorkiln.protocols.tfserving.values import is_base64, nested, read_strings, write
from tensorkiln.tensors import Array, Tensors

_FORM = '{"examples": [{"FEATURE": value, ...}, ...]}'
_Example = message("tensorflow.Example")


class Request(msgspec.Struct, gc=False):
    examples: list[dict[str, Any]]
    context: dict[str, Any] = {}
    signature_name: str | None = None


class _ExamplesCodec:
    OUTPUTS: frozenset[str]

    def __init__(self, contract: Contract) -> None:
        self._ports = Ports(contract)
        self._parse = JsonBody(Request, _FORM, self._ports).parse

    def text_size(self, message: Body) -> int:
        return len(message[0])

    def decode(self, message: Body) -> Decoded:
        request, ports = self._parse(message[0]), self._ports
        ports.select(request.signature_name)
        spec = ports.only_input()
        if not spec or spec.datatype != "BYTES" or self.OUTPUTS.isdisjoint(ports.outputs):
            raise InvalidRequest(
                f"the signature {ports.contract.signature_name!r} does not take tf.Examples and "
                f"give {listing(sorted(self.OUTPUTS))}; name another in 'signature_name', or use "
                ":predict"
            )
        if not request.examples:
            raise InvalidRequest("'examples' is empty")
        count = sum(len(each) + 1 for each in (request.context, *request.examples))
        ports.contract.check_effort(5 * count)
        context = _serialized(request.context)
        ports.count(len(context) * len(request.examples))
        examples = []
        for features in request.examples:
            if both := features.keys() & request.context.keys():
                raise InvalidRequest(f"{listing(both)[:400]} is in 'context' and in an example")
            # Two messages in a row read as one, with the features of both.
            examples.append(context + _serialized(features))
        try:
            array = ports.reader(spec.name, "BYTES", (len(examples),)).read_strings(examples)
        except ValueError as error:
            raise faulty(spec.name, error) from None
        return Decoded(ports.complete({spec.name: array}), len(examples))


class RegressCodec(_ExamplesCodec):
    OUTPUTS = frozenset({"outputs"})

    def encode(self, tensors: Tensors, rows: int) -> Body:
        values = tensors["outputs"]
        if values.shape not in ((rows,), (rows, 1)):
            raise _not_rows("outputs", values)
        return write(lambda e: {"results": nested("", values.ravel(), exact=e)}, tensors), None


class ClassifyCodec(_ExamplesCodec):
    OUTPUTS = frozenset({"classes", "scores"})

    def encode(self, tensors: Tensors, rows: int) -> Body:
        shape = tensors["scores" if "scores" in tensors else "classes"].shape
        classes = tensors.get("classes", np.full(shape, "", object))
        scores = tensors.get("scores", np.zeros(shape, np.float32))
        for name, array in (("classes", classes), ("scores", scores)):
            if array.shape != shape or array.shape[:-1] != (rows,):
                raise _not_rows(name, array)
        self._ports.count(scores.size)
        self._ports.contract.check_effort(4 * scores.size)

        def document(exact: bool) -> dict[str, Any]:
            results = [
                [
                    [
                        nested("", array[row, column, ...], exact=exact)
                        for array in (classes, scores)
                    ]
                    for column in range(shape[1])
                ]
                for row in range(rows)
            ]
            return {"results": results}

        return write(document, tensors), None


def _not_rows(name: str, array: Array) -> InvalidRequest:
    return InvalidRequest(
        f"the output {name!r} has the shape {list(array.shape)}, which is not a result for each "
        "example; use :predict"
    )


def _serialized(features: dict[str, Any]) -> bytes:
    example = _Example()
    for name, value in features.items():
        try:
            _fill(example.features.feature[name], value if type(value) is list else [value])
        except ValueError as error:
            raise InvalidTensor(f"feature {name[:200]!r}: {error}") from None
    serialized: bytes = example.SerializeToString()
    return serialized


def _fill(feature: Any, values: list[Any]) -> None:
    """A feature's kind is told by how its values are written: 1 is an integer, and 1.0 a float."""
    shape = (len(values),)
    if any(type(value) is str or is_base64(value) for value in values):
        strings = read_strings(TensorReader("BYTES", shape), values, only_text=False)
        feature.bytes_list.value.extend(map(to_bytes, strings))
    elif any(type(value) is float for value in values):
        feature.float_list.value.extend(TensorReader("FP32", shape).read(values).tolist())
    elif values:
        integers = [int(value) if type(value) is bool else value for value in values]
        feature.int64_list.value.extend(TensorReader("INT64", shape).read(integers).tolist())
