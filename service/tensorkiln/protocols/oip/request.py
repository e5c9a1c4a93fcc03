"""What an inference request asks for besides its tensors, over HTTP and gRPC alike."""

from typing import Annotated, Any, NamedTuple, TypeAlias

import msgspec

from tensorkiln.errors import InvalidRequest
from tensorkiln.protocols.codec import Contract, Decoded
from tensorkiln.protocols.oip.classification import Classes
from tensorkiln.protocols.ports import Ports
from tensorkiln.tensors import Array, Tensors

Natural: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]

NO_SHARED_MEMORY = "shared memory is not supported; send the tensors in the request, as binary"


class TensorParameters(msgspec.Struct, frozen=True, gc=False):
    binary_data: bool | None = None
    binary_data_size: Natural | None = None
    classification: Natural = 0
    shared_memory_region: str | None = None

    def __post_init__(self) -> None:
        if self.shared_memory_region is not None:
            raise InvalidRequest(NO_SHARED_MEMORY)


class Input(msgspec.Struct, gc=False):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Any = msgspec.UNSET
    parameters: TensorParameters | None = None


class Output(msgspec.Struct, gc=False):
    name: str
    parameters: TensorParameters | None = None


class Parameters(msgspec.Struct, frozen=True, gc=False):
    binary_data_output: bool = False
    signature: str | None = None
    timeout: Natural = 0
    """Microseconds."""
    priority: Natural = 0
    sequence_id: int | str | None = None

    def __post_init__(self) -> None:
        # Ignoring it would answer each step as if it were the first.
        if self.sequence_id:
            raise InvalidRequest(
                "sequences are not supported, as no state is kept between requests; drop "
                "sequence_id, and pass the model's state as inputs and outputs"
            )


class Request(msgspec.Struct, gc=False):
    inputs: list[Input]
    outputs: list[Output] | None = None
    id: str | None = None
    parameters: Parameters | None = None

    def __post_init__(self) -> None:
        if self.id:
            self.id.encode()  # A lone surrogate could not be sent back.


class Wanted(NamedTuple):
    """An output to send."""

    name: str
    binary: bool
    classes: Classes | None = None
    """If it is its highest classes that are asked for."""

    def pick(self, tensors: Tensors, contract: Contract) -> Array:
        array = tensors[self.name]
        return array if self.classes is None else self.classes.top(array, contract)


def wanted_outputs(ports: Ports, outputs: list[Output] | None, binary: bool) -> list[Wanted]:
    if not outputs:
        return [Wanted(name, binary) for name in ports.outputs]
    wanted: dict[str, Wanted] = {}
    for output in outputs:
        spec, own = ports.output(output.name), output.parameters or TensorParameters()
        if spec.name in wanted:
            raise InvalidRequest(f"the output {spec.name!r} is asked for more than once")
        wanted[spec.name] = Wanted(
            spec.name,
            binary if own.binary_data is None else own.binary_data,
            Classes.of(spec, own.classification) if own.classification else None,
        )
    return list(wanted.values())


def scheduled(inputs: Tensors, form: object, parameters: Parameters, *, binary: bool) -> Decoded:
    return Decoded(inputs, form, parameters.timeout / 1e6 or None, parameters.priority, binary)
