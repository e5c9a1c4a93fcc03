"""Sketches a Keras model's layers from its config, of Keras 2 or 3. It runs none of their code."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tensorkiln.formats.original import Context, Found
from tensorkiln.formats.tensorflow.interface import datatype_of
from tensorkiln.formats.tensorflow.read.keras import keras_config, path_of
from tensorkiln.graph.sketch import Op, Sketch, Type, plain, weight
from tensorkiln.tensors import FREE

_UNTOLD = ("name", "trainable", "dtype", "batch_input_shape", "seed")


def sketch_keras(found: Found, context: Context) -> Sketch:
    return _sketch(keras_config(found), "")


def sketch_built(found: Found, model: Any) -> Sketch:
    """With the weights and the shapes that only the loaded model knows."""
    sketch = _sketch(keras_config(found), "")
    _complete(sketch, model)
    return sketch


def _complete(sketch: Sketch, model: Any) -> None:
    layers = {layer.name: layer for layer in getattr(model, "layers", ())}
    calls = Counter(op.name for op in sketch.ops)
    for op in sketch.ops:
        if (layer := layers.get(op.name)) is None:
            continue
        for body in op.bodies.values():
            _complete(body, layer)
        for variable in () if op.bodies else layer.weights:
            path = path_of(variable)
            op.attributes[path.rpartition(f"{op.name}/")[2]] = weight(_type(variable))
        # A layer that is called twice may give two shapes, and which is which is not recorded.
        if calls[op.name] == 1 and layer._inbound_nodes:
            results = tf.nest.flatten(layer._inbound_nodes[-1].outputs)
            for tensor in op.outputs:
                index = int(tensor.rpartition(":")[2]) if ":" in tensor else 0
                sketch.types[tensor] = _type(results[index])


def _type(tensor: Any) -> Type:
    return Type(datatype_of(tensor.dtype), _shape(list(tensor.shape)))


def _sketch(model: dict[str, Any], prefix: str) -> Sketch:
    config = model.get("config", {})
    # The oldest Sequential configs are a bare list.
    layers = config if isinstance(config, list) else config.get("layers", [model])
    if isinstance(config, dict) and "output_layers" in config:
        return _functional(config, prefix)
    first = layers[0]["config"]
    name = first["name"]
    if layers[0]["class_name"] == "InputLayer":
        layers = layers[1:]
    else:
        name = f"{name}_input"
    tensor = prefix + name
    sketch = Sketch({name: tensor}, types={tensor: _input_type(first)})
    for layer in layers:
        if shape := layer.get("build_config", {}).get("input_shape"):
            sketch.types.setdefault(tensor, Type(None, _shape(shape)))
        name = layer["config"]["name"]
        sketch.ops.append(_op(layer, prefix, [tensor], [tensor := prefix + name]))
    sketch.outputs = {name: tensor}
    return sketch


def _functional(config: dict[str, Any], prefix: str) -> Sketch:
    sketch, layers = Sketch(), {_name(layer): layer for layer in config["layers"]}

    def tensors_in(value: Any) -> list[str]:
        tensors = []
        for (name, call, index), type_ in _references(value):
            calls = len(layers.get(name, {}).get("inbound_nodes", ()))
            # A nested model may count its own construction as its first call.
            call = max(min(call, calls - 1), 0)
            tensors.append(tensor := prefix + _tensor(name, call, index))
            results.setdefault((name, call), {})[tensor] = None
            if type_:
                sketch.types[tensor] = type_
        return tensors

    results: dict[tuple[str, int], dict[str, None]] = {}
    calls = {
        (name, call): tensors_in(inbound)
        for name, layer in layers.items()
        for call, inbound in enumerate(layer.get("inbound_nodes", ()))
    }
    sketch.outputs = {
        name.removeprefix(prefix): name for name in tensors_in(config["output_layers"])
    }
    for name, layer in layers.items():
        if layer["class_name"] == "InputLayer":
            sketch.inputs[name] = prefix + name
            sketch.types[prefix + name] = _input_type(layer["config"])
    for (name, call), inputs in calls.items():
        sketch.ops.append(_op(layers[name], prefix, inputs, list(results.get((name, call), ()))))
    return sketch


def _tensor(layer: str, call: int, index: int) -> str:
    return f"{layer}:{call}:{index}" if call or index else layer


def _references(value: Any) -> Iterator[tuple[list[Any], Type | None]]:
    """Each use of a layer's result within nested arguments, with its type in Keras 3."""
    match value:
        case {"class_name": "__keras_tensor__", "config": tensor}:
            type_ = Type(datatype_of(tensor["dtype"]), _shape(tensor["shape"]))
            yield tensor["keras_history"], type_
        case ["_CONSTANT_VALUE", _, _, *keywords]:
            yield from _references(keywords)
        case [str(), int(), int(), *keywords]:
            yield value[:3], None
            yield from _references(keywords)
        case list() | dict():
            for part in value.values() if isinstance(value, dict) else value:
                yield from _references(part)


def _op(layer: dict[str, Any], prefix: str, inputs: list[str], outputs: list[str]) -> Op:
    op, config = Op(_name(layer), layer["class_name"], inputs, outputs), layer["config"]
    if "layers" in config:
        op.bodies["layers"] = _sketch(layer, f"{prefix}{op.name}/")
        return op
    # A wrapper, such as Bidirectional, is told by what it wraps.
    if isinstance(inner := config.get("layer"), dict):
        config = inner["config"] | config | {"layer": inner["class_name"]}
    for key, value in config.items():
        if key not in _UNTOLD and value is not None and not isinstance(value, dict):
            op.attributes[key] = plain(value)
    return op


def _name(layer: dict[str, Any]) -> str:
    return str(layer.get("name") or layer["config"]["name"])


def _input_type(config: dict[str, Any]) -> Type:
    shape = config.get("batch_shape") or config.get("batch_input_shape")
    return Type(datatype_of(config.get("dtype")), _shape(shape))


def _shape(sizes: Any) -> tuple[int, ...] | None:
    if not isinstance(sizes, list) or not all(isinstance(size, int | None) for size in sizes):
        return None
    return tuple(FREE if size is None else size for size in sizes)
