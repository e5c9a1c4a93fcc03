"""A protocol's codec, bound to one version."""

from typing import Any, Self

import msgspec

from tensorkiln.facade import Binding
from tensorkiln.protocols.codec import Codec, Contract, Decoded
from tensorkiln.tensors import Tensors


class BoundCodec:
    """Its tensors are those that the engine knows, even where clients know them otherwise."""

    def __init__(
        self, kind: type[Codec[Any, Any]], contract: Contract, binding: Binding | None
    ) -> None:
        self.kind, self._contract, self._binding = kind, contract, binding
        self._codec = kind(contract)
        self.text_size = self._codec.text_size

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        # A codec cannot be pickled, so a helper process makes its own.
        contract = msgspec.structs.replace(self._contract, hurried=False)
        return type(self), (self.kind, contract, self._binding)

    def decode(self, message: Any) -> Decoded:
        request = self._codec.decode(message)
        if self._binding:
            request.inputs = self._binding.inward(request.inputs)
        return request

    def encode(self, outputs: Tensors, form: Any) -> Any:
        shown = self._binding.outward(outputs) if self._binding else outputs
        return self._codec.encode(shown, form)
