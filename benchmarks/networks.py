"""Builds the ONNX files that no hub offers, with no framework installed."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

Weights = dict[str, NDArray[np.float32]]


class Network:
    """A graph from the input `x` to the output `y`, both with a free batch axis."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.nodes: list[NodeProto] = []

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def dense(self, x: str, layer: str) -> str:
        return self.add("Gemm", x, f"{layer}.weight", f"{layer}.bias", transB=1)

    def conv_norm(self, x: str, conv: str, norm: str, stride: int = 1) -> str:
        pad = self.weights[f"{conv}.weight"].shape[-1] // 2
        x = self.add("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=[pad] * 4)
        statistics = ("weight", "bias", "running_mean", "running_var")
        return self.add("BatchNormalization", x, *(f"{norm}.{part}" for part in statistics))

    def serialize(self, name: str, row: list[int], classes: int) -> bytes:
        self.nodes[-1].output[0] = "y"
        graph = helper.make_graph(
            self.nodes,
            name,
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *row])],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", classes])],
            [numpy_helper.from_array(array, key) for key, array in self.weights.items()],
        )
        # An old opset and IR version, so that every peer's runtime takes the file.
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return bytes(model.SerializeToString())


def deep(nodes: int) -> bytes:
    """Residual blocks of ten nodes, named in scopes as an exporter would."""
    network, x = Network({}), "x"
    for _ in range(nodes // 10):
        inner = x
        for op in ("Tanh", "Abs", "Sigmoid") * 3:
            inner = network.add(op, inner)
        x = network.add("Add", x, inner)
    for index, node in enumerate(network.nodes):
        node.name = f"/stage.{index // 500}/block.{index // 10}/{node.name}"
    return network.serialize("deep", [4], 4)


def mlp(seed: int = 0) -> bytes:
    """A 32-64-64-4 perceptron with random weights: so cheap that only the server is measured."""
    random = np.random.default_rng(seed)
    weights: Weights = {}
    for layer, (wide, tall) in enumerate(pairwise([32, 64, 64, 4])):
        weights[f"{layer}.weight"] = random.normal(0, wide**-0.5, (tall, wide)).astype(np.float32)
        weights[f"{layer}.bias"] = random.normal(0, 0.1, tall).astype(np.float32)
    net = Network(weights)
    x = net.add("Relu", net.dense("x", "0"))
    x = net.add("Relu", net.dense(x, "1"))
    net.dense(x, "2")
    return net.serialize("mlp", [32], 4)


def heavy(megabytes: int) -> bytes:
    """Dense layers of 1 MB each."""
    random, side = np.random.default_rng(0), 500
    network, x = Network({}), "x"
    for layer in range(megabytes):
        network.weights[f"w{layer}"] = random.standard_normal((side, side), np.float32) / side**0.5
        x = network.add("Add", x, network.add("Tanh", network.add("MatMul", x, f"w{layer}")))
    return network.serialize("heavy", [side], side)


def negate() -> bytes:
    network = Network({})
    network.add("Neg", "x")
    return network.serialize("negate", [100], 100)


def pool() -> bytes:
    """Takes an image, and does little more than read it."""
    network = Network({})
    network.add("Flatten", network.add("GlobalMaxPool", "x"))
    return network.serialize("pool", [3, 224, 224], 3)


def resnet50(safetensors: Path) -> bytes:
    """ResNet-50 v1.5 around weights that are named as timm and torchvision name them."""
    net = Network(_read_weights(safetensors))
    x = net.add("Relu", net.conv_norm("x", "conv1", "bn1", stride=2))
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, blocks in enumerate([3, 4, 6, 3], start=1):
        for block in range(blocks):
            at, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            y = net.add("Relu", net.conv_norm(x, f"{at}.conv1", f"{at}.bn1"))
            y = net.add("Relu", net.conv_norm(y, f"{at}.conv2", f"{at}.bn2", stride))
            y = net.conv_norm(y, f"{at}.conv3", f"{at}.bn3")
            if block == 0:
                x = net.conv_norm(x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
            x = net.add("Relu", net.add("Add", y, x))
    net.dense(net.add("Flatten", net.add("GlobalAveragePool", x)), "fc")
    return net.serialize("resnet50", [3, 224, 224], 1000)


def _read_weights(safetensors: Path) -> Weights:
    content = memoryview(safetensors.read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    data = content[start:]
    return {
        name: np.frombuffer(data[slice(*entry["data_offsets"])], "<f4").reshape(entry["shape"])
        for name, entry in json.loads(bytes(content[8:start])).items()
        if entry.get("dtype") == "F32"
    }
