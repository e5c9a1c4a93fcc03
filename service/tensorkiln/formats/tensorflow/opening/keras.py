"""A Keras model, traced for inference by the Keras that saved it."""

from dataclasses import replace
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

import tensorflow as tf

from tensorkiln.documents import Options
from tensorkiln.errors import InvalidModel
from tensorkiln.formats import refusals
from tensorkiln.formats.original import Context, Found, Original
from tensorkiln.formats.stated import choose_outputs
from tensorkiln.formats.tensorflow import interface, read
from tensorkiln.formats.tensorflow.opening.servable import Servable, open_servable
from tensorkiln.formats.tensorflow.read.keras import diagnose, load_keras
from tensorkiln.formats.tensorflow.sketch.keras import sketch_built


def open_keras(found: Found, context: Context) -> Original:
    keras, model = load_keras(found, context.folder)
    folder = context.folder / "traced"
    with refusals.diagnosed(diagnose):
        inputs, outputs = _ends(model, context.options)
        _trace(keras, model, inputs, outputs, folder)
    meta = read.meta_graph(Found("tensorflow", "savedmodel", {"": folder / "saved_model.pb"}, ""))
    ends = meta.signature_def[interface.DEFAULT_SIGNATURE]
    feeds = {name: ends.inputs[f"input_{index}"] for index, name in enumerate(inputs)}
    fetches = {name: ends.outputs[f"output_{index}"] for index, name in enumerate(outputs)}
    original = open_servable(Servable(meta, folder, feeds, fetches), context)
    return replace(original, sketch=partial(sketch_built, found, model))


def _ends(model: Any, options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    """The symbolic tensors to serve, by name."""
    if not getattr(model, "inputs", None):
        raise InvalidModel(
            "the model was saved before it was built, so it has no weights; call it once, or start "
            "it with keras.Input, and save it again"
        )
    inputs = _named(model.inputs, getattr(model, "input", None))
    outputs = _named(model.outputs, getattr(model, "output", None))
    inner = _named(_all_tensors(model.outputs), None) if options.output else {}
    return inputs, choose_outputs(options.output, outputs, inner)


def _named(tensors: list[Any], structure: Any) -> dict[str, Any]:
    """By the author's keys where there are any, and else by layer."""
    if isinstance(structure, dict) and not any(map(tf.nest.is_nested, structure.values())):
        return {str(key): tensor for key, tensor in structure.items()}
    named: dict[str, Any] = {}
    for tensor in tensors:
        layer = tensor._keras_history[0].name
        names = chain([layer], (f"{layer}_{number}" for number in count(1)))
        named[next(name for name in names if name not in named)] = tensor
    return named


def _all_tensors(outputs: list[Any]) -> list[Any]:
    """`layer.output` will not do: a loaded layer may have been called for other graphs too."""
    calls: dict[int, Any] = {}
    waiting = list(outputs)
    while waiting:
        layer, index, _ = waiting.pop()._keras_history
        if id(call := layer._inbound_nodes[index]) not in calls:
            calls[id(call)] = call
            waiting += tf.nest.flatten(call.input_tensors)
    return [tensor for call in reversed(calls.values()) for tensor in tf.nest.flatten(call.outputs)]


def _trace(
    keras: Any, model: Any, inputs: dict[str, Any], outputs: dict[str, Any], folder: Path
) -> None:
    flat = keras.Model(list(inputs.values()), list(outputs.values()))
    for layer in flat._flatten_layers():
        # A call that was saved with training=True would keep it on.
        if "Dropout" in type(layer).__name__:
            layer.rate = 0.0
    specs = []
    for index, tensor in enumerate(inputs.values()):
        shape = list(tensor.shape)
        # A Sequential takes any batch, but notes the size of the first that it saw.
        if isinstance(model, keras.Sequential) and not any(
            getattr(each, "stateful", False) for each in model.layers
        ):
            shape[0] = None
        specs.append(tf.TensorSpec(shape, tensor.dtype, f"input_{index}"))

    def serve(*values: Any) -> dict[str, Any]:
        results = tf.nest.flatten(flat(list(values), training=False))
        return {f"output_{index}": result for index, result in enumerate(results)}

    function = tf.function(serve, autograph=False).get_concrete_function(*specs)
    # Saving the model itself would trace every layer again, for training too.
    root = tf.Module()
    root.weights = list(function.variables)
    parts = tf.train.TrackableView(flat).descendants()
    root.tables = [p for p in parts if isinstance(p, tf.saved_model.experimental.TrackableResource)]
    tf.saved_model.save(root, str(folder), function)
