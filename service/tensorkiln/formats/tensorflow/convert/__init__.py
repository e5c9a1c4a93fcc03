"""Conversion by tf2onnx."""

import traceback
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import tensorflow as tf
from tf2onnx import optimizer, tf_loader, tfonnx

from tensorkiln.documents import MODEL_FILE
from tensorkiln.errors import listing
from tensorkiln.formats.original import Unconvertible
from tensorkiln.formats.tensorflow.convert.freeze import freeze
from tensorkiln.formats.tensorflow.convert.handlers import HANDLERS
from tensorkiln.formats.tensorflow.tables import tables_of
from tensorkiln.runtimes.tensorflow.session import SessionEngine
from tensorkiln.runtimes.tensorflow.values import explain
from tensorkiln.tensors import Signature, Tensors

_OPSET = 18


def from_session(
    engine: SessionEngine, folder: Path, signature: Signature, cases: Sequence[Tensors]
) -> Path:
    frozen = tf_loader.fix_freezing_errors_part2(freeze(engine))
    # An input that was only handed to a function is gone, now that the function is inlined.
    left = {node.name for node in frozen.node}
    inputs = {tensor.name: name for name, tensor in engine.feeds.items() if tensor.op.name in left}
    outputs = {tensor.name: name for name, tensor in engine.fetches.items()}
    with tf.Graph().as_default():
        frozen = tf_loader.tf_optimize(list(inputs), list(outputs), frozen)
    # Except in a function's graph, tf2onnx takes an input of unknown rank for a scalar.
    any_rank = any(spec.shape is None for spec in signature.required)
    with (tf.__internal__.FuncGraph("model") if any_rank else tf.Graph()).as_default() as graph:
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
    if shared := set(inputs.values()).intersection(outputs.values()):
        raise Unconvertible(
            f"ONNX cannot give the name {listing(shared)} to an input and an output"
        )

    translate = partial(_translate, graph, inputs, outputs, **more)
    converted = translate()
    try:
        converted = optimizer.optimize_graph(converted, catch_errors=False)
    except Exception:
        # Now skip the pass that fails, at the price of copying all the weights before each one.
        converted = optimizer.optimize_graph(translate(), catch_errors=True)
    onnx.save(converted.make_model(""), folder / MODEL_FILE)
    return folder / MODEL_FILE


def _translate(graph: Any, inputs: dict[str, str], outputs: dict[str, str], **more: Any) -> Any:
    try:
        converted = tfonnx.process_tf_graph(
            graph,
            opset=_OPSET,
            input_names=list(inputs),
            output_names=list(outputs),
            tensors_to_rename=inputs | outputs,
            custom_op_handlers=HANDLERS,
            **more,
        )
    except Exception as error:
        # Its errors do not say which op it was at, but its stack does.
        seen: Any = (
            frame.f_locals.get("node") for frame, _ in traceback.walk_tb(error.__traceback__)
        )
        op = next((f" at the op {node.type!r}" for node in seen if hasattr(node, "type")), "")
        raise Unconvertible(f"it fails{op}: {explain(error)}") from None
    # It only logs an op that it does not know, and leaves it in.
    if unknown := sorted(set(_unconverted(converted))):
        raise Unconvertible(f"there is no conversion for the op {listing(unknown)}")
    return converted


def _unconverted(graph: Any) -> Iterator[str]:
    # Only looks: after delete_unused_nodes, the optimizer drops the reversal of an RNN's mask.
    for node in graph.extract_sub_graph_nodes(graph.outputs):
        if not (node.is_const() or node.is_graph_input() or onnx.defs.has(node.type, node.domain)):
            yield node.type
        for body in (node.get_body_graphs() or {}).values():
            yield from _unconverted(body)
