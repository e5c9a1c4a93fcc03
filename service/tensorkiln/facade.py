"""How a Triton configuration shows a model's tensors to clients.

A facade lies outside the recipe: the engine is the same under any names, so an edit to the
configuration needs no compile.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from tensorkiln.errors import InferenceFailed, InvalidTensor, listing
from tensorkiln.tensors import FREE, Array, Shape, Signature, Tensors, TensorSpec

_INDEXED = re.compile(r".*__([0-9]{1,4})")


class Port(BaseModel, frozen=True):
    """One tensor. What the configuration leaves out is as the model has it."""

    name: str
    datatype: str | None = None
    shape: Shape | None = None
    """As clients see it, with the batch axis."""
    reshape: Shape | None = None
    """As the model sees it, where that differs. It has as many free sizes as `shape`."""
    labels: tuple[str, ...] | None = None


class Facade(BaseModel, frozen=True):
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    max_batch_size: int = 0
    notes: tuple[str, ...] = ()
    """What is not honoured, of a configuration that came with the files and lies in no folder."""


def own_names(names: Sequence[str], own: Sequence[str], *, by_position: bool) -> list[str] | None:
    """The model's tensor for each name, or None unless each has one of its own.

    By position is Triton's rule for TorchScript: `INPUT__1` is the second, and names that are
    neither of that form nor the model's own count in the order that they are listed.
    """
    found = [name if name in own else name.removesuffix(":0") for name in names]
    if by_position and not set(found) <= set(own):
        indexes = [int(match[1]) for match in map(_INDEXED.fullmatch, names) if match]
        positions = indexes if len(indexes) == len(names) else range(len(names))
        found = [own[position] for position in positions if position < len(own)]
    return found if len(set(found).intersection(own)) == len(names) else None


class Binding:
    """A facade fitted to a compiled model. What does not fit is left out, and named in `notes`."""

    def __init__(self, facade: Facade, own: Signature, *, by_position: bool) -> None:
        self.notes = list(facade.notes)
        self.max_batch_size = facade.max_batch_size
        inputs = self._pair("input", facade.inputs, own.inputs, by_position)
        outputs = self._pair("output", facade.outputs, own.outputs, by_position)
        paired = {link.own.name for link in inputs}
        # Where some inputs are listed, the rest are not taken to have a batch axis.
        most_rows = 0 if facade.inputs else facade.max_batch_size
        inputs += [_Link(spec, spec, most_rows) for spec in own.inputs if spec.name not in paired]
        self._inputs = {link.shown.name: link for link in inputs}
        self._outputs = outputs or [_Link(spec, spec) for spec in own.outputs]
        self.signature = Signature(
            inputs=tuple(link.shown for link in inputs),
            outputs=tuple(link.shown for link in self._outputs),
        )
        """What clients see."""

    def inward(self, inputs: Tensors) -> Tensors:
        """From inputs that have been checked against `signature` to those that the model takes."""
        own: Tensors = {}
        for name, array in inputs.items():
            link = self._inputs[name]
            own[link.own.name] = link.inward(array)
        return own

    def as_sent(self, own: Tensors) -> Tensors | None:
        """The reverse of `inward`. None if the configuration would not let these in."""
        links = [link for link in self._inputs.values() if link.own.name in own]
        if not all(link.lets_in(own[link.own.name]) for link in links):
            return None
        return {link.shown.name: link.outward(own[link.own.name]) for link in links}

    def outward(self, outputs: Tensors) -> Tensors:
        return {link.shown.name: link.outward(outputs[link.own.name]) for link in self._outputs}

    def _pair(
        self, side: str, ports: Sequence[Port], specs: Sequence[TensorSpec], by_position: bool
    ) -> list["_Link"]:
        by_name, names = {spec.name: spec for spec in specs}, [port.name for port in ports]
        found = own_names(names, list(by_name), by_position=by_position)
        # An input that is not listed keeps its name, so no other may take that.
        if found is None or (side == "input" and set(names) & (by_name.keys() - found)):
            self.notes.append(
                f"the {side}s of the configuration, {listing(names)}, do not match those of the "
                f"model, which go by their own names: {listing(by_name)}"
            )
            return []
        return [
            self._link(side, port, by_name[name]) for port, name in zip(ports, found, strict=True)
        ]

    def _link(self, side: str, port: Port, own: TensorSpec) -> "_Link":
        stated = TensorSpec(
            name=port.name,
            datatype=port.datatype or own.datatype,
            shape=port.shape if port.reshape is None else port.reshape,
        )
        shape = own.shape if stated.shape is None else _common_shape(stated.shape, own.shape)
        shapes_clash = stated.shape is not None and shape is None
        if shapes_clash or stated.datatype != own.datatype:
            self.notes.append(
                f"the configuration has {side} {port.name!r} as {stated}, but it is served as the "
                f"model has it, {own}"
            )
        inner = None
        if shapes_clash:
            shape = own.shape
        elif port.reshape is not None:
            shape, inner = port.shape, own.model_copy(update={"shape": port.reshape})
        changes = {"name": port.name, "shape": shape, "labels": port.labels or own.labels}
        return _Link(own, own.model_copy(update=changes), self.max_batch_size, inner)


@dataclass(frozen=True)
class _Link:
    """One tensor, as the model has it and as it is shown."""

    own: TensorSpec
    shown: TensorSpec
    most_rows: int = 0
    """Of an input. Zero is no limit."""
    inner: TensorSpec | None = None
    """The model's side of a reshape."""

    def lets_in(self, array: Array) -> bool:
        """Whether an input of the model's can come from a client."""
        return (self.inner or self.shown).admits(array.shape) and not self._too_long(array)

    def inward(self, array: Array) -> Array:
        if self._too_long(array):
            raise InvalidTensor(
                f"input {self.shown.name!r} has a batch of {len(array)}, but the model's "
                f"configuration sets max_batch_size to {self.most_rows}"
            )
        if self.inner is None:
            return array
        array = _reshaped(array, self.shown, self.inner)
        if not self.own.admits(array.shape):
            raise InvalidTensor(
                f"input {self.shown.name!r} is reshaped to {list(array.shape)}, but the model "
                f"takes {self.own}"
            )
        return array

    def outward(self, array: Array) -> Array:
        if self.inner is None:
            return array
        if not self.inner.admits(array.shape):
            raise InferenceFailed(
                f"output {self.shown.name!r} came out as {list(array.shape)}, but the reshape in "
                f"the model's configuration expects {self.inner}"
            )
        return _reshaped(array, self.inner, self.shown)

    def _too_long(self, array: Array) -> bool:
        return array.ndim > 0 and 0 < self.most_rows < len(array)


def _common_shape(stated: Shape, own: Shape | None) -> Shape | None:
    """Each size that either fixes; None where they disagree."""
    if own is None:
        return stated
    pairs = list(zip(stated, own, strict=False))
    if len(stated) != len(own) or any(FREE not in pair and pair[0] != pair[1] for pair in pairs):
        return None
    return tuple(map(max, pairs))


def _reshaped(array: Array, source: TensorSpec, target: TensorSpec) -> Array:
    """The free sizes carry over in their order."""
    sizes = zip(array.shape, source.shape or (), strict=True)
    free = (size for size, stated in sizes if stated == FREE)
    return array.reshape([next(free) if size == FREE else size for size in target.shape or ()])
