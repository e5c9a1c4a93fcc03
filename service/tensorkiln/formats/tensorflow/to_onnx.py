"""Conversion by tf2onnx."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from tf2onnx import optimizer, tf_loader, tfonnx, utils
from tf2onnx.handler import tf_op

from tensorkiln.documents import MODEL_FILE
from tensorkiln.errors import listing
from tensorkiln.formats.original import Unconvertible
from tensorkiln.formats.tensorflow.freeze import freeze, tables_of
from tensorkiln.runtimes.tensorflow.session import SessionEngine
from tensorkiln.tensors import Signature, Tensors

_OPSET = 18


def from_session(
    engine: SessionEngine, folder: Path, signature: Signature, cases: Sequence[Tensors]
) -> Path:
    inputs = {tensor.name: name for name, tensor in engine.feeds.items()}
    outputs = {tensor.name: name for name, tensor in engine.fetches.items()}
    frozen = tf_loader.fix_freezing_errors_part2(freeze(engine))
    with tf.Graph().as_default():
        frozen = tf_loader.tf_optimize(list(inputs), list(outputs), frozen)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen, name="")
        return _convert(graph, inputs, outputs, folder, initialized_tables=tables_of(engine))


def from_lite(
    file: Path,
    inputs: dict[str, str],
    outputs: dict[str, str],
    folder: Path,
    signature: Signature,
    cases: Sequence[Tensors],
) -> Path:
    """`inputs` and `outputs` give the name to serve for each tensor's own."""
    return _convert(None, inputs, outputs, folder, tflite_path=str(file))


def _convert(
    graph: Any, inputs: dict[str, str], outputs: dict[str, str], folder: Path, **more: Any
) -> Path:
    converted = tfonnx.process_tf_graph(
        graph,
        opset=_OPSET,
        input_names=list(inputs),
        output_names=list(outputs),
        tensors_to_rename=inputs | outputs,
        **more,
    )
    # tf2onnx only logs an op that it does not know, and leaves it in.
    if unknown := sorted(set(_unconverted(converted))):
        raise Unconvertible(f"there is no conversion for the op {listing(unknown)}")
    # To catch errors it would copy all the weights before each pass.
    model = optimizer.optimize_graph(converted, catch_errors=False).make_model("")
    onnx.save(model, folder / MODEL_FILE)
    return folder / MODEL_FILE


def _unconverted(graph: Any) -> Iterator[str]:
    graph.delete_unused_nodes(graph.outputs)
    for node in graph.get_nodes():
        if not (node.is_const() or node.is_graph_input() or onnx.defs.has(node.type, node.domain)):
            yield node.type
        for body in (node.get_body_graphs() or {}).values():
            yield from _unconverted(body)


class _Erfc:
    """Keras computes GELU with it."""

    @classmethod
    def version_9(cls, ctx: Any, node: Any, **_: Any) -> None:
        dtype = utils.map_onnx_to_numpy_type(ctx.get_dtype(node.input[0]))
        one = ctx.make_const(utils.make_name("one"), np.ones((), dtype))
        erf = ctx.make_node("Erf", node.input[:1])
        node.type = "Sub"
        ctx.replace_inputs(node, [one.output[0], erf.output[0]])


tf_op("Erfc")(_Erfc)
