"""Small models, written in ONNX's text syntax, and bare ONNX Runtime as the judge of answers."""

import io
import zipfile

import numpy as np
import onnx
import onnxruntime

ONNX_TYPES = {
    "BOOL": "bool",
    "UINT8": "uint8",
    "UINT16": "uint16",
    "UINT32": "uint32",
    "UINT64": "uint64",
    "INT8": "int8",
    "INT16": "int16",
    "INT32": "int32",
    "INT64": "int64",
    "FP16": "float16",
    "BF16": "bfloat16",
    "FP32": "float",
    "FP64": "double",
    "BYTES": "string",
}


def text(graph, opset=21):
    imports = f'"" : {opset}, "ai.onnx.ml" : 3, "com.microsoft" : 1'
    return f"<ir_version: 10, opset_import: [{imports}]>\ng {graph}"


def model(graph, opset=21, **weights):
    """Each weight is an array, a list of integers, or a tuple: the shape of random floats."""
    proto = onnx.parser.parse_model(text(graph, opset))
    for seed, (name, weight) in enumerate(weights.items()):
        array = floats(*weight, seed=seed) / 2 if isinstance(weight, tuple) else np.asarray(weight)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return proto


def floats(*shape, seed=100):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def scale(factor):
    graph = "(float[N] x) => (float[N] y) { y = Mul(x, factor) }"
    return model(graph, factor=np.float32(factor))


def mlp():
    return model(
        """(float[N, 96] x) => (float[N, 4] y) {
            sums = Gemm(x, w1, b1)
            hidden = Relu(sums)
            y = MatMul(hidden, w2)
        }""",
        w1=(96, 64),
        b1=(64,),
        w2=(64, 4),
    )


def reference(proto, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = proto.SerializeToString() if isinstance(proto, onnx.ModelProto) else proto
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_close(actual, expected):
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind == "f":
            margin = 1e-4 * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(actual[name], wanted, rtol=0, atol=margin)
        else:
            np.testing.assert_array_equal(actual[name], wanted)


def npz(**arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()
