"""Writes a model with chosen layers in int8, as QuantizeLinear and DequantizeLinear nodes."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import onnx

from tensorkiln.compiler.rewrites import Inapplicable, saved
from tensorkiln.compiler.rewrites.nodes import Nodes
from tensorkiln.compiler.tuning.int8.calibrate import WEIGHT_LIMIT, Grid, best_grid, observe
from tensorkiln.compiler.tuning.int8.layers import Layer, layers_of
from tensorkiln.formats.onnx import walk
from tensorkiln.runtimes.ort import OrtEngine
from tensorkiln.tensors import Array, Tensors

# The first with a scale for each channel.
_OLDEST_OPSET = 13


class Quantizer:
    def __init__(self, source: Path, runs: Sequence[Tensors], cores: int, *, strict: bool) -> None:
        """`strict`: the runtime has an int8 convolution only from int8 straight to int8."""
        model = onnx.load(source)
        if walk.opsets_of(model).get("", _OLDEST_OPSET) < _OLDEST_OPSET:
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
        self._model, self._cores, self._strict = model, cores, strict
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in model.graph.node:
            for name in walk.reads(node):
                self._readers[name].append(node)
        layers = layers_of(model.graph)
        if not layers:
            raise Inapplicable("the model has no convolution or matrix product to quantize")
        self._sums = self._residual_sums(layers)
        self._summed = {name for node in self._sums for name in node.input}

        axes = {name: 1 for node in self._sums for name in node.input}
        axes |= {layer.node.input[0]: 1 if layer.is_convolution else -1 for layer in layers}
        self._observed = observe(self._watcher(axes), axes, runs)
        self.layers = [layer for layer in layers if layer.node.input[0] in self._observed]
        self._layers_reading: dict[str, list[Layer]] = defaultdict(list)
        for layer in self.layers:
            self._layers_reading[layer.node.input[0]].append(layer)
        self._grid = cache(self._find_grid)
        self._weights = cache(self._quantize_weights)

    def work_of(self, layer: Layer) -> float:
        """Multiplications in a run."""
        strides = np.prod(walk.attribute(layer.node, "strides", 1))
        return float(layer.weight.size * self._observed[layer.node.input[0]].rows_a_run / strides)

    def write(self, chosen: Collection[Layer]) -> Path:
        model, nodes = self._copy()
        layers = {layer.node.output[0]: layer for layer in chosen}
        # Rounding the sums of a residual network adds more error than most layers do. Unless the
        # runtime insists, it is the last thing that a tolerance is spent on.
        rounds_sums = self._strict or len(chosen) == len(self.layers)
        sums = {n.output[0] for n in self._sums if rounds_sums and self._lies_between(n, layers)}
        rounded: dict[str, str] = {}

        def on_grid(name: str) -> str:
            return rounded.get(name) or rounded.setdefault(name, self._round(name, nodes))

        for node in model.graph.node:
            if layer := layers.get(node.output[0]):
                node.input[:] = [on_grid(node.input[0]), *self._operands(layer, nodes)]
            elif node.output[0] in sums:
                # A runtime that is not strict adds the one as it computes it.
                direct = None if self._strict else next(n for n in node.input if n in layers)
                node.input[:] = [name if name == direct else on_grid(name) for name in node.input]
            nodes.keep(node)
        return _finish(model, nodes)

    def with_switches(self) -> OrtEngine:
        """The float model, with an input `switch_of(layer)` that makes just that layer int8."""
        model, nodes = self._copy()
        layers = {layer.node.output[0]: layer for layer in self.layers}
        inner = Nodes(model.graph, "int8 branch")
        for node in model.graph.node:
            if not (layer := layers.get(node.output[0])):
                nodes.keep(node)
                continue
            model.graph.input.append(
                onnx.helper.make_tensor_value_info(switch_of(layer), onnx.TensorProto.BOOL, [])
            )
            quantized = [self._round(node.input[0], inner), *self._operands(layer, inner)]
            branches = {
                "then_branch": _branch(node, quantized, inner),
                "else_branch": _branch(node, node.input, inner),
            }
            nodes.op("If", switch_of(layer), output=node.output[0], **branches)
        return OrtEngine(_finish(model, nodes).parent, "cpu", self._cores)

    def _copy(self) -> tuple[onnx.ModelProto, Nodes]:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        return model, Nodes(model.graph, "int8")

    def _watcher(self, names: Collection[str]) -> OrtEngine:
        model, _ = self._copy()
        given = {value.name for value in model.graph.input}
        del model.graph.output[:]
        for name in dict.fromkeys((*names, self._model.graph.output[0].name)):
            if name not in given:
                model.graph.output.add(name=name)
        return OrtEngine(saved(model).parent, "cpu", self._cores)

    def _residual_sums(self, layers: list[Layer]) -> list[onnx.NodeProto]:
        convolved = {layer.node.output[0] for layer in layers if layer.is_convolution}
        constants = walk.weight_names(self._model.graph)
        return [
            node
            for node in self._model.graph.node
            if node.op_type == "Add"
            and convolved.intersection(node.input)
            and constants.isdisjoint(node.input)
        ]

    def _lies_between(self, node: onnx.NodeProto, layers: Collection[str]) -> bool:
        """Then the sum is worth rounding too, or the runtime would go through floats for it."""
        readers = self._readers[node.output[0]]
        if [reader.op_type for reader in readers] == ["Relu"]:
            readers = self._readers[readers[0].output[0]]
        return (
            any(name in layers for name in node.input)
            and any(reader.output[0] in layers for reader in readers)
            and all(name in self._observed for name in node.input)
        )

    def _find_grid(self, name: str) -> Grid:
        readers = self._layers_reading[name]
        kinds = {layer.is_convolution for layer in readers}
        smooth = kinds == {False} or (kinds == {True} and not self._strict)
        alike = readers if len(kinds) == 1 else []
        return best_grid(self._observed[name], alike, smooth=smooth and name not in self._summed)

    def _round(self, name: str, nodes: Nodes) -> str:
        grid = self._grid(name)
        if grid.smoothing is not None:
            spatial = (1,) * (len(self._layers_reading[name][0].shape) - 2)
            name = nodes.op("Mul", name, nodes.constant((1 / grid.smoothing).reshape(-1, *spatial)))
        scale = nodes.constant(grid.step), nodes.constant(grid.zero)
        return nodes.op("DequantizeLinear", nodes.op("QuantizeLinear", name, *scale), *scale)

    def _operands(self, layer: Layer, nodes: Nodes) -> list[str]:
        integers, steps, bias = self._weights(layer)
        parts = map(nodes.constant, (integers, steps, np.zeros_like(steps, np.int8)))
        weight = nodes.op("DequantizeLinear", *parts, axis=int(layer.transposed))
        return [weight, *(layer.node.input[2:] if bias is None else [nodes.constant(bias)])]

    def _quantize_weights(self, layer: Layer) -> tuple[Array, Array, Array | None]:
        source = layer.node.input[0]
        weight, mean = layer.weight, self._observed[source].rows.mean(axis=0)
        if (smoothing := self._grid(source).smoothing) is not None:
            weight, mean = weight * smoothing[:, None], mean / smoothing
        steps = np.maximum(np.abs(weight).max(axis=(1, 2), keepdims=True) / WEIGHT_LIMIT, 1e-12)
        integers = np.rint(weight / steps)
        bias = layer.bias
        if bias is not None and not layer.is_grouped:
            # What rounding the weights adds on average is taken out again.
            bias = bias - (integers * steps - weight).sum(axis=2) @ mean
        return layer.as_given(integers.astype(np.int8)), steps.ravel(), bias


def switch_of(layer: Layer) -> str:
    return f"int8 switch/{layer.node.output[0]}"


def _branch(node: onnx.NodeProto, inputs: Sequence[str], nodes: Nodes) -> onnx.GraphProto:
    settings = {each.name: walk.attribute(node, each.name) for each in node.attribute}
    result = nodes.op(node.op_type, *inputs, **settings)
    output = onnx.helper.make_tensor_value_info(result, onnx.TensorProto.FLOAT, None)
    return onnx.helper.make_graph(nodes.take(), result, [], [output])


def _finish(model: onnx.ModelProto, nodes: Nodes) -> Path:
    graph = model.graph
    walk.keep_only(graph.node, nodes.take())
    used = {name for node in graph.node for name in walk.reads(node)}
    used |= {value.name for value in (*graph.input, *graph.output)}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used:
            del graph.initializer[index]
    return saved(model)
