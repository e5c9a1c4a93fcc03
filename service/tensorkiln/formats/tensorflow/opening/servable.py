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
from tensorkiln.formats.precision import commonest_precision
from tensorkiln.formats.stated import narrow, no_such_output
from tensorkiln.formats.tensorflow import (
    convert,
    effects,
    inference_mode,
    validate,
    walk,
)
from tensorkiln.formats.tensorflow.hints import hints_of
from tensorkiln.formats.tensorflow.interface import datatype_of, shape_of, spec_of
from tensorkiln.formats.tensorflow.opening.packing import pack_and_load
from tensorkiln.formats.tensorflow.opening.startup import require_values, startup_of
from tensorkiln.runtimes.tensorflow import NAME
from tensorkiln.runtimes.tensorflow.session import SIGNATURE, TAG, SessionEngine
from tensorkiln.tensors import FREE, Signature, TensorSpec

_LOOPS = ("While", "StatelessWhile", "LoopCond")
_LOOP_SECONDS = 20


@dataclass(frozen=True)
class Servable:
    meta: Any
    """A MetaGraphDef whose graph has a sound structure."""
    folder: Path
    """Holds its variables and assets."""
    inputs: dict[str, Any]
    """A TensorInfo for each name. Other placeholders that the outputs need become inputs too."""
    outputs: dict[str, Any]


def open_servable(servable: Servable, context: Context) -> Original:
    startup = startup_of(servable.meta, servable.folder)
    outputs = _choose_outputs(servable, context.options.output)
    fed = [info.name for info in servable.inputs.values()]
    graph = walk.pruned(servable.meta.graph_def, [*fed, *outputs.values(), *startup.roots])
    placeholders = _placeholders(graph, servable.inputs, outputs)
    inputs = _declare_inputs(graph, placeholders, context.options.stated_inputs())
    results = list(outputs.values())

    inference_mode.set_for_graph(graph)
    used = walk.by_name(walk.needed_by(results, graph.node))
    feeds = {name: f"{node.name}:0" for name, node in placeholders.items() if node.name in used}
    graph = walk.pruned(graph, [*results, *startup.roots])
    effects.refuse_unsafe(graph, startup.own_files)
    effects.refuse_state(graph, results)
    validate.check_ops(graph)
    require_values(graph, results, startup)

    _save(startup.meta, graph, feeds, outputs, servable.folder)
    file, engine = pack_and_load(servable.folder, context)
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


def _choose_outputs(servable: Servable, names: list[str]) -> dict[str, str]:
    own = {name: info.name for name, info in servable.outputs.items()}
    inner = walk.by_name(servable.meta.graph_def.node)
    for name in names:
        is_inner = re.fullmatch(r"[^:^]+(:\d{1,9})?", name) and walk.producer(name) in inner
        if name not in own and not is_inner:
            raise no_such_output(name, own, inner)
    if not (names or own):
        raise InvalidModel("the signature has no outputs; choose some with output=")
    return {name: walk.tensor_name(own.get(name, name)) for name in names or own}


def _placeholders(graph: Any, inputs: dict[str, Any], outputs: dict[str, str]) -> dict[str, Any]:
    """Those of the inputs by their names, and any others that the outputs need by their own."""
    named = {name: _feed(graph, info, outputs) for name, info in inputs.items()}
    taken = {node.name for node in named.values()}
    needed = walk.needed_by(outputs.values(), graph.node)
    return named | walk.by_name(n for n in needed if n.op == "Placeholder" and n.name not in taken)


def _declare_inputs(
    graph: Any, placeholders: dict[str, Any], stated: list[TensorSpec]
) -> tuple[TensorSpec, ...]:
    """Narrow the placeholders to what `input=` says."""
    specs = narrow([_input_spec(name, node, graph) for name, node in placeholders.items()], stated)
    for spec in specs:
        shape = tf.TensorShape(spec.shape and [None if n == FREE else n for n in spec.shape])
        placeholders[spec.name].attr["shape"].shape.CopyFrom(shape.as_proto())
        placeholders[spec.name].attr.pop("_output_shapes", None)
    return specs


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
    return spec_of(name, datatype_of(dtype), None if is_unknown else shape_of(shape.as_proto()))


def _output_spec(name: str, tensor: Any) -> TensorSpec:
    return spec_of(name, datatype_of(tensor.dtype), shape_of(tensor.shape.as_proto()))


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
    dtypes = Counter(tensor.dtype for each in operations for tensor in each.outputs)
    floats = ((datatype_of(dtype), count) for dtype, count in dtypes.items() if dtype.is_floating)
    return commonest_precision(floats)
