"""Learns the types of a graph's inner tensors from watching it run on inputs of two shapes."""

from collections.abc import Iterable

from tensorkiln.compiler.trials.cases import Case, Trials, common_shape
from tensorkiln.graph.sketch import Type
from tensorkiln.tensors import FREE


def cases_to_watch(trials: Trials) -> tuple[Case, Case]:
    """The smallest of the cases whose shapes are most unlike the first's, and the first."""
    first = trials.cases[0]

    def unlikeness(case: Case) -> tuple[int, int]:
        pairs = [(case.inputs.get(name, own), own) for name, own in first.inputs.items()]
        sizes = (a != b for one, own in pairs for a, b in zip(one.shape, own.shape, strict=False))
        return sum(sizes), -sum(one.size for one, _ in pairs)

    return max(trials.cases, key=unlikeness), first


def vary_every_free_size(trials: Trials) -> bool:
    one, other = (case.inputs for case in cases_to_watch(trials))
    return all(
        spec.shape is not None
        and all(
            size != FREE or one[spec.name].shape[axis] != other[spec.name].shape[axis]
            for axis, size in enumerate(spec.shape)
        )
        for spec in trials.signature.required
        if spec.name in one
    )


def agree(sightings: Iterable[tuple[str, Type]], *, trust_sizes: bool) -> dict[str, Type]:
    """What all sightings of each tensor have in common. Without trust, that is no size."""
    types: dict[str, Type] = {}
    for name, seen in sightings:
        shape = common_shape(types.get(name, seen).shape, seen.shape)
        if shape and not trust_sizes:
            shape = (FREE,) * len(shape)
        types[name] = Type(seen.datatype, shape)
    return types
