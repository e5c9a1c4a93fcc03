"""A TensorFlow Lite model."""

import shutil
import struct
from functools import partial
from typing import Any

import msgspec

from tensorkiln.documents import Options
from tensorkiln.errors import InvalidModel
from tensorkiln.formats.original import Context, Conversion, Found, Original
from tensorkiln.formats.precision import commonest_precision
from tensorkiln.formats.stated import choose_outputs, narrow
from tensorkiln.formats.tensorflow import convert, effects, interface
from tensorkiln.formats.tensorflow.opening.packing import pack_and_load
from tensorkiln.formats.tensorflow.read import lite
from tensorkiln.runtimes.tensorflow import NAME
from tensorkiln.runtimes.tensorflow.lite import LITE_FILE, SELECTION_FILE, Selection
from tensorkiln.tensors import Signature


def open_lite(found: Found, context: Context) -> Original:
    try:
        model = lite.model_of(found)
        ends = _select(model, context.options)
        tensors = model.subgraphs[ends.subgraph].tensors
        inputs, outputs = (
            tuple(interface.spec_of(name, *lite.type_of(tensors[i])) for name, i in each.items())
            for each in (ends.inputs, ends.outputs)
        )
        random = effects.check_lite(model, ends.subgraph)
        precision = _precision(model)
    except (struct.error, IndexError, KeyError, TypeError, ValueError, AttributeError):
        raise InvalidModel(
            "the file starts like a TensorFlow Lite model but is cut short or damaged; download or "
            "convert it again"
        ) from None

    folder = context.folder / "lite"
    folder.mkdir()
    shutil.copyfile(found.path, folder / LITE_FILE)
    (folder / SELECTION_FILE).write_bytes(msgspec.json.encode(ends))
    file, engine = pack_and_load(folder, context)
    feeds, fetches = (
        {lite.text(tensors[index].name): name for name, index in each.items()}
        for each in (ends.inputs, ends.outputs)
    )
    to_onnx = partial(convert.from_lite, folder / LITE_FILE, feeds, fetches)
    stated = narrow(inputs, context.options.stated_inputs())
    signature = Signature(inputs=stated, outputs=outputs)
    blocker = _blocker(model, ends)
    return Original(
        runtime=NAME,
        signature=signature,
        engine=engine,
        random=random,
        file=file,
        conversions=[] if blocker else [Conversion("tf2onnx", to_onnx)],
        advice=blocker,
        precision=precision,
    )


def _select(model: Any, options: Options) -> Selection:
    signatures = lite.signatures_of(model)
    if signatures or options.signature:
        chosen = signatures[interface.choose_signature(signatures, options.signature)]
        subgraph = chosen.subgraphIndex
        inputs, outputs = (
            {lite.text(end.name): end.tensorIndex for end in ends or ()}
            for ends in (chosen.inputs, chosen.outputs)
        )
    else:
        subgraph, main = 0, model.subgraphs[0]
        inputs, outputs = (
            {
                lite.text(main.tensors[i].name).removesuffix(":0") or f"{role}_{n}": int(i)
                for n, i in enumerate(ends)
            }
            for role, ends in (("input", main.inputs), ("output", main.outputs))
        )
    return Selection(subgraph, inputs, choose_outputs(options.output, outputs))


def _blocker(model: Any, ends: Selection) -> str | None:
    if ends.subgraph:
        return "tf2onnx converts only the first signature of a Lite model"
    # ONNX Runtime may agree on every input that is tried, and then round another the other way.
    scales = (tensor.quantization for graph in model.subgraphs for tensor in graph.tensors or ())
    if any(each is not None and each.scale is not None and len(each.scale) for each in scales):
        return "Only Lite's own kernels round a quantized model exactly; a float one is compiled"
    return None


def _precision(model: Any) -> str:
    """The type that most bytes of the weights have."""
    tensors = (tensor for graph in model.subgraphs for tensor in graph.tensors or ())
    return commonest_precision(
        (lite.type_of(tensor).datatype, len(data))
        for tensor in tensors
        if (data := model.buffers[tensor.buffer].data) is not None
    )
