"""The Open Inference Protocol v2 over HTTP, with Triton's extensions to it."""

import math
from typing import Any

import msgspec
import numpy as np
import orjson
import simdjson
from msgspec import UNSET

from tensorkiln.errors import InvalidRequest
from tensorkiln.protocols.binary_tensors import HEADER_LENGTH, to_binary, to_element
from tensorkiln.protocols.codec import Body, Contract, Decoded, ReplyBody
from tensorkiln.protocols.json_body import JsonBody
from tensorkiln.protocols.json_bulk import Bulk
from tensorkiln.protocols.json_tensors import (
    has_non_finite,
    to_json,
    to_json_with_non_finite,
)
from tensorkiln.protocols.oip.request import (
    Input,
    Parameters,
    Request,
    Wanted,
    scheduled,
    wanted_outputs,
)
from tensorkiln.protocols.pieces import content_of
from tensorkiln.protocols.ports import Ports, faulty, repeated
from tensorkiln.tensors import DATATYPES, FREE, Shape, Tensors, TensorSpec

_NUMPY = orjson.OPT_SERIALIZE_NUMPY
_FORM = (
    '{"inputs": [{"name": ..., "datatype": ..., "shape": [...], "data": [...]}]}, or with binary '
    "tensors, the length of the JSON in the header Inference-Header-Content-Length"
)


class OipCodec:
    """Checks requests against one model version's signature, and writes its replies."""

    def __init__(self, contract: Contract) -> None:
        self._contract = contract
        self._ports = ports = Ports(contract)
        self._parse = JsonBody(Request, _FORM, ports, _in_bulk).parse
        self._all_as_json = wanted_outputs(ports, None, binary=False)

    def text_size(self, message: Body) -> int:
        body, json_length = message
        return len(body) if json_length is None or self._ports.takes_strings else json_length

    def decode(self, message: Body) -> Decoded:
        body, json_length = message
        if json_length is None:
            request, position = self._parse(body), len(body)
        elif json_length == 0:
            return self._decode_raw(body)
        elif json_length <= len(body):
            request, position = self._parse(body[:json_length]), json_length
        else:
            raise InvalidRequest(f"{HEADER_LENGTH} is {json_length}, past the end of the body")

        ports, parameters = self._ports, request.parameters
        if parameters:
            ports.select(parameters.signature)
        tensors: Tensors = {}
        for item in request.inputs:
            if item.name in tensors:
                raise repeated(item.name)
            try:
                reader = ports.reader(item.name, item.datatype, item.shape)
                size = item.parameters.binary_data_size if item.parameters else None
                if (size is None) == (item.data is UNSET):
                    raise ValueError("give either 'data' or the parameter 'binary_data_size'")
                if size is None:
                    tensors[item.name] = reader.read(item.data)
                else:
                    data = memoryview(body)[position : position + size]
                    position += size
                    tensors[item.name] = ports.read_binary(reader, data)
            except ValueError as error:
                raise faulty(item.name, error) from None

        if position != len(body):
            raise InvalidRequest(f"the JSON accounts for {position} bytes of a body of {len(body)}")
        ports.complete(tensors)
        if parameters is None and not request.outputs:
            return Decoded(tensors, (self._all_as_json, request.id))
        parameters = parameters or Parameters()
        wanted = wanted_outputs(ports, request.outputs, parameters.binary_data_output)
        cheap = all(each.binary and not each.classes for each in wanted)
        return scheduled(tensors, (wanted, request.id), parameters, binary=cheap)

    def encode(self, tensors: Tensors, form: tuple[list[Wanted], str | None]) -> ReplyBody:
        (wanted, request_id), contract = form, self._contract
        outputs: list[dict[str, Any]] = []
        blocks: list[memoryview] = []
        for each in wanted:
            array = each.pick(tensors, contract)
            output: dict[str, Any] = {
                "name": each.name,
                "datatype": DATATYPES[array.dtype],
                "shape": array.shape,
            }
            if each.binary:
                blocks.append(to_binary(array))
                output["parameters"] = {"binary_data_size": len(blocks[-1])}
            else:
                output["data"] = to_json(array)
            outputs.append(output)
        reply = {"model_name": contract.name, "model_version": contract.version, "outputs": outputs}
        if request_id is not None:
            reply["id"] = request_id

        text = orjson.dumps(reply, option=_NUMPY)
        if has_non_finite(text, tensors):
            for output in outputs:
                if isinstance(output.get("data"), np.ndarray):
                    output["data"] = to_json_with_non_finite(output["data"])
            text = orjson.dumps(reply, option=_NUMPY)
        return (content_of([text, *blocks]), len(text)) if blocks else (text, None)

    def _decode_raw(self, body: bytes) -> Decoded:
        """The body is the bytes of the only input, and the reply is binary."""
        ports = self._ports
        if (spec := ports.only_input()) is None:
            raise InvalidRequest(f"{HEADER_LENGTH} may be 0 only for a model with one input")
        try:
            reader = ports.reader(spec.name, spec.datatype, _raw_shape(spec, len(body)))
            if spec.datatype == "BYTES":
                array = reader.read_strings([to_element(body, 0, only_text=ports.only_text)])
            else:
                array = ports.read_binary(reader, memoryview(body))
        except ValueError as error:
            raise faulty(spec.name, error) from None
        wanted = wanted_outputs(ports, None, binary=True)
        return Decoded(ports.complete({spec.name: array}), (wanted, None), binary=True)


def _raw_shape(spec: TensorSpec, size: int) -> Shape:
    shape = [FREE] if spec.shape is None else list(spec.shape)
    if spec.datatype == "BYTES":
        return (1,) * len(shape)
    if shape.count(FREE) > 1 and shape[0] == FREE:
        shape[0] = 1
    if spec.shape is None or shape.count(FREE) > 1:
        raise ValueError(f"the size of a raw body does not tell the shape of {spec}; state it")
    step = abs(math.prod(shape)) * spec.dtype.itemsize or 1
    return tuple(max(1, size // step) if own == FREE else own for own in shape)


def _in_bulk(bulk: Bulk) -> Request:
    request = msgspec.convert(bulk.members(bulk.root, "inputs") | {"inputs": []}, Request)
    for item in bulk.items(bulk.root["inputs"]):
        tensor, data = msgspec.convert(bulk.members(item, "data"), Input), item["data"]
        nesting = tensor.shape if isinstance(data[0], simdjson.Array) else (len(data),)
        tensor.data = bulk.numbers(data, tensor.datatype, nesting)
        request.inputs.append(tensor)
    return request
