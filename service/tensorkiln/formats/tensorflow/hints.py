"""What a graph gives away about the inputs that it expects."""

import math
from collections import deque
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tensorkiln.formats.original import Hints
from tensorkiln.formats.tensorflow.freeze import tables_of
from tensorkiln.runtimes.tensorflow.session import SessionEngine
from tensorkiln.tensors import FREE, Array, Signature, Tensors

_MOST_SIZES = 8
_MOST_KEYS = 64


def hints_of(engine: SessionEngine, signature: Signature) -> Hints:
    sizes = list(dict.fromkeys(size for size in _sizes_near_inputs(engine) if size and size > 1))
    # Made-up inputs would only ever get a table's default.
    known = [_some(keys) for keys, _ in tables_of(engine).values() if len(keys)]
    examples = [_example(signature, keys) for keys in known]
    return Hints(likely_sizes=sizes[:_MOST_SIZES], examples=examples)


def _sizes_near_inputs(engine: SessionEngine) -> Iterator[int | None]:
    waiting = deque(tensor.op for tensor in engine.feeds.values())
    seen = set(waiting)
    while waiting:
        operation = waiting.popleft()
        if operation.type == "Reshape":
            if (shape := tf.get_static_value(operation.inputs[1])) is not None:
                sizes = [int(size) for size in shape.flat if size > 0]
                yield from (math.prod(sizes), *sizes)
        else:
            yield from (size for each in operation.inputs if each.shape for size in each.shape)
        readers = [reader for tensor in operation.outputs for reader in tensor.consumers()]
        waiting += [reader for reader in dict.fromkeys(readers) if reader not in seen]
        seen.update(readers)


def _some(keys: Array) -> Array:
    chosen = np.sort(keys)[:: math.ceil(len(keys) / _MOST_KEYS)]
    if keys.dtype == object:
        return np.array([key.decode(errors="replace") for key in chosen], object)
    return chosen


def _example(signature: Signature, values: Array) -> Tensors:
    """Has `values` in each input of their type, and ones in the others."""
    example = {}
    for spec in signature.required:
        declared = (FREE,) if spec.shape is None else spec.shape
        shape = [len(values) if size == FREE else size for size in declared[:1]]
        shape += [2 if size == FREE else size for size in declared[1:]]
        takes = spec.dtype == values.dtype
        one = np.array("1" if spec.datatype == "BYTES" else 1, spec.dtype)
        example[spec.name] = np.resize(values if takes else one, shape)
    return example
