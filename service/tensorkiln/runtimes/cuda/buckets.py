"""Which shapes share a CUDA graph, and where their tensors lie in its buffers."""

import math
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from tensorkiln.tensors import Array, Shape, Tensors

Bucket: TypeAlias = tuple[tuple[str, Shape], ...]
Graph = TypeVar("Graph")

# The weights that the model takes as inputs, so that the sessions of all buckets use one copy.
SHARED_FILE = "shared.npz"

MOST_GRAPHS = 32
RUNS_TO_CAPTURE, RUNS_TO_DISPLACE = 2, 1000
_REMEMBERED = 4096
# What cudaMalloc gives, and so what kernels count on.
_ALIGNMENT = 256


def size_name(tensor: str, axis: int) -> str:
    """What the compiler calls a free size of an input."""
    return f"{tensor}:{axis}"


def bucket_of(inputs: Tensors, rows: int | None) -> Bucket:
    """`rows` is rounded up to a power of two. No other size can be padded safely."""
    return tuple(
        (name, (1 << (rows - 1).bit_length(), *array.shape[1:]) if rows else array.shape)
        for name, array in sorted(inputs.items())
    )


def fill(views: Tensors, inputs: Tensors) -> None:
    """Spare rows repeat the first, so they are valid and hold nothing of an earlier request."""
    for name, view in views.items():
        array = inputs[name]
        if array.shape == view.shape:
            view[...] = array
        else:
            view[: len(array)] = array[: len(view)]
            view[len(array) :] = array[0]


def padded(inputs: Tensors, bucket: Bucket) -> Tensors:
    arrays = {name: np.empty(shape, inputs[name].dtype) for name, shape in bucket}
    fill(arrays, inputs)
    return arrays


class Shelf(Generic[Graph]):
    """The graphs of one engine, and how often each bucket without one has come."""

    def __init__(self) -> None:
        self._graphs: OrderedDict[Bucket, Graph] = OrderedDict()
        self._misses: Counter[Bucket] = Counter()

    def __contains__(self, bucket: Bucket) -> bool:
        return bucket in self._graphs

    def get(self, bucket: Bucket) -> Graph | None:
        if bucket in self._graphs:
            self._graphs.move_to_end(bucket)
        return self._graphs.get(bucket)

    def wants(self, bucket: Bucket) -> bool:
        """Count a run without a graph. True at the one that makes a capture worth its cost."""
        if len(self._misses) > _REMEMBERED:
            self._misses.clear()
        self._misses[bucket] += 1
        return self._misses[bucket] % RUNS_TO_DISPLACE == RUNS_TO_CAPTURE

    def has_place(self, bucket: Bucket) -> bool:
        """Asked when its turn comes, since the captures ahead of it may have filled the shelf."""
        return len(self._graphs) < MOST_GRAPHS or self._misses[bucket] > RUNS_TO_DISPLACE

    def put(self, bucket: Bucket, graph: Graph) -> None:
        self._graphs[bucket] = graph
        del self._misses[bucket]
        if len(self._graphs) > MOST_GRAPHS:
            self._graphs.popitem(last=False)


@dataclass(frozen=True)
class Place:
    offset: int
    dtype: np.dtype[Any]
    shape: Shape


class Layout:
    """Tensors one after another, so that a single copy moves them all."""

    def __init__(self, tensors: Tensors) -> None:
        self.places: dict[str, Place] = {}
        self.size = 0
        for name, array in tensors.items():
            self.places[name] = Place(self.size, array.dtype, array.shape)
            self.size += math.ceil(max(array.nbytes, 1) / _ALIGNMENT) * _ALIGNMENT

    def views(self, memory: Array) -> Tensors:
        return {
            name: np.ndarray(place.shape, place.dtype, memory, place.offset)
            for name, place in self.places.items()
        }
