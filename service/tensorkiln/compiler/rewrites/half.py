"""FP16 inside, with the model's own types at its inputs and outputs."""

import onnx


def to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    # Imported late: it takes half a second, and adds its own folder to sys.path.
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    half = OnnxModel(convert_float_to_float16(model, keep_io_types=True))
    half.topological_sort()
    result: onnx.ModelProto = half.model
    return result
