"""What a graph does besides computing its outputs: running foreign code, being random."""

import onnx

from tensorkiln.errors import UnsafeModel
from tensorkiln.formats.onnx import walk

_RANDOM_OPS = {"Bernoulli", "Multinomial", "RandomNormal", "RandomUniform", "Sampling"}


def refuse_unsafe(model: onnx.ModelProto) -> None:
    for node in walk.all_nodes(model):
        if node.op_type == "EPContext":
            raise UnsafeModel(
                f"node {walk.describe(node)} carries a precompiled engine, which cannot be "
                "checked; upload the model that it was compiled from",
                [node.name],
            )
    # ONNX Runtime can be told to read session options, output paths among them, from this key.
    walk.keep_only(model.metadata_props, (p for p in model.metadata_props if p.key != "ort_config"))


def random_node(model: onnx.ModelProto) -> str | None:
    constants = walk.constants_of(model)
    for node in walk.all_nodes(model):
        if node.op_type.removesuffix("Like") in _RANDOM_OPS:
            return f"node {walk.describe(node)}"
        if node.op_type == "Dropout" and len(node.input) > 2 and node.input[2]:
            training = constants.get(node.input[2])
            if training is None or onnx.numpy_helper.to_array(training).any():
                return f"node {walk.describe(node)}"
    return None
