"""The Open Inference Protocol v2 over HTTP, with its binary tensor extension."""

from functools import lru_cache
from typing import Any, TypeAlias

import orjson
from msgspec import UNSET

from tensorkiln.errors import InvalidRequest, InvalidTensor, listing
from tensorkiln.protocols.binary_tensors import from_binary, to_binary
from tensorkiln.protocols.codec import Body, Contract, Decoded
from tensorkiln.protocols.json_tensors import (
    TensorReader,
    is_finite,
    to_json,
    to_json_with_non_finite,
)
from tensorkiln.protocols.oip_request import Request, TensorParameters, parse_request
from tensorkiln.tensors import DATATYPES, Shape, Tensors, TensorSpec

HEADER_LENGTH = "inference-header-content-length"

Wanted: TypeAlias = list[tuple[TensorSpec, bool]]
"""The outputs to send, each with whether it goes as binary."""

_NUMPY = orjson.OPT_SERIALIZE_NUMPY
_LONG_REPLY = 4096


class OipCodec:
    """Checks requests against one model version's signature, and writes its replies."""

    def __init__(self, contract: Contract) -> None:
        self._name, self._version, signature = contract.name, contract.version, contract.signature
        self._inputs = inputs = {spec.name: spec for spec in signature.inputs}
        self._outputs = {spec.name: spec for spec in signature.outputs}
        self._required = {spec.name for spec in signature.required}
        self._unused = [spec.name for spec in signature.inputs if spec.unused]
        self._natural = [spec.name for spec in signature.required if spec.natural]
        self._all_as_json: Wanted = [(spec, False) for spec in signature.outputs]
        # Most requests repeat the names, types and shapes of an earlier one.
        self._reader = lru_cache(256)(lambda *described: _reader_for(inputs, *described))

    def decode(self, message: Body) -> Decoded:
        body, header_length = message
        if header_length is None:
            request, position = parse_request(body), len(body)
        elif header_length <= len(body):
            request, position = parse_request(body[:header_length]), header_length
        else:
            raise InvalidRequest(f"{HEADER_LENGTH} is {header_length}, past the end of the body")

        tensors: Tensors = {}
        for item in request.inputs:
            try:
                reader = self._reader(item.name, item.datatype, item.shape)
                size = _supported(item.parameters).binary_data_size if item.parameters else None
                if (size is None) == (item.data is UNSET):
                    raise ValueError("give either 'data' or the parameter 'binary_data_size'")
                if size is None:
                    tensors[item.name] = reader.read(item.data)
                else:
                    data = memoryview(body)[position : position + size]
                    position += size
                    tensors[item.name] = from_binary(data, item.datatype, item.shape)
            except ValueError as error:
                raise InvalidTensor(f"input {item.name[:200]!r}: {error}") from None

        if position != len(body):
            raise InvalidRequest(f"the JSON accounts for {position} bytes of a body of {len(body)}")
        if len(tensors) != len(request.inputs) or not tensors.keys() >= self._required:
            raise self._miscounted(request)
        for name in self._natural:
            if (least := tensors[name].min(initial=0)) < 0:
                raise InvalidTensor(f"input {name!r}: expected ids from 0 up, got {least}")
        for name in self._unused:
            tensors.pop(name, None)
        plain = not request.outputs and request.parameters is None
        return Decoded(tensors, (self._all_as_json if plain else self._wanted(request), request.id))

    def encode(self, tensors: Tensors, form: tuple[Wanted, str | None]) -> Body:
        wanted, request_id = form
        outputs: list[dict[str, Any]] = []
        blocks: list[memoryview] = []
        for spec, binary in wanted:
            array = tensors[spec.name]
            output: dict[str, Any] = {
                "name": spec.name,
                "datatype": DATATYPES[array.dtype],
                "shape": array.shape,
            }
            if binary:
                blocks.append(to_binary(array))
                output["parameters"] = {"binary_data_size": len(blocks[-1])}
            else:
                output["data"] = to_json(array)
            outputs.append(output)
        reply = {"model_name": self._name, "model_version": self._version, "outputs": outputs}
        if request_id is not None:
            reply["id"] = request_id

        text = orjson.dumps(reply, option=_NUMPY)
        # In a long reply it is quicker to look at the numbers than at their text.
        if (
            b"null" in text
            if len(text) < _LONG_REPLY
            else not all(map(is_finite, tensors.values()))
        ):
            for output in outputs:
                if "data" in output:
                    output["data"] = to_json_with_non_finite(tensors[output["name"]])
            text = orjson.dumps(reply, option=_NUMPY)
        return (b"".join([text, *blocks]), len(text)) if blocks else (text, None)

    def _miscounted(self, request: Request) -> InvalidTensor:
        names = [item.name for item in request.inputs]
        for name, spec in self._inputs.items():
            if names.count(name) > 1:
                return InvalidTensor(f"input {name!r} is given more than once")
            if name in self._required and name not in names:
                return InvalidTensor(f"input {name!r} ({spec}) is missing; got {listing(names)}")
        raise AssertionError(names)

    def _wanted(self, request: Request) -> Wanted:
        if request.parameters and request.parameters.signature is not None:
            raise InvalidRequest("a version serves one signature; upload with signature=NAME")
        binary = request.parameters is not None and request.parameters.binary_data_output
        if not request.outputs:
            return [(spec, binary) for spec in self._outputs.values()]
        wanted: dict[str, tuple[TensorSpec, bool]] = {}
        for output in request.outputs:
            if output.name not in self._outputs:
                raise InvalidTensor(
                    f"{output.name[:200]!r} is not an output; those are {listing(self._outputs)}"
                )
            own = _supported(output.parameters).binary_data if output.parameters else None
            wanted[output.name] = (self._outputs[output.name], binary if own is None else own)
        return list(wanted.values())


def tensor_metadata(spec: TensorSpec) -> dict[str, Any]:
    shape = [-1] if spec.shape is None else list(spec.shape)
    notes = {"any_rank": spec.shape is None, "optional": spec.optional, "labels": spec.labels}
    parameters = {key: value for key, value in notes.items() if value}
    described = {"name": spec.name, "datatype": spec.datatype, "shape": shape}
    return described | ({"parameters": parameters} if parameters else {})


def _reader_for(
    specs: dict[str, TensorSpec], name: str, datatype: str, shape: Shape
) -> TensorReader:
    spec = specs.get(name)
    if spec is None:
        raise ValueError(f"the model has no such input; it takes {listing(specs)}")
    if datatype != spec.datatype or not spec.admits(shape):
        raise ValueError(f"expected {spec}, got {datatype[:20]} {list(shape[:20])}")
    if len(shape) > 32 or any(size < 0 for size in shape):
        raise ValueError(f"expected up to 32 sizes, none negative, got {list(shape[:40])}")
    return TensorReader(datatype, shape)


def _supported(parameters: TensorParameters) -> TensorParameters:
    if parameters.classification or parameters.shared_memory_region is not None:
        raise InvalidRequest("the classification and shared memory extensions are not supported")
    return parameters
