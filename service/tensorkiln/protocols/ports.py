"""Holds a request against a model's inputs and outputs, whichever protocol it came by."""

import math
from functools import lru_cache

from tensorkiln.errors import InvalidTensor, TooLarge, listing
from tensorkiln.protocols.binary_tensors import from_binary
from tensorkiln.protocols.codec import Contract, OtherSignature
from tensorkiln.protocols.json_tensors import TensorReader
from tensorkiln.tensors import Array, Shape, Tensors, TensorSpec

MAX_RANK = 32


class Ports:
    """A fault in one tensor is a `ValueError`, which the codec passes through `faulty`."""

    def __init__(self, contract: Contract) -> None:
        self.contract = contract
        signature = contract.signature
        self.inputs = {spec.name: spec for spec in signature.inputs}
        self.outputs = {spec.name: spec for spec in signature.outputs}
        self._required = {spec.name for spec in signature.required}
        self._unused = [spec.name for spec in signature.inputs if spec.unused]
        self._natural = [spec.name for spec in signature.required if spec.natural]
        self.takes_strings = any(spec.datatype == "BYTES" for spec in signature.inputs)
        # TensorFlow's strings are any bytes. Those of ONNX and PyTorch are text.
        self.only_text = contract.runtime != "tensorflow"
        # Most requests repeat the names, types and shapes of an earlier one.
        self.reader = lru_cache(256)(self._reader)

    def input(self, name: str) -> TensorSpec:
        if name not in self.inputs:
            raise ValueError(f"the model has no such input; it takes {listing(self.inputs)}")
        return self.inputs[name]

    def output(self, name: str) -> TensorSpec:
        if name not in self.outputs:
            raise InvalidTensor(
                f"the model has no output {name[:200]!r}; it gives {listing(self.outputs)}"
            )
        return self.outputs[name]

    def only_input(self) -> TensorSpec | None:
        """The input that a tensor without a name is meant for."""
        specs = self.contract.signature.required or self.contract.signature.inputs
        return specs[0] if len(specs) == 1 else None

    def select(self, signature_name: str | None) -> None:
        if signature_name and signature_name != self.contract.signature_name:
            raise OtherSignature(signature_name)

    def read_binary(self, reader: TensorReader, data: memoryview) -> Array:
        if reader.datatype == "BYTES":
            self.count(reader.count)
            self.contract.check_effort(min(reader.count, len(data) / 4))
        return from_binary(data, reader.datatype, reader.shape, only_text=self.only_text)

    def count(self, values: int) -> None:
        """To be called before that many values are made."""
        if values > (limit := self.contract.max_elements):
            raise TooLarge(
                f"{values} values are over the limit of {limit}, which --max-elements sets; "
                "numbers that are sent as binary do not count"
            )

    def complete(self, tensors: Tensors) -> Tensors:
        """What the engine is to be given."""
        if not tensors.keys() >= self._required:
            name = min(self._required - tensors.keys(), key=list(self.inputs).index)
            raise InvalidTensor(
                f"input {name!r} ({self.inputs[name]}) is missing; got {listing(tensors)}"
            )
        for name in self._natural:
            if (least := tensors[name].min(initial=0)) < 0:
                raise InvalidTensor(f"input {name!r}: expected ids from 0 up, got {least}")
        for name in self._unused:
            tensors.pop(name, None)
        return tensors

    def _reader(self, name: str, datatype: str, shape: Shape) -> TensorReader:
        spec = self.input(name)
        if datatype != spec.datatype or not spec.admits(shape):
            raise ValueError(f"expected {spec}, got {datatype[:20]} {list(shape[:20])}")
        if len(shape) > MAX_RANK or any(size < 0 for size in shape):
            raise ValueError(
                f"expected up to {MAX_RANK} sizes, none negative, got {list(shape[:40])}"
            )
        # No data backs these sizes, and yet a model can make a full tensor of them.
        if 0 in shape and math.prod(filter(None, shape)) > self.contract.max_elements:
            raise ValueError(f"the other sizes of the empty shape {list(shape)} are too large")
        return TensorReader(datatype, shape)


def faulty(name: str, fault: ValueError) -> InvalidTensor:
    return InvalidTensor(f"input {name[:200]!r}: {fault}")


def repeated(name: str) -> InvalidTensor:
    return InvalidTensor(f"input {name!r} is given more than once")
