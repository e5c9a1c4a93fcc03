"""Where GraphDefs, SavedModels and Keras models meet.

Each becomes a SavedModel with one signature and no node that it does not need, so that what is
checked here is all that can ever run.
"""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tensorkiln.errors import listing
from tensorkiln.formats.original import Context, Conversion, Original
from tensorkiln.formats.precision import commonest_precision
from tensorkiln.formats.tensorflow import convert, effects, inference_mode, validate, walk
from tensorkiln.formats.tensorflow.hints import hints_of
from tensorkiln.formats.tensorflow.interface import datatype_of, ends
from tensorkiln.formats.tensorflow.opening.packing import pack_and_load
from tensorkiln.formats.tensorflow.opening.startup import require_values, startup_of
from tensorkiln.runtimes.tensorflow import NAME
from tensorkiln.runtimes.tensorflow.session import SIGNATURE, TAG, SessionEngine
from tensorkiln.tensors import Signature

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
    outputs = ends.choose_outputs(servable.meta.graph_def, servable.outputs, context.options.output)
    fed = [info.name for info in servable.inputs.values()]
    graph = walk.pruned(servable.meta.graph_def, [*fed, *outputs.values(), *startup.roots])
    placeholders = ends.placeholders_for(graph, servable.inputs, outputs)
    inputs = ends.declare_inputs(graph, placeholders, context.options.stated_inputs())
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
        outputs=tuple(ends.output_spec(name, engine.fetches[name]) for name in outputs),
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


def _save(
    meta: Any, graph: Any, inputs: dict[str, str], outputs: dict[str, str], folder: Path
) -> None:
    saved = SavedModel(saved_model_schema_version=1, meta_graphs=[meta])
    [whole] = saved.meta_graphs
    whole.graph_def.CopyFrom(graph)
    whole.meta_info_def.tags.append(TAG)
    signature = whole.signature_def[SIGNATURE]
    for infos, tensors in ((signature.inputs, inputs), (signature.outputs, outputs)):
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
