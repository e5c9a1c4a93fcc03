"""Sketches a GraphDef, or the part of a SavedModel that its signature needs.

Function calls are written out in place, since TensorFlow 2 wraps every model in several.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import tensorflow as tf

from tensorkiln.errors import CompileError
from tensorkiln.formats.original import Context, Found
from tensorkiln.formats.tensorflow import read
from tensorkiln.formats.tensorflow.interface import DEFAULT_SIGNATURE
from tensorkiln.formats.tensorflow.interface.inferred import infer_ends
from tensorkiln.formats.tensorflow.sketch import nodes
from tensorkiln.formats.tensorflow.walk import functions_of, needed_by
from tensorkiln.graph.sketch import Op, Sketch, Type

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
_WEIGHTS = ("Const", "VarHandleOp", "Variable", "VariableV2")
_READS = ("Identity", "ReadVariableOp")
_DEEPEST = 32


def sketch_graph_def(found: Found, context: Context) -> Sketch:
    graph = read.graph_def(found)
    outputs = list(context.options.output)
    # A graph that is too broken to have results is drawn without.
    with suppress(CompileError, KeyError):
        outputs += infer_ends(graph, context.options)[1]
    inputs = {node.name: node.name for node in graph.node if node.op in _PLACEHOLDERS}
    return _sketch(graph, graph.node, inputs, {name: name for name in outputs})


def sketch_saved_model(found: Found, context: Context) -> Sketch:
    meta = read.meta_graph(found)
    keys = sorted(read.signatures(meta))
    wanted = context.options.signature or DEFAULT_SIGNATURE
    if not keys:
        return sketch_graph_def(found, context)
    signature = meta.signature_def[wanted if wanted in keys else keys[0]]
    inputs, outputs = (
        {key: _tensor(ends[key].name) for key in sorted(ends)}
        for ends in (signature.inputs, signature.outputs)
    )
    unfed = (node for node in meta.graph_def.node if node.name not in inputs.values())
    sketch = _sketch(meta.graph_def, needed_by(outputs.values(), unfed), inputs, outputs)
    for info in (*signature.inputs.values(), *signature.outputs.values()):
        type_ = nodes.type_of(info.dtype, info.tensor_shape)
        sketch.types.setdefault(_tensor(info.name), type_)
    return sketch


def _sketch(
    graph: Any, body: Iterable[Any], inputs: dict[str, str], outputs: dict[str, str]
) -> Sketch:
    writer = _Writer(functions_of(graph), Sketch(inputs))
    writer.write(list(body), "", 0)
    sketch = writer.finish({name: _tensor(tensor) for name, tensor in outputs.items()})
    if not any("_output_shapes" in node.attr for node in graph.node):
        sketch.types |= _inferred(graph)
    return sketch


def _inferred(graph_def: Any) -> dict[str, Type]:
    with tf.Graph().as_default() as graph, suppress(ValueError, tf.errors.OpError):
        tf.graph_util.import_graph_def(graph_def, name="")
    return {
        _tensor(tensor.name): nodes.type_of(tensor.dtype, tensor.shape.as_proto())
        for op in graph.get_operations()
        for tensor in op.outputs
    }


class _Writer:
    """Fills one sketch. The names within a function call get the call's as their prefix."""

    def __init__(self, functions: dict[str, Any], sketch: Sketch) -> None:
        self._functions = functions
        self._sketch = sketch
        self._aliases: dict[str, str] = {}

    def write(self, body: list[Any], prefix: str, depth: int) -> None:
        sketch, fed = self._sketch, set(self._sketch.inputs.values())
        for node in body:
            name = prefix + node.name
            results = nodes.results_of(node)
            outputs = [_tensor(f"{name}:{index}") for index in range(len(results))]
            sketch.types.update(zip(outputs, results.values(), strict=True))
            # A function names a result by its argument, where a graph counts them.
            self._aliases.update(zip((f"{name}:{key}" for key in results), outputs, strict=True))
            # In a function, the order of side effects is all that control inputs say.
            inputs = [prefix + _tensor(n) for n in node.input if not (depth and n[:1] == "^")]
            function = self._functions.get(
                node.attr["f"].func.name if node.op in _CALLS else node.op
            )
            if node.op in _WEIGHTS:
                sketch.weights[name] = nodes.weight_of(node)
            elif function is not None and depth < _DEEPEST:
                returned = self._call(function, f"{name}>", inputs, depth)
                self._aliases.update((_tensor(f"{name}:{i}"), r) for i, r in enumerate(returned))
            elif name not in fed and not (depth and node.op == "NoOp"):
                attributes, bodies = (
                    nodes.attributes_of(node),
                    self._bodies(node, name, depth),
                )
                outputs = [*(outputs or [name]), f"^{name}"]
                sketch.ops.append(Op(node.name, node.op, inputs, outputs, attributes, bodies))

    def finish(self, outputs: dict[str, str]) -> Sketch:
        """Follow the aliases, and take the nodes that only read a weight for that weight."""
        sketch, made = self._sketch, {name for op in self._sketch.ops for name in op.outputs}
        kept = []
        for op in sketch.ops:
            op.inputs = [self._resolve(name, made) for name in op.inputs]
            if op.op in _READS and op.inputs and op.inputs[0] in sketch.weights:
                self._aliases[op.outputs[0]] = op.inputs[0]
            else:
                kept.append(op)
        made = {name for op in kept for name in op.outputs}
        folded = {f"^{name}" for name in (*sketch.weights, *self._aliases, *sketch.inputs.values())}
        for op in kept:
            inputs = (self._resolve(name, made) for name in op.inputs)
            op.inputs = [name for name in inputs if name in made or name not in folded]
        sketch.ops = kept
        sketch.outputs = {key: self._resolve(name, made) for key, name in outputs.items()}
        return sketch

    def _resolve(self, name: str, made: set[str]) -> str:
        for _ in self._aliases:
            if name not in self._aliases:
                break
            name = self._aliases[name]
        # How many results an unknown op has is unknown too.
        node = name.rpartition(":")[0].partition(":")[0]
        return node if name not in made and node in made else name

    def _call(self, function: Any, prefix: str, inputs: list[str], depth: int) -> list[str]:
        names = (prefix + argument.name for argument in function.signature.input_arg)
        self._aliases.update(zip(names, inputs, strict=False))
        self.write(list(function.node_def), prefix, depth + 1)
        return [prefix + _tensor(function.ret[each.name]) for each in function.signature.output_arg]

    def _bodies(self, node: Any, name: str, depth: int) -> dict[str, Sketch]:
        bodies = {}
        for key, called in nodes.bodies_of(node):
            if called in self._functions and depth < _DEEPEST:
                function, prefix = self._functions[called], f"{name}>{key}>"
                types = nodes.arguments_of(function)
                body = Sketch({each: prefix + each for each in types})
                body.types = {prefix + each: type_ for each, type_ in types.items()}
                writer = _Writer(self._functions, body)
                returned = writer._call(function, prefix, [], depth)
                names = (each.name for each in function.signature.output_arg)
                bodies[key] = writer.finish(dict(zip(names, returned, strict=True)))
        return bodies


def _tensor(name: str) -> str:
    return name.removesuffix(":0") if name.count(":") == 1 else name
