"""The options `input=` and `output=`, which mean the same for every format."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from tensorkiln.errors import InvalidModel, listing
from tensorkiln.tensors import FREE, TensorSpec

T = TypeVar("T")


def narrow(own: Sequence[TensorSpec], stated: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    specs = {spec.name: spec for spec in own}
    for spec in stated:
        if spec.name not in specs:
            raise no_such_input(spec.name, specs)
        declared = specs[spec.name]
        assert spec.shape is not None
        # A size that the model fixes stays fixed where the user leaves it free.
        sizes = zip(spec.shape, declared.shape or spec.shape, strict=False)
        shape = tuple(fixed if size == FREE else size for size, fixed in sizes)
        fits = len(shape) == len(spec.shape) and declared.admits(shape)
        if spec.datatype != declared.datatype or not fits:
            raise InvalidModel(
                f"input={spec.name!r} says {spec}, but the model declares {declared}; "
                "input= can only narrow that"
            )
        specs[spec.name] = declared.model_copy(update={"shape": shape})
    return tuple(specs.values())


def choose_outputs(
    names: Sequence[str], own: Mapping[str, T], inner: Mapping[str, T] = {}
) -> dict[str, T]:
    """Those that `output=` names, among the model's own and its inner tensors, or else its own."""
    for name in names:
        if name not in own and name not in inner:
            raise no_such_output(name, own, inner)
    return {name: own[name] if name in own else inner[name] for name in names or own}


def no_such_input(name: str, own: Collection[str]) -> InvalidModel:
    return InvalidModel(f"input={name!r} is none of the inputs: {listing(own)}")


def no_such_output(name: str, own: Collection[str], inner: Collection[str] = ()) -> InvalidModel:
    alike = difflib.get_close_matches(name, inner, n=5, cutoff=0.4)
    return InvalidModel(
        f"output={name!r} is no tensor of the model; try {listing(dict.fromkeys([*own, *alike]))}"
    )
