"""Small rewrites that keep a model's meaning and make it servable."""

import sys
from typing import TypeAlias

import onnx
import onnx.inliner

from tensorkiln.errors import InvalidModel
from tensorkiln.formats.onnx import walk

Labels: TypeAlias = dict[str, tuple[str, ...] | tuple[int, ...]]


def name_nodes(model: onnx.ModelProto) -> None:
    """Give each node a name of its own, for messages and because the runtime refuses repeats."""
    taken: set[str] = set()
    for index, node in enumerate(walk.all_nodes(model)):
        # Protobuf gives bytes for a name that is not UTF-8.
        own = node.name if isinstance(node.name, str) else ""
        name = own or f"{node.op_type}_{next(iter(node.output), index)}"
        while name in taken:
            name = f"{name}_{index}"
        node.name = name
        taken.add(name)


def flatten(model: onnx.ModelProto) -> None:
    """Inline the model's own functions, and drop what inference has no use for."""
    model.ClearField("training_info")
    model.ir_version = model.ir_version or onnx.IR_VERSION
    if model.ir_version < 4:
        # These versions had to list every weight as an input, which did not make it one.
        weights = walk.weight_names(model.graph)
        walk.keep_only(model.graph.input, (v for v in model.graph.input if v.name not in weights))
        model.ir_version = 4
    try:
        while _inline_outermost_functions(model):
            pass
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InvalidModel(f"the model's functions cannot be expanded: {error}") from None


def _inline_outermost_functions(model: onnx.ModelProto) -> bool:
    """One level at a time, since each call must first be given the defaults that ONNX drops."""
    inner = {(n.domain, n.op_type) for each in model.functions for n in walk.nested(each.node)}
    outermost = {(each.domain, each.name) for each in model.functions} - inner
    if not outermost:
        return False
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    for node in walk.nested(model.graph.node):
        given = {attribute.name for attribute in node.attribute}
        missing = defaults.get((node.domain, node.op_type, node.overload), ())
        node.attribute.extend(each for each in missing if each.name not in given)
    count = len(model.functions)
    model.CopyFrom(onnx.inliner.inline_selected_functions(model, sorted(outermost)))
    return len(model.functions) < count


def unwrap_zip_maps(model: onnx.ModelProto) -> Labels:
    """Serve a classifier's list of dictionaries as the tensor behind it, and return the keys."""
    labels: Labels = {}
    for node in model.graph.node:
        if node.op_type == "ZipMap":
            names = [name.decode() for name in walk.attribute(node, "classlabels_strings", [])]
            labels[node.output[0]] = tuple(names or walk.attribute(node, "classlabels_int64s", []))
            node.op_type, node.domain = "Identity", ""
            node.ClearField("attribute")
        elif node.op_type == "Identity" and node.input[0] in labels:
            labels[node.output[0]] = labels[node.input[0]]
    for value in (*model.graph.output, *model.graph.value_info):
        if value.name in labels:
            shape = [None, len(labels[value.name])]
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shape))
    if labels and "" not in walk.opsets_of(model):
        model.opset_import.add(domain="", version=13)
    return labels


def pin_locale(model: onnx.ModelProto) -> None:
    """StringNormalizer defaults to en_US.UTF-8, which servers often lack. This one folds alike."""
    for node in walk.all_nodes(model):
        if node.op_type == "StringNormalizer" and sys.platform == "linux":
            if walk.attribute(node, "locale", b"") in (b"", b"en_US.UTF-8"):
                walk.keep_only(node.attribute, (a for a in node.attribute if a.name != "locale"))
                node.attribute.append(onnx.helper.make_attribute("locale", "C.UTF-8"))
