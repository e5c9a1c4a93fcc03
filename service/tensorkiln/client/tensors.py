"""NumPy arrays to and from the binary tensors of the Open Inference Protocol."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeGuard

import httpx
import msgspec
import numpy as np
import orjson

from tensorkiln.client.bodies import Body
from tensorkiln.client.documents import Metadata
from tensorkiln.errors import InvalidTensor, listing
from tensorkiln.protocols.binary_tensors import HEADER_LENGTH, from_binary, to_binary, to_bytes
from tensorkiln.protocols.json_tensors import TensorReader
from tensorkiln.protocols.oip.request import Request
from tensorkiln.tensors import DATATYPES, DTYPES, Array, Tensors, map_strings

_ALIGNMENT = 64


class Outputs(dict[str, Array]):
    """The outputs by name, in the model's order."""

    version: str
    """The version that answered."""


def is_typed(inputs: object) -> TypeGuard[Mapping[str, Any]]:
    """Whether these can be sent without asking the server for names or datatypes."""
    return isinstance(inputs, Mapping) and all(hasattr(v, "__array__") for v in inputs.values())


def fit(inputs: Any, metadata: Metadata) -> Tensors:
    """Name a lone input, and give Python's numbers and lists the datatypes of the model."""
    datatypes = {port["name"]: port["datatype"] for port in metadata["inputs"]}
    if not isinstance(inputs, Mapping):
        ports = [p for p in metadata["inputs"] if not p.get("parameters", {}).get("optional")]
        if len(ports) != 1:
            raise InvalidTensor(f"the model takes {listing(datatypes)}; give the inputs by name")
        inputs = {ports[0]["name"]: inputs}
    return {name: _typed(name, value, datatypes) for name, value in inputs.items()}


def _typed(name: str, value: Any, datatypes: dict[str, str]) -> Array:
    if hasattr(value, "__array__"):
        return np.asarray(value)
    try:
        if name not in datatypes:
            raise ValueError(f"the model has no such input; it takes {listing(datatypes)}")
        nested = np.array(value, object)
        values = [each.item() if isinstance(each, np.generic) else each for each in nested.flat]
        if any(isinstance(each, list | tuple | np.ndarray) for each in values):
            raise ValueError("the data is ragged")
        if datatypes[name] == "BYTES" and bytes in map(type, values):
            return nested
        return TensorReader(datatypes[name], nested.shape).read(values)
    except (ValueError, TypeError) as error:
        raise InvalidTensor(f"input {name!r}: {error}") from None


def encode(inputs: Mapping[str, Any], outputs: Sequence[str], parameters: dict[str, Any]) -> Body:
    described, blocks = [], []
    for name, value in inputs.items():
        array = np.asarray(value)
        if array.dtype not in DATATYPES or array.dtype.kind == "O":
            array = _sendable(name, array)
        blocks.append(to_binary(array))
        tensor = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        described.append(tensor | {"parameters": {"binary_data_size": len(blocks[-1])}})
    request = {"inputs": described, "parameters": {"binary_data_output": True, **parameters}}
    if outputs:
        request["outputs"] = [{"name": name} for name in outputs]
    text = orjson.dumps(request)
    # The server has to copy a tensor that does not start at an aligned byte.
    text += b" " * (-len(text) % _ALIGNMENT)
    return Body([text, *blocks], {HEADER_LENGTH: str(len(text))})


def _sendable(name: str, array: Array) -> Array:
    if array.dtype.kind in "OSUT":
        with suppress(UnicodeError):
            if all(isinstance(each, str | bytes) for each in array.flat):
                return map_strings(to_bytes, array)
        raise InvalidTensor(f"input {name!r}: expected numbers of one type, UTF-8 text or bytes")
    if (native := array.dtype.newbyteorder("=")) not in DATATYPES:
        raise InvalidTensor(f"input {name!r}: the protocol has no datatype for {array.dtype}")
    return array.astype(native)


def decode(response: httpx.Response) -> Outputs:
    body = memoryview(response.content)
    position = int(response.headers.get(HEADER_LENGTH, len(body)))
    # Only the standard library reads the NaN of a server that answers in JSON.
    reply = orjson.loads(body[:position]) if position < len(body) else json.loads(response.content)
    outputs = Outputs()
    outputs.version = reply.get("model_version", "")
    for tensor in reply["outputs"]:
        datatype, shape = tensor["datatype"], tuple(tensor["shape"])
        if "data" in tensor:
            array = TensorReader(datatype, shape).read(tensor["data"])
        else:
            start, position = position, position + tensor["parameters"]["binary_data_size"]
            array = from_binary(body[start:position], datatype, shape)
        outputs[tensor["name"]] = array if array.flags.writeable else array.copy()
    return outputs


def inputs_of(request: object) -> Tensors:
    """The arrays in the JSON of an inference request. Faults are `ValueError`s."""
    tensors: Tensors = {}
    for item in msgspec.convert(request, Request).inputs:
        try:
            if item.datatype not in DTYPES or item.data is msgspec.UNSET or item.name in tensors:
                raise ValueError(f"give it once, with data and one of {', '.join(DTYPES)}")
            tensors[item.name] = TensorReader(item.datatype, item.shape).read(item.data)
        except ValueError as error:
            raise ValueError(f"input {item.name!r}: {error}") from None
    return tensors
