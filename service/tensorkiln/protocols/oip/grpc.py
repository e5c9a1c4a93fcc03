"""The Open Inference Protocol's `ModelInfer`, with typed or raw contents."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
import numpy as np

from tensorkiln.errors import InvalidRequest, TooLarge
from tensorkiln.protocols.binary_tensors import to_binary, to_bytes, to_element
from tensorkiln.protocols.codec import Contract, Decoded
from tensorkiln.protocols.json_tensors import TensorReader
from tensorkiln.protocols.oip.grpc_wire import InferRequest, Response, write_response
from tensorkiln.protocols.oip.request import (
    Output,
    Parameters,
    TensorParameters,
    Wanted,
    scheduled,
    wanted_outputs,
)
from tensorkiln.protocols.pieces import Content
from tensorkiln.protocols.ports import Ports, faulty, repeated
from tensorkiln.tensors import DATATYPES, Array, Shape, Tensors

Struct = TypeVar("Struct", Parameters, TensorParameters)

# Parsed, a value of one byte takes up to sixteen.
_BYTES_A_VALUE = 4
_SPARE_BYTES = 1 << 14
_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


class GrpcCodec:
    """Takes a `ModelInferRequest`, and gives a serialized `ModelInferResponse`."""

    def __init__(self, contract: Contract) -> None:
        self._names = {"model_name": contract.name, "model_version": contract.version}
        self._ports = Ports(contract)
        self._all_raw = wanted_outputs(self._ports, None, binary=True)
        self._head = lru_cache(256)(self._describe)

    def text_size(self, message: InferRequest) -> int:
        strings = sum(map(len, message.raw)) if self._ports.takes_strings else 0
        return len(message.rest) + strings

    def decode(self, message: InferRequest) -> Decoded:
        limit = self._ports.contract.max_elements
        if len(message.rest) > _SPARE_BYTES + _BYTES_A_VALUE * limit:
            raise TooLarge(
                f"typed contents may take {_BYTES_A_VALUE} bytes for each of the {limit} values "
                "that --max-elements allows; send the tensors as raw contents"
            )
        decoded = self._decode(message.fields(), message.raw)
        if message.timeout:
            decoded.timeout = min(decoded.timeout or message.timeout, message.timeout)
        return decoded

    def _decode(self, request: Any, raw: Sequence[bytes | memoryview]) -> Decoded:
        ports, inputs = self._ports, request.inputs
        parameters = None
        if request.parameters:
            # As in Triton, the outputs are raw unless they are asked not to be.
            parameters = _parameters(request, Parameters, binary_data_output=True)
            ports.select(parameters.signature)
        tensors: Tensors = {}
        for index, item in enumerate(inputs):
            name = item.name
            if item.parameters:
                _parameters(item, TensorParameters)
            if name in tensors:
                raise repeated(name)
            try:
                reader = ports.reader(name, item.datatype, tuple(item.shape[:]))
                if not raw:
                    tensors[name] = self._read_typed(reader, item.contents)
                elif len(raw) != len(inputs) or item.contents.ListFields():
                    raise ValueError(
                        "give either every input its 'contents', or one entry of "
                        "'raw_input_contents' for each"
                    )
                else:
                    tensors[name] = ports.read_binary(reader, memoryview(raw[index]))
            except ValueError as error:
                raise faulty(name, error) from None

        ports.complete(tensors)
        if parameters is None and not request.outputs:
            return Decoded(tensors, (self._all_raw, True, request.id), binary=True)
        parameters = parameters or Parameters(binary_data_output=True)
        outputs = [
            Output(each.name, _parameters(each, TensorParameters)) for each in request.outputs
        ]
        wanted = wanted_outputs(ports, outputs, binary=True)
        as_raw = parameters.binary_data_output
        cheap = as_raw and not any(each.classes for each in wanted)
        return scheduled(tensors, (wanted, as_raw, request.id), parameters, binary=cheap)

    def encode(self, tensors: Tensors, form: tuple[list[Wanted], bool, str]) -> Content:
        wanted, raw, request_id = form
        arrays = [each.pick(tensors, self._ports.contract) for each in wanted]
        head = self._head(
            *[(w.name, a.dtype, a.shape) for w, a in zip(wanted, arrays, strict=True)]
        )
        # FP16 and BF16 have no typed field, and the two forms may not be mixed.
        if not raw and all(DATATYPES[array.dtype] in _FIELDS for array in arrays):
            return _typed(head, request_id, arrays)
        return write_response(head, request_id, [*map(to_binary, arrays)])

    def _read_typed(self, reader: TensorReader, contents: Any) -> Array:
        self._ports.count(reader.count)
        if (field := _FIELDS.get(reader.datatype)) is None:
            raise ValueError(f"{reader.datatype} can be sent only in 'raw_input_contents'")
        values = getattr(contents, field)
        if len(values) != reader.count:
            shape = list(reader.shape)
            raise ValueError(
                f"shape {shape} needs {reader.count} values in {field!r}, got {len(values)}"
            )
        if reader.datatype == "BYTES":
            self._ports.contract.check_effort(reader.count)
            only_text = self._ports.only_text
            strings = [to_element(s, index, only_text=only_text) for index, s in enumerate(values)]
            return reader.read_strings(strings)
        array = np.array(values)
        return array.reshape(reader.shape) if array.dtype == reader.dtype else reader.read(array)

    def _describe(self, *outputs: tuple[str, np.dtype[Any], Shape]) -> bytes:
        described = [{"name": n, "datatype": DATATYPES[d], "shape": s} for n, d, s in outputs]
        head: bytes = Response(**self._names, outputs=described).SerializeToString()
        return head


def _typed(head: bytes, request_id: str, arrays: Sequence[Array]) -> bytes:
    response = Response.FromString(head)
    response.id = request_id
    for output, array in zip(response.outputs, arrays, strict=True):
        values = map(to_bytes, array.flat) if array.dtype == object else array.ravel().tolist()
        getattr(output.contents, _FIELDS[output.datatype]).extend(values)
    serialized: bytes = response.SerializeToString()
    return serialized


def parameter_values(owner: Any) -> dict[str, Any]:
    return {key: value for key, each in owner.parameters.items() for _, value in each.ListFields()}


def _parameters(owner: Any, kind: type[Struct], **defaults: object) -> Struct:
    try:
        return msgspec.convert(defaults | parameter_values(owner), kind, strict=False)
    except ValueError as error:
        raise InvalidRequest(f"a parameter is not valid: {error}") from None
