"""Where GraphDefs, SavedModels and Keras models meet.

Each becomes a SavedModel with one signature and no node that it does not need, so that what is
checked here is all that can ever run.
"""

import re
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tensorkiln.errors import InvalidModel, listing
from tensorkiln.formats.original import Context, Conversion, Original
from tensorkiln.formats.stated import narrow, no_such_output
from tensorkiln.formats.tensorflow import (
    convert,
    effects,
    inference_mode,
    interface,
    validate,
    walk,
)
from tensorkiln.formats.tensorflow.hints import hints_of
from tensorkiln.formats.tensorflow.opening.packing import pack_and_load
from tensorkiln.formats.tensorflow.opening.startup import require_values, startup_of
from tensorkiln.runtimes.tensorflow import NAME
from tensorkiln.runtimes.tensorflow.session import SIGNATURE, TAG, SessionEngine
from tensorkiln.tensors import FREE, Signature, TensorSpec

_LOOPS = ("While", "StatelessWhile", "LoopCond")
_LOOP_SECONDS = 20
_PRECISIONS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


@dataclass(frozen=True)
class Program:
    meta: Any
    """A MetaGraphDef whose graph has a sound structure."""
    folder: Path
    """Holds its variables and assets."""
    inputs: dict[str, Any]
    """A TensorInfo for each name. Other placeholders that the outputs need become inputs too."""
    outputs: dict[str, Any]


def open_program(program: Program, context: Context) -> Original:
    startup = startup_of(program.meta, program.folder)
    outputs = _choose_outputs(program, context.options.output)
    fed = [info.name for info in program.inputs.values()]
    graph = walk.pruned(program.meta.graph_def, [*fed, *outputs.values(), *startup.roots])
    placeholders = {name: _feed(graph, info, outputs) for name, info in program.inputs.items()}
    results = list(outputs.values())
    placeholders |= {
        node.name: node
        for node in walk.needed_by(results, graph.node)
        if node.op == "Placeholder" and node not in placeholders.values()
    }
    declared = [_input_spec(name, node, graph) for name, node in placeholders.items()]
    inputs = narrow(declared, context.options.stated_inputs())
    for spec in inputs:
        shape = tf.TensorShape(spec.shape and [None if n == FREE else n for n in spec.shape])
        placeholders[spec.name].attr["shape"].shape.CopyFrom(shape.as_proto())
        placeholders[spec.name].attr.pop("_output_shapes", None)

    inference_mode.turn_off(graph)
    used = walk.by_name(walk.needed_by(results, graph.node))
    feeds = {name: f"{node.name}:0" for name, node in placeholders.items() if node.name in used}
    graph = walk.pruned(graph, [*results, *startup.roots])
    effects.refuse_unsafe(graph, startup.own_files)
    effects.refuse_state(graph, results)
    validate.check_ops(graph)
    require_values(graph, results, startup)

    _save(startup.meta, graph, feeds, outputs, program.folder)
    file, engine = pack_and_load(program.folder, context)
    assert isinstance(engine, SessionEngine)
    # Made-up inputs can send a loop round for ever.
    if any(node.op in _LOOPS for node in walk.all_nodes(graph)):
        engine.limit_runs(_LOOP_SECONDS)
    dropped = {"optional": True, "unused": True}
    signature = Signature(
        inputs=tuple(s if s.name in feeds else s.model_copy(update=dropped) for s in inputs),
        outputs=tuple(_output_spec(name, engine.fetches[name]) for name in outputs),
    )
    return Original(
        runtime=NAME,
        signature=signature,
        engine=engine,
        hints=hints_of(engine, graph, signature),
        random=effects.random_node(graph, results),
        file=file,
        conversions=[Conversion("tf2onnx", partial(convert.from_session, engine))],
        advice=_advice(signature),
        precision=_precision(engine),
        has_gpu=bool(tf.config.list_physical_devices("GPU")),
    )


def _choose_outputs(program: Program, names: list[str]) -> dict[str, str]:
    own = {name: info.name for name, info in program.outputs.items()}
    inner = walk.by_name(program.meta.graph_def.node)
    for name in names:
        is_inner = re.fullmatch(r"[^:^]+(:\d{1,9})?", name) and walk.producer(name) in inner
        if name not in own and not is_inner:
            raise no_such_output(name, own, inner)
    if not (names or own):
        raise InvalidModel("the signature has no outputs; choose some with output=")
    return {name: walk.tensor_name(own.get(name, name)) for name in names or own}


def _feed(graph: Any, info: Any, outputs: dict[str, str]) -> Any:
    """The placeholder for an input. One is put in where the input lies within the graph."""
    tensor = walk.tensor_name(info.name)
    named = walk.by_name(graph.node)
    if (node := named.get(walk.producer(tensor))) is None:
        raise InvalidModel(f"the signature takes {info.name!r}, which is no tensor of the graph")
    if node.op == "Placeholder":
        return node
    placeholder = graph.node.add(name=tensor.replace(":", "/fed_"), op="Placeholder")
    placeholder.attr["dtype"].type = info.dtype
    if info.HasField("tensor_shape"):
        placeholder.attr["shape"].shape.CopyFrom(info.tensor_shape)
    for each in graph.node:
        each.input[:] = [
            placeholder.name if walk.tensor_name(source) == tensor else source
            for source in each.input
        ]
    outputs |= {name: f"{placeholder.name}:0" for name, own in outputs.items() if own == tensor}
    return placeholder


def _input_spec(name: str, node: Any, graph: Any) -> TensorSpec:
    try:
        dtype = tf.as_dtype(node.attr["dtype"].type)
        shape = tf.TensorShape(node.attr["shape"].shape if "shape" in node.attr else None)
    except (TypeError, ValueError):
        raise InvalidModel(
            f"{walk.describe(node)} has no valid dtype or shape", [node.name]
        ) from None
    # Until version 22 of the format, a scalar's shape also stood for an unknown one.
    is_unknown = shape.rank is None or (shape.rank == 0 and graph.versions.producer < 22)
    return interface.spec_of(name, dtype, None if is_unknown else shape.as_list())


def _output_spec(name: str, tensor: Any) -> TensorSpec:
    shape = None if tensor.shape.rank is None else tensor.shape.as_list()
    return interface.spec_of(name, tensor.dtype, shape)


def _save(
    meta: Any, graph: Any, inputs: dict[str, str], outputs: dict[str, str], folder: Path
) -> None:
    saved = SavedModel(saved_model_schema_version=1, meta_graphs=[meta])
    [whole] = saved.meta_graphs
    whole.graph_def.CopyFrom(graph)
    whole.meta_info_def.tags.append(TAG)
    ends = whole.signature_def[SIGNATURE]
    for infos, tensors in ((ends.inputs, inputs), (ends.outputs, outputs)):
        for name, tensor in tensors.items():
            infos[name].name = tensor
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())


def _advice(signature: Signature) -> str | None:
    if shapeless := [spec.name for spec in signature.required if spec.shape is None]:
        return f"Stating the shape of {listing(shapeless)} with input= may get it compiled"
    return None


def _precision(engine: SessionEngine) -> str:
    """The type that most of the graph's tensors of floats have."""
    operations = engine.session.graph.get_operations()
    counts = Counter(tensor.dtype.name for each in operations for tensor in each.outputs)
    return next((_PRECISIONS[n] for n, _ in counts.most_common() if n in _PRECISIONS), "fp32")
