"""`:predict`, in the row form (`instances`) and the columnar one (`inputs`)."""

from typing import Any, NamedTuple

import msgspec
import numpy as np
import simdjson
from msgspec import UNSET

from tensorkiln.errors import InvalidRequest, InvalidTensor, listing
from tensorkiln.protocols.codec import Body, Contract, Decoded
from tensorkiln.protocols.json_body import JsonBody
from tensorkiln.protocols.json_bulk import Bulk
from tensorkiln.protocols.ports import Ports, faulty
from tensorkiln.protocols.tfserving.values import is_base64, nested, read_strings, shape_of, write
from tensorkiln.tensors import Array, Tensors

_FORM = '{"instances": [row, ...]} or {"inputs": {"NAME": tensor, ...}}'


class Request(msgspec.Struct, gc=False):
    instances: list[Any] | msgspec.UnsetType = UNSET
    inputs: Any = UNSET
    signature_name: str | None = None
    signature: Any = UNSET


class Form(NamedTuple):
    rows: bool
    bare: bool
    """Rows of one value came without their lists, and go back so."""


_FORMS = {(rows, bare): Form(rows, bare) for rows in (False, True) for bare in (False, True)}


class PredictCodec:
    def __init__(self, contract: Contract) -> None:
        self._ports = ports = Ports(contract)
        self._only = ports.only_input()
        self._parse = JsonBody(Request, _FORM, ports, self._in_bulk).parse

    def text_size(self, message: Body) -> int:
        return len(message[0])

    def decode(self, message: Body) -> Decoded:
        request = self._parse(message[0])
        if request.signature is not UNSET:
            raise InvalidRequest("on this route a signature is chosen with 'signature_name'")
        self._ports.select(request.signature_name)
        instances = request.instances
        if (instances is UNSET) == (request.inputs is UNSET):
            raise InvalidRequest(f"give either 'instances' or 'inputs', as in {_FORM}")
        columns = self._named(request.inputs) if instances is UNSET else self._columns(instances)

        tensors: Tensors = {}
        bare = False
        for name, data in columns.items():
            try:
                tensors[name], widened = self._read(name, data)
            except ValueError as error:
                raise faulty(name, error) from None
            bare |= widened
        return Decoded(self._ports.complete(tensors), _FORMS[instances is not UNSET, bare])

    def encode(self, tensors: Tensors, form: Form) -> Body:
        names = self._ports.outputs
        if form.bare:
            tensors = {n: a[:, 0] if a.shape[1:] == (1,) else a for n, a in tensors.items()}

        def document(exact: bool) -> dict[str, Any]:
            key = "predictions" if form.rows else "outputs"
            if len(names) == 1:
                [name] = names
                return {key: nested(name, tensors[name], exact=exact)}
            if not form.rows:
                return {key: {name: nested(name, tensors[name], exact=exact) for name in names}}
            rows = range(self._common_rows(tensors))
            return {
                key: [
                    {n: nested(n, tensors[n][row, ...], exact=exact) for n in names} for row in rows
                ]
            }

        return write(document, tensors), None

    def _has_names(self, value: Any) -> bool:
        return type(value) is dict and ("b64" in self._ports.inputs or not is_base64(value))

    def _named(self, value: Any) -> dict[str, Any]:
        return value if self._has_names(value) else {self._only_name(): value}

    def _only_name(self) -> str:
        if self._only is None:
            raise InvalidTensor(
                f"the model takes {listing(self._ports.inputs)}, so give an object with each "
                "input under its name"
            )
        return self._only.name

    def _columns(self, instances: Any) -> dict[str, Any]:
        if type(instances) is not list:
            return self._named(instances)  # The bulk parser has made columns already.
        if not instances:
            raise InvalidRequest("'instances' is empty")
        first = instances[0]
        if not self._has_names(first):
            return {self._only_name(): instances}
        for index, instance in enumerate(instances):
            if type(instance) is not dict or instance.keys() != first.keys():
                names = listing(key[:200] for key in first)
                raise InvalidTensor(f"instance {index} is not an object of {names} like the first")
        return {name: [instance[name] for instance in instances] for name in first}

    def _read(self, name: str, data: Any) -> tuple[Array, bool]:
        """The tensor, and whether it was given an axis."""
        spec = self._ports.input(name)
        if type(data) is np.ndarray:
            shape, data = data.shape, data.ravel()
        else:
            shape = shape_of(data)
        # TensorFlow Serving's own examples send [1, 2, 5] to an input of shape [-1, 1].
        widened = len(shape) == 1 and spec.shape is not None and spec.shape[1:] == (1,)
        reader = self._ports.reader(name, spec.datatype, (*shape, 1) if widened else shape)
        if spec.datatype == "BYTES":
            return read_strings(reader, data, only_text=self._ports.only_text), widened
        return reader.read(data), widened

    def _common_rows(self, tensors: Tensors) -> int:
        shapes = {name: tensors[name].shape for name in self._ports.outputs}
        if len({shape[:1] for shape in shapes.values()}) > 1 or () in shapes.values():
            found = ", ".join(f"{name!r} is {list(shape)}" for name, shape in shapes.items())
            raise InvalidRequest(
                f"the outputs do not split into rows ({found[:400]}); send 'inputs' instead of "
                "'instances'"
            )
        rows = len(tensors[next(iter(shapes))])
        self._ports.count(rows * len(shapes))
        self._ports.contract.check_effort(2 * rows * len(shapes))
        return rows

    def _in_bulk(self, bulk: Bulk) -> Request:
        def numbers(name: str, data: Any) -> Array:
            shape = shape_of(data)
            return bulk.numbers(data, self._ports.inputs[name].datatype, shape).reshape(shape)

        request = msgspec.convert(bulk.members(bulk.root, "instances", "inputs"), Request)
        if request.signature_name not in (None, "", self._ports.contract.signature_name):
            raise ValueError
        [key] = {"instances", "inputs"}.intersection(bulk.root.keys())
        value = bulk.root[key]
        if key == "inputs" and isinstance(value, simdjson.Object):
            columns = {name: numbers(name, value[name]) for name in bulk.keys(value)}
        elif key == "instances" and isinstance(value[0], simdjson.Object):
            rows = bulk.items(value)
            [names] = {frozenset(bulk.keys(row)) for row in rows}
            columns = {name: np.stack([numbers(name, row[name]) for row in rows]) for name in names}
        elif self._only:
            columns = {self._only.name: numbers(self._only.name, value)}
        else:
            raise ValueError
        setattr(request, key, columns)
        return request
