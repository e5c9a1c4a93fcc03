"""An input of a PyTorch model, with all that the file and the user tell about it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorkiln.documents import Options
from tensorkiln.facade import own_names
from tensorkiln.formats.original import Context
from tensorkiln.formats.stated import narrow, no_such_input
from tensorkiln.tensors import DATATYPES, DTYPES, FLOATS, FREE, Array, Shape, TensorSpec


@dataclass(frozen=True)
class Port:
    name: str
    datatypes: tuple[str, ...]
    """The likeliest first."""
    shape: Shape | None = None
    optional: bool = False
    example: Array | None = None
    """What the model was traced or exported with."""
    traced: bool = False
    """The sizes of `example` are the intended ones, unless very different ones run too."""
    sample: Array | None = None
    default: Any = None
    entries: int | None = None
    """Of the table that it indexes."""
    features: int | None = None
    """The size that the first weight on its way expects."""
    values: tuple[int, ...] = ()
    """For a number, those that the model compares it with."""

    def spec(self, like: Array | None = None) -> TensorSpec:
        datatype = self.datatypes[0] if like is None else DATATYPES[like.dtype]
        return TensorSpec(
            name=self.name, datatype=datatype, shape=self.shape, optional=self.optional
        )

    def fill(self, shape: Shape, datatype: str, whole: int = 1) -> Array:
        if datatype in FLOATS:
            values = np.random.default_rng(0).uniform(0.1, 1, shape)
            return np.asarray(values).astype(DTYPES[datatype])
        value = "text" if datatype == "BYTES" else 0 if self.entries == 1 else whole
        return np.full(shape, value, DTYPES[datatype])


def with_stated(ports: list[Port], context: Context) -> list[Port]:
    """With what `input=` and `samples` add."""
    by_name = {port.name: port for port in ports}
    for spec in _stated_inputs(context.options, list(by_name)):
        if spec.name not in by_name:
            raise no_such_input(spec.name, by_name)
        by_name[spec.name] = _stated(by_name[spec.name], spec)
    for name, array in context.samples.items():
        if name in by_name:
            by_name[name] = _sampled(by_name[name], array)
    return list(by_name.values())


def _stated_inputs(options: Options, own: list[str]) -> list[TensorSpec]:
    stated = options.stated_inputs()
    names = own_names([spec.name for spec in stated], own, by_position=options.by_position)
    if names is None:
        return stated
    return [
        spec.model_copy(update={"name": name}) for spec, name in zip(stated, names, strict=True)
    ]


def _stated(port: Port, spec: TensorSpec) -> Port:
    # Where the type is a guess, the user knows better.
    guessed = len(port.datatypes) > 1 and spec.datatype != "BYTES"
    own = replace(port, datatypes=(spec.datatype,)) if guessed else port
    shape = narrow([own.spec()], [spec])[0].shape or ()
    example = port.example
    if example is not None:
        example = resized(example, {axis: n for axis, n in enumerate(shape) if n != FREE})
    return replace(port, datatypes=(spec.datatype,), shape=shape, example=example, traced=False)


def _sampled(port: Port, array: Array) -> Port:
    datatypes = port.datatypes
    if len(datatypes) > 1 and array.dtype in DATATYPES:
        # NumPy makes float64 unasked, so the weights say more about the width of floats.
        floats = {DATATYPES[array.dtype], datatypes[0]} <= FLOATS
        datatypes = (datatypes[0] if floats else DATATYPES[array.dtype],)
    shape = (FREE,) * array.ndim if port.shape is None else port.shape
    if array.ndim == len(shape) + 1 and len(array):
        array = np.asarray(array[0])
    fits = array.ndim == len(shape) and (array.dtype.kind in "biuf") != (datatypes[0] == "BYTES")
    sample = array.astype(DTYPES[datatypes[0]]) if fits and array.size else None
    return replace(port, datatypes=datatypes, shape=shape, sample=sample)


def resized(array: Array, sizes: dict[int, int]) -> Array:
    """Cut or repeated, so that its values stay ones that the model takes."""
    for axis, size in sizes.items():
        array = np.take(array, np.arange(size), axis, mode="wrap") if array.size else array
    return array
