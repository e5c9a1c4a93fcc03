"""Inputs that a model might take, the likeliest first."""

import itertools
import math
from collections.abc import Iterator, Sequence

from tensorkiln.formats.torch.interface.ports import Port, resized
from tensorkiln.tensors import FREE, Array, Shape, Tensors

ROWS = 2

# With every size at `ROWS`, all ties between sizes hold, whatever they are.
_USUAL_SIZES = (8, ROWS, 32, 28, 64, 224, 128, 256, 512, 1, 1024, 16000)
MOST_ELEMENTS = 2**22
_MOST_COMBINATIONS = 100


def known_inputs(ports: Sequence[Port]) -> Iterator[Tensors]:
    """From the user's samples or the file's example, with few rows if the model allows."""
    for arrays in ([port.sample for port in ports], [port.example for port in ports]):
        whole = {p.name: a for p, a in zip(ports, arrays, strict=True) if a is not None}
        if len(whole) == len(ports):
            for rows in (ROWS, 1):
                yield {port.name: _first_rows(port, whole[port.name], rows) for port in ports}
            yield whole


def guessed_inputs(ports: Sequence[Port], layered: bool) -> Iterator[Tensors]:
    """`layered` models convolve or recur, which also works without a batch axis: try it last."""
    ranks = (4, 3, 2, 5, 1) if layered else (2, 3, 4, 1)
    choices = [ranks if port.shape is None else (len(port.shape),) for port in ports]
    uniform = [tuple(rank if rank in own else own[0] for own in choices) for rank in ranks]
    mixed = itertools.islice(itertools.product(*choices), _MOST_COMBINATIONS)
    datatypes = list(itertools.islice(_variations([p.datatypes for p in ports]), 12))
    wholes = dict.fromkeys((1, *(value for port in ports for value in port.values)))
    rounds = (
        (datatypes[:1], uniform, _USUAL_SIZES),
        (datatypes, [*uniform, *mixed], _USUAL_SIZES[:2]),
        # A dense layer after convolutions takes few sizes of image, and the file names none.
        (datatypes[:1], uniform[:2], range(3, 400) if layered else range(3, 33)),
    )
    seen = set()
    for types, all_ranks, sizes in rounds:
        for own, size, chosen, whole in itertools.product(types, sizes, all_ranks, wholes):
            options = [_shapes(port, rank, size) for port, rank in zip(ports, chosen, strict=True)]
            for shapes in itertools.islice(itertools.product(*options), 16):
                small = all(math.prod(shape) <= MOST_ELEMENTS for shape in shapes)
                if (small or size <= ROWS) and (own, shapes, whole) not in seen:
                    seen.add((own, shapes, whole))
                    yield {
                        port.name: port.fill(shape, datatype, whole if port.values else 1)
                        for port, shape, datatype in zip(ports, shapes, own, strict=True)
                    }


def optional_values(port: Port, required: Tensors) -> Iterator[Array]:
    """Most optional tensors are masks or offsets, shaped after a required input."""
    yield from (array for array in (port.sample, port.example) if array is not None)
    shapes: list[Shape] = []
    for array in required.values():
        shapes += [array.shape[:rank] for rank in range(array.ndim, 0, -1)]
        shapes += [(size, size) for size in array.shape[:2]]
    if port.shape is not None:
        sizes = dict.fromkeys((ROWS, *(size for shape in shapes for size in shape)))
        shapes += [_shapes(port, len(port.shape), size)[0] for size in sizes]
    for datatype, shape in itertools.product(port.datatypes, dict.fromkeys(shapes)):
        if port.spec().admits(shape):
            yield port.fill(shape, datatype, 0 if port.default else 1)


def other_ranks(array: Array) -> list[Array]:
    """The same values, or a part of them, with more and fewer axes."""
    more = [array[None].repeat(ROWS, 0), array[..., None], array[None, None].repeat(3, 1)]
    if not array.ndim:
        return more
    fewer = [array[0, ...], array[..., 0], array[(0,) * (array.ndim - 1)]]
    return [*more, array[:, None], array[:, None, None], *fewer]


def _first_rows(port: Port, array: Array, rows: int) -> Array:
    if not port.shape:
        return array
    return resized(array, {0: min(rows, len(array)) if port.shape[0] == FREE else port.shape[0]})


def _shapes(port: Port, rank: int, size: int) -> list[Shape]:
    """With the features as channels, as the last axis, or nowhere."""
    plain = [ROWS, *[size] * (rank - 1)][:rank]
    shapes = []
    for axis in ((1, -1) if rank > 3 else (-1, 1)[:rank]) if port.features else ():
        shapes.append(shape := plain.copy())
        shape[axis] = port.features or size
    stated = port.shape or (FREE,) * rank
    return list(
        dict.fromkeys(
            tuple(guess if own == FREE else own for guess, own in zip(shape, stated, strict=True))
            for shape in (*shapes, plain)
        )
    )


def _variations(choices: list[tuple[str, ...]]) -> Iterator[tuple[str, ...]]:
    """The first of each, then all with their second, then one changed at a time."""
    first = tuple(own[0] for own in choices)
    yield first
    yield tuple(own[:2][-1] for own in choices)
    for index, own in enumerate(choices):
        for other in own[1:]:
            yield (*first[:index], other, *first[index + 1 :])
