"""ONNX Runtime's fusions for transformers, which reach further than those of its sessions."""

import onnx

from tensorkiln.formats.onnx import walk


def may_be_transformer(model: onnx.ModelProto) -> bool:
    ops = {node.op_type for node in model.graph.node}
    return {"Softmax", "MatMul"} <= ops and not ops.isdisjoint({"LayerNormalization", "Sqrt"})


def fuse(model: onnx.ModelProto) -> onnx.ModelProto:
    # Imported late: it takes half a second, and adds its own folder to sys.path.
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    options = FusionOptions("bert")
    # The default reduces a mask to a length, which is wrong for left padding.
    options.use_raw_attention_mask(True)
    # On a GPU that kernel reads any id unchecked.
    options.enable_embed_layer_norm = False
    fused = optimize_by_fusion(model, "bert", optimization_options=options)
    fused.topological_sort()
    result: onnx.ModelProto = fused.model
    # The optimizer declares its own domain only when it saves.
    if "com.microsoft" not in walk.opsets_of(result):
        result.opset_import.add(domain="com.microsoft", version=1)
    return result
