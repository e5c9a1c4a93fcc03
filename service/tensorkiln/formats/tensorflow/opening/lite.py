"""A TensorFlow Lite model."""

import shutil
import struct
from collections import Counter
from functools import partial
from typing import Any

import msgspec
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema

from tensorkiln.documents import Options
from tensorkiln.errors import InvalidModel
from tensorkiln.formats.original import Context, Conversion, Found, Original
from tensorkiln.formats.stated import narrow, no_such_output
from tensorkiln.formats.tensorflow import convert, effects, interface
from tensorkiln.formats.tensorflow.opening.packing import pack_and_load
from tensorkiln.runtimes.tensorflow import NAME
from tensorkiln.runtimes.tensorflow.lite import LITE_FILE, SELECTION_FILE, Selection
from tensorkiln.tensors import Signature, TensorSpec

_OPS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
_PRECISIONS = {"float32": "fp32", "float16": "fp16", "int8": "int8", "uint8": "int8"}
_RANDOM = ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")
# The options by which an op runs other subgraphs. CALL_ONCE, which only sets up, is left out.
_CALLS = ("thenSubgraphIndex", "elseSubgraphIndex", "condSubgraphIndex", "bodySubgraphIndex")


def open_lite(found: Found, context: Context) -> Original:
    try:
        model = schema.ModelT.InitFromPackedBuf(found.path.read_bytes())
        ends = _select(model, context.options)
        tensors = model.subgraphs[ends.subgraph].tensors
        inputs = [_spec(name, tensors[index]) for name, index in ends.inputs.items()]
        outputs = [_spec(name, tensors[index]) for name, index in ends.outputs.items()]
        random = _check_effects(model, ends.subgraph)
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
        {_name(tensors[index]): name for name, index in each.items()}
        for each in (ends.inputs, ends.outputs)
    )
    to_onnx = partial(convert.from_lite, folder / LITE_FILE, feeds, fetches)
    stated = narrow(inputs, context.options.stated_inputs())
    signature = Signature(inputs=stated, outputs=tuple(outputs))
    obstacle = _obstacle(model, ends)
    return Original(
        runtime=NAME,
        signature=signature,
        engine=engine,
        random=random,
        file=file,
        conversions=[] if obstacle else [Conversion("tf2onnx", to_onnx)],
        advice=obstacle,
        precision=precision,
    )


def _select(model: Any, options: Options) -> Selection:
    signatures = {each.signatureKey.decode(): each for each in model.signatureDefs or ()}
    if signatures or options.signature:
        chosen = signatures[interface.choose_signature(signatures, options.signature)]
        subgraph = chosen.subgraphIndex
        inputs, outputs = (
            {end.name.decode(): end.tensorIndex for end in ends or ()}
            for ends in (chosen.inputs, chosen.outputs)
        )
    else:
        subgraph, main = 0, model.subgraphs[0]
        inputs, outputs = (
            {
                _name(main.tensors[i]).removesuffix(":0") or f"{role}_{n}": int(i)
                for n, i in enumerate(ends)
            }
            for role, ends in (("input", main.inputs), ("output", main.outputs))
        )
    for name in options.output:
        if name not in outputs:
            raise no_such_output(name, outputs)
    return Selection(subgraph, inputs, {name: outputs[name] for name in options.output or outputs})


def _check_effects(model: Any, start: int) -> str | None:
    """Returns the op that makes the model random."""
    ops = [
        (code.customCode or b"").decode()
        or _OPS.get(max(code.builtinCode, code.deprecatedBuiltinCode), "")
        for code in model.operatorCodes or ()
    ]
    for op in ops:
        if op.startswith("Flex") and (danger := effects.danger_of(op.removeprefix("Flex"))):
            raise effects.unsafe(f"the op {op}", danger)
    random = None
    called = [start]
    for index in called:
        graph = model.subgraphs[index]
        for step in graph.operators or ():
            op, operands = ops[step.opcodeIndex], [graph.tensors[i] for i in step.inputs if i >= 0]
            kept = [each for each in operands if each.isVariable and "SEQUENCE" not in op]
            if state := operands[:1] if op == "ASSIGN_VARIABLE" else kept:
                raise effects.stateful([_name(tensor) for tensor in state], f"the op {op}")
            random = f"the op {op}" if op in _RANDOM else random
            callees = {getattr(step.builtinOptions, option, index) for option in _CALLS}
            called += callees.difference(called)
    return random


def _obstacle(model: Any, ends: Selection) -> str | None:
    if ends.subgraph:
        return "tf2onnx converts only the first signature of a Lite model"
    # ONNX Runtime may agree on every input that is tried, and then round another the other way.
    scales = (tensor.quantization for graph in model.subgraphs for tensor in graph.tensors or ())
    if any(each is not None and each.scale is not None and len(each.scale) for each in scales):
        return "Only Lite's own kernels round a quantized model exactly; a float one is compiled"
    return None


def _name(tensor: Any) -> str:
    return str((tensor.name or b"").decode())


def _spec(name: str, tensor: Any) -> TensorSpec:
    shape = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
    sizes = [] if shape is None else [int(size) for size in shape]
    return interface.spec_of(name, tf.as_dtype(_TYPES[tensor.type]), sizes)


def _precision(model: Any) -> str:
    """The type that most bytes of the weights have."""
    sizes: Counter[str] = Counter()
    for graph in model.subgraphs:
        for tensor in graph.tensors or ():
            if (data := model.buffers[tensor.buffer].data) is not None:
                sizes[_TYPES[tensor.type]] += len(data)
    return next((_PRECISIONS[n] for n, _ in sizes.most_common() if n in _PRECISIONS), "fp32")
