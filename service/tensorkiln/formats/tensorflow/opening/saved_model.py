"""A SavedModel, of TensorFlow 1 or 2."""

import copy
from dataclasses import replace
from typing import Any

from tensorflow.core.protobuf.meta_graph_pb2 import TensorInfo

from tensorkiln.documents import Options
from tensorkiln.errors import InvalidModel, UnsupportedOp
from tensorkiln.formats import refusals
from tensorkiln.formats.original import Context, Found, Original
from tensorkiln.formats.stated import no_such_output
from tensorkiln.formats.tensorflow import effects, read, validate
from tensorkiln.formats.tensorflow.inline import inlined
from tensorkiln.formats.tensorflow.interface import DEFAULT_SIGNATURE, choose_signature
from tensorkiln.formats.tensorflow.interface.inferred import infer_ends
from tensorkiln.formats.tensorflow.opening.packing import diagnose
from tensorkiln.formats.tensorflow.opening.restore import with_full_restore
from tensorkiln.formats.tensorflow.opening.servable import Servable, open_servable
from tensorkiln.formats.tensorflow.opening.startup import startup_of
from tensorkiln.formats.tensorflow.walk import by_name, needed_by, producer

# Each costs a compile and an engine.
_MOST_SIGNATURES = 64


def open_saved_model(found: Found, context: Context) -> Original:
    meta = read.meta_graph(found)
    validate.check_structure(meta.graph_def)
    inputs, outputs = _ends(meta, context.options)
    folder = read.lay_out(found, context.folder)
    servable = Servable(with_full_restore(meta, folder), folder, inputs, outputs)
    known = {*outputs, *by_name(meta.graph_def.node)}
    if inner := [name for name in context.options.output if not {name, producer(name)} & known]:
        servable = _with_inner_outputs(servable, inner)
    original = open_servable(servable, context)
    if not (names := sorted(read.signatures(meta))):
        return original
    served = choose_signature(names, context.options.signature)
    others = [name for name in names if name != served and name.isprintable() and len(name) < 256]
    return replace(original, signature_name=served, other_signatures=others[: _MOST_SIGNATURES - 1])


def _with_inner_outputs(servable: Servable, names: list[str]) -> Servable:
    """Reach into the signature's functions, for nodes that go by their names there."""
    results = [info.name for info in servable.outputs.values()]
    ends = [info.name for info in servable.inputs.values()] + results
    meta = copy.copy(servable.meta)
    with refusals.diagnosed(diagnose):
        graph = inlined(meta.graph_def, ends + startup_of(meta, servable.folder).roots)
    meta.graph_def.CopyFrom(graph)
    inner = [node.name for node in needed_by(results, graph.node)]
    outputs = dict(servable.outputs)
    for name in names:
        node, colon, index = name.partition(":")
        found = [each for each in inner if f"/{each}".endswith(f"/{node}")]
        if len(found) != 1:
            raise no_such_output(name, [*servable.outputs, *found], inner)
        outputs[name] = TensorInfo(name=found[0] + colon + index)
    return replace(servable, meta=meta, outputs=outputs)


def _ends(meta: Any, options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    signatures = read.signatures(meta)
    if not signatures and meta.HasField("object_graph_def"):
        raise InvalidModel(
            "the SavedModel has no signature; save it with signatures= set to a tf.function that "
            "has an input_signature"
        )
    if not signatures and options.signature is None:
        return infer_ends(meta.graph_def, options)
    if options.signature is None and DEFAULT_SIGNATURE not in signatures:
        # Where the signatures work on shared state, that is more to the point than the choice.
        every = (info.name for each in signatures.values() for info in each.outputs.values())
        effects.refuse_state(meta.graph_def, every)

    signature = signatures[choose_signature(signatures, options.signature)]
    inputs, outputs = (
        dict(sorted(signature.inputs.items())),
        dict(sorted(signature.outputs.items())),
    )
    served = [pair for pair in outputs.items() if pair[0] in (options.output or outputs)]
    for name, info in (*inputs.items(), *served):
        if not info.name:
            raise UnsupportedOp(
                f"{name!r} is a sparse or ragged tensor, which the protocol cannot carry; export a "
                "signature of dense tensors"
            )
    # A tensor is fed once. Where it has several keys, its own name goes first.
    keys = sorted(inputs, key=lambda key: key == producer(inputs[key].name))
    chosen = {inputs[key].name: key for key in keys}.values()
    return {key: info for key, info in inputs.items() if key in chosen}, outputs
