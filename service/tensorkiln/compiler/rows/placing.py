"""What the rules share: finding the rows in the inputs, and putting them in the outputs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from tensorkiln.compiler.rows.facts import Coupled, Fact, Size
from tensorkiln.compiler.rows.step import Step

Apply: TypeAlias = Callable[[Step], list[Fact]]

ACROSS = "works across rows"


def carrier_of(facts: Iterable[Fact]) -> Fact:
    """One of the tensors with rows, all of which must arrange them alike."""
    first, *others = (fact for fact in facts if fact.axis is not None)
    if any((row_span(other), other.outer) != (row_span(first), first.outer) for other in others):
        raise Coupled("lines the rows up with another dimension")
    return first


def row_axis(fact: Fact) -> int:
    if fact.axis is None:
        raise Coupled(ACROSS)
    return fact.axis


def row_span(fact: Fact) -> Size:
    return fact.sizes[row_axis(fact)]


def placed(step: Step, *axes: int, rank: int | None = None) -> list[Fact]:
    """The inferred outputs, with the rows on these axes. The last axis serves any more outputs."""
    carrier = carrier_of(step.inputs)
    outputs = []
    for index, fact in enumerate(step.inferred):
        if fact.shape is None and rank is not None:
            fact = replace(fact, shape=tuple(Size.unknown() for _ in range(rank)))
        shape = list(fact.sizes)
        shape[axes[min(index, len(axes) - 1)]] = row_span(carrier)
        if sum(size.has_rows for size in shape) > 1:
            raise Coupled("pairs each row with every other")
        outputs.append(Fact(fact.element_type, tuple(shape), carrier.outer))
    return outputs


def reshaped(step: Step, shape: Sequence[Size]) -> list[Fact]:
    if sum(size.has_rows for size in shape) != 1:
        raise Coupled(ACROSS)
    outer = carrier_of(step.inputs).outer
    return [Fact(fact.element_type, tuple(shape), outer) for fact in step.inferred]


def avoiding(step: Step, axes: Iterable[int]) -> int:
    """The first input's row axis, which must not be among those that the op works along."""
    axis = row_axis(step.inputs[0])
    if axis in axes:
        raise Coupled(ACROSS)
    return axis


def along(axes_of: Callable[[Step], Iterable[int]]) -> Apply:
    return lambda step: placed(step, avoiding(step, axes_of(step)), rank=step.inputs[0].rank)


def axis_attribute(default: int) -> Apply:
    return along(lambda step: step.axes(step.attribute("axis", default)))


def same_shape(step: Step) -> list[Fact]:
    return reshaped(step, step.inputs[0].sizes)
