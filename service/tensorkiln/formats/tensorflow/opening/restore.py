"""Mends the restore of a Keras 3 model that `tf.saved_model.save` wrote.

Its graph restores one set of variables and computes with another. `tf.saved_model.load` does not
notice, because it goes by the graph of objects, which binds each function to the right values.
"""

import copy
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from tensorkiln.errors import InvalidModel
from tensorkiln.formats.tensorflow import walk
from tensorkiln.formats.tensorflow.opening.startup import has_checkpoint
from tensorkiln.formats.tensorflow.read import CHECKPOINT, OBJECT_GRAPH
from tensorkiln.runtimes.tensorflow.values import explain

_RESTORE = "restore_bound_variables"


def with_full_restore(meta: Any, folder: Path) -> Any:
    if not has_checkpoint(meta, folder) or not (missed := _missed_variables(meta)):
        return meta
    keys = _checkpoint_keys(folder)
    named = walk.by_name(meta.graph_def.node)
    mended = copy.copy(meta)

    def add(name: str, op: str, *inputs: str, **attributes: Any) -> str:
        mended.graph_def.node.add(name=name, op=op, input=inputs, attr=attributes)
        return name

    def text(name: str, value: str) -> str:
        tensor = tf.make_tensor_proto([value])
        return add(name, "Const", dtype={"type": tensor.dtype}, value={"tensor": tensor})

    steps = [meta.saver_def.restore_op_name]
    for variable, number in missed.items():
        if number not in keys:
            raise InvalidModel(f"the SavedModel's checkpoint has no value for {variable!r}")
        name, dtype = f"{_RESTORE}/{variable}", named[variable].attr["dtype"].type
        where = text(f"{name}/key", keys[number]), text(f"{name}/slice", "")
        file = meta.saver_def.filename_tensor_name
        value = add(f"{name}/value", "RestoreV2", file, *where, dtypes={"list": {"type": [dtype]}})
        steps.append(add(name, "AssignVariableOp", variable, value, dtype={"type": dtype}))
    after = (f"^{walk.producer(step)}" for step in steps)
    mended.saver_def.restore_op_name = add(_RESTORE, "NoOp", *after)
    return mended


def _missed_variables(meta: Any) -> dict[str, int]:
    """Those that a function is bound to and the restore leaves out, with their objects' numbers."""
    graph, functions = meta.graph_def, meta.object_graph_def.concrete_functions
    handles = {node.name for node in graph.node if node.op == "VarHandleOp"}
    handles -= walk.by_name(walk.needed_by([meta.saver_def.restore_op_name], graph.node)).keys()
    missed: dict[str, int] = {}
    for node in graph.node:
        if "f" in node.attr and (name := node.attr["f"].func.name) in functions:
            bound = zip(walk.operands(node)[::-1], functions[name].bound_inputs[::-1], strict=False)
            missed |= {handle: number for handle, number in bound if handle in handles}
    return missed


def _checkpoint_keys(folder: Path) -> dict[int, str]:
    try:
        stored = tf.train.load_variable(str(folder / CHECKPOINT), OBJECT_GRAPH)
        objects = TrackableObjectGraph.FromString(stored).nodes
    except (tf.errors.OpError, DecodeError, ValueError, RuntimeError, IndexError) as error:
        raise InvalidModel(f"the SavedModel's variables cannot be read: {explain(error)}") from None
    return {
        number: value.checkpoint_key
        for number, each in enumerate(objects)
        for value in each.attributes
        if value.name == "VARIABLE_VALUE"
    }
