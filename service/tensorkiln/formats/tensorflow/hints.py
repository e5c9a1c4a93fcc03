"""What a graph gives away about the inputs that it expects."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tensorkiln.formats.original import Hints
from tensorkiln.formats.tensorflow import walk
from tensorkiln.formats.tensorflow.tables import tables_of
from tensorkiln.runtimes.tensorflow.session import SessionEngine
from tensorkiln.tensors import FREE, Array, Signature, Tensors

_MOST_SIZES = 8
_MOST_KEYS = 64
_MOST_MARKERS = 4
_ROWS, _STEPS = 4, 7


def hints_of(engine: SessionEngine, graph: Any, signature: Signature) -> Hints:
    sizes = list(dict.fromkeys(size for size in _sizes_near_inputs(engine) if size and size > 1))
    # Made-up inputs would only ever get a table's default.
    known = [_some(keys) for keys, _ in tables_of(engine).values() if len(keys)]
    examples = [_example(signature, keys) for keys in known]
    markers = list(dict.fromkeys(_markers(graph, signature)))[:_MOST_MARKERS]
    examples += [_padded(signature, marker) for marker in markers]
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


def _example(signature: Signature, values: Array, length: int = 2) -> Tensors:
    """Has `values` in each input of their type, and ones in the others."""
    example = {}
    for spec in signature.required:
        declared = (FREE,) if spec.shape is None else spec.shape
        shape = [len(values) if size == FREE else size for size in declared[:1]]
        shape += [length if size == FREE else size for size in declared[1:]]
        takes = spec.dtype == values.dtype
        one = np.array("1" if spec.datatype == "BYTES" else 1, spec.dtype)
        example[spec.name] = np.resize(values if takes else one, shape)
    return example


def _markers(graph: Any, signature: Signature) -> Iterator[Any]:
    """Numbers that the graph looks for, as a Masking layer does. Random floats never hit them."""
    dtypes = {spec.dtype for spec in signature.required if spec.dtype.kind in "fi"}
    for body in (graph.node, *(function.node_def for function in graph.library.function)):
        constants = walk.by_name(node for node in body if node.op == "Const")
        tests = (node for node in body if node.op in ("Equal", "NotEqual"))
        for name in (walk.producer(each) for node in tests for each in walk.operands(node)):
            if name in constants:
                value = tf.make_ndarray(constants[name].attr["value"].tensor)
                if not value.ndim and value.dtype in dtypes:
                    yield value[()]


def _padded(signature: Signature, marker: Any) -> Tensors:
    """Has whole time steps of `marker`, at other places in each row."""
    random = np.random.default_rng(0)
    example = _example(signature, np.full(_ROWS, marker), _STEPS)
    for name, array in example.items():
        if array.dtype == marker.dtype:
            steps = array.shape[:2] + (1,) * (array.ndim - 2)
            others = random.uniform(1, 3, array.shape).astype(array.dtype)
            example[name] = np.where(random.random(steps) < 0.4, array, others)
    return example
