"""ONNX as users have it, and files that are something else."""

import gzip
import io
import pickle
import tarfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.networks import assert_close, floats, mlp, model, npz, reference, scale, text, zipped

X = {"x": floats(3, 96)}
NEGATE = "(float[N] x) => (float[N] y) { y = Neg(x) }"


def encoded(form):
    return onnx.serialization.registry.get(form).serialize_proto(mlp())


def with_external_data(location="weights.bin"):
    """The graph's bytes, and those of its weights."""
    proto, weights = mlp(), b""
    for tensor in proto.graph.initializer:
        onnx.external_data_helper.set_external_data(tensor, "x", len(weights), len(tensor.raw_data))
        tensor.external_data[0].value = location
        weights += tensor.raw_data
        tensor.ClearField("raw_data")
    return proto.SerializeToString(), weights


def tarred(files, mode):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.mark.parametrize("form", ["protobuf", "textproto", "json"])
def test_encodings(server, form):
    assert_close(server.serve(encoded(form)).infer(X), reference(mlp(), X))


def test_text_typed_by_hand_on_windows(server):
    typed = "\ufeff\r\n# négation\r\n" + text(NEGATE).replace("\n", "\r\n")
    assert server.serve(typed).infer({"x": np.float32([2])})["y"] == [-2]


@pytest.mark.parametrize(
    "pack",
    [zipped, lambda f: tarred(f, "w"), lambda f: tarred(f, "w:gz")],
    ids=["zip", "tar", "tgz"],
)
def test_archive_with_a_wrapping_folder_and_litter(server, pack):
    graph, weights = with_external_data("data/weights.bin")
    files = {
        "__MACOSX/export/._net": graph,
        "export/._net": b"\0\5\26\7",
        "export/.DS_Store": b"\0\0\0\1Bud1",
        "export/config.json": b'{"graph": "not one"}',
        "export/README.md": b"# A model",
        "export/data/weights.bin": weights,
        "export/net": graph,
    }
    assert_close(server.serve(pack(files)).infer(X), reference(mlp(), X))


def test_external_data_as_parts_in_any_order(server):
    graph, weights = with_external_data("data/weights.bin")
    parts = [("model", ("weights.bin", weights)), ("model", ("net.onnx", graph))]
    served = server.serve(files=parts)
    assert_close(served.infer(X), reference(mlp(), X))
    for _, (name, content) in parts:
        assert server.http.get(f"{served.path}/file", params={"part": name}).content == content
    assert server.upload(files=parts[::-1], name=served.name).status_code == 200

    other = server.serve(files=[("model", ("weights.bin", weights[::-1])), parts[1]])
    assert not other.engine["cached"]


@pytest.mark.parametrize("location", ["../secret", "/etc/hostname", "a/../../secret", "C:\\secret"])
def test_external_data_outside_the_upload(server, location):
    graph, weights = with_external_data(location)
    code, message = server.refusal(files=[("model", ("a", graph)), ("model", ("secret", weights))])
    assert (code, repr(location) in message) == ("unsafe_model", True)


def test_external_data_hidden_in_a_branch(server):
    proto = model("""(bool c) => (float[1] y) { y = If (c) <
        then_branch = a () => (float[1] p) { p = Constant <value = float[1] {1}> () },
        else_branch = b () => (float[1] q) { q = Constant <value = float[1] {2}> () }> }""")
    tensor = proto.graph.node[0].attribute[0].g.node[0].attribute[0].t
    tensor.data_location = tensor.EXTERNAL
    tensor.external_data.add(key="location", value="../../x")
    assert server.refusal(proto)[0] == "unsafe_model"


def test_external_data_that_is_absent_or_short(server):
    graph, weights = with_external_data()
    assert "'weights.bin', which was not uploaded" in server.refusal(graph)[1]
    assert "cut short" in server.refusal(zipped({"m": graph, "weights.bin": weights[:-4]}))[1]
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    assert "Git LFS" in server.refusal(zipped({"m": graph, "weights.bin": pointer}))[1]


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
            "unknown_format",
            "Git LFS",
        ),
        (b"\n<!DOCTYPE html><html></html>", "unknown_format", "HTML page"),
        (b'\x10\0\0\0\0\0\0\0{"w":{"a":1}}   ', "unknown_format", "safetensors"),
        (with_external_data()[1], "unknown_format", "bare weights file"),
        (pickle.dumps({"w": [1.0]}), "unknown_format", "pickle"),
        (npz(w=floats(3)), "unknown_format", "NumPy array"),
        (gzip.compress(encoded("protobuf")), "unknown_format", "gzipped"),
        (text(NEGATE).encode("utf-16"), "unknown_format", "UTF-16"),
        (encoded("protobuf")[:5000], "invalid_model", "cut short"),
        (zipped({"m": encoded("protobuf")})[:-40], "invalid_model", "cut short"),
        (zipped({"a": text(NEGATE), "b": text(NEGATE)}), "invalid_model", "several models"),
        (text(NEGATE).replace("Neg(x)", "Neg(x"), "invalid_model", "line: 2"),
        (f"g {NEGATE}", "invalid_model", "opset_import"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_other_files_are_told_what_they_are(server, content, code, words):
    refusal = server.refusal(content)
    assert refusal[0] == code and words in refusal[1], refusal


@pytest.mark.parametrize("opset", [6, onnx.defs.onnx_opset_version()])
def test_opsets_beyond_the_runtime_are_converted(server, opset):
    proto = model("(float[N, 3] x) => (float[N, 3] y) { y = Softmax(x) }", opset)
    proto.ir_version = onnx.IR_VERSION
    x = floats(2, 3)
    expected = np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)
    assert_close(server.serve(proto).infer({"x": x}), {"y": expected})


def test_an_opset_that_cannot_be_converted_names_both_versions(server):
    code, message = server.refusal(model(NEGATE, 99))
    assert (code, "opset 99, the runtime takes 7 to" in message) == ("unsupported_op", True)


def test_old_prelu_slopes_stay_on_the_channels(server):
    graph = "(float[1, 2, 2] x) => (float[1, 2, 2] y) { y = PRelu(x, slope) }"
    served = server.serve(model(graph, 6, slope=np.float32([1, 10])))
    assert served.infer({"x": -np.ones((1, 2, 2), "f")})["y"].tolist() == [[[-1, -1], [-10, -10]]]


def test_an_initializer_that_is_an_input_may_be_overridden(server):
    graph = """(float[N, 2] x, float[2] shift) => (float[N, 2] y) {
        twice = Add(shift, shift)
        y = Add(x, twice)
    }"""
    served, x = server.serve(model(graph, shift=np.float32([1, 2]))), np.zeros((1, 2), "f")
    assert served.infer({"x": x})["y"].tolist() == [[2, 4]]
    assert served.infer({"x": x, "shift": np.float32([5, 6])})["y"].tolist() == [[10, 12]]
    assert served.metadata()["inputs"][1]["parameters"] == {"optional": True}


def test_unknown_rank_is_not_a_scalar(server):
    served = server.serve(model("(float[] x, float k) => (float[] y) { y = Mul(x, k) }"))
    x, k = served.metadata()["inputs"]
    assert (x["shape"], x["parameters"], k["shape"]) == ([-1], {"any_rank": True}, [])
    for shape in [(), (3,), (2, 1, 2, 1, 2)]:
        outputs = served.infer({"x": floats(*shape), "k": np.float32(2)})
        assert_close(outputs, {"y": floats(*shape) * 2})


def test_functions_and_repeated_node_names(server):
    source = """<ir_version: 10, opset_import: ["" : 21, "mine" : 1]>
        g (float[N] x) => (float[N] y) { [n] h = mine.Twice(x) [n] y = mine.Twice(h) }
        <domain: "mine", opset_import: ["" : 21]> Twice (a) => (b) { b = Add(a, a) }"""
    served = server.serve(source)
    assert served.infer({"x": np.float32([3])})["y"] == [12]
    assert served.engine["batching"]


def test_functions_keep_their_default_attributes(server):
    source = """<ir_version: 10, opset_import: ["" : 21, "mine" : 1]>
        g (float[N] x) => (float[N] y) { y = mine.Outer(x) }
        <domain: "mine", opset_import: ["mine" : 1]>
        Outer <passed> (a) => (b) { b = mine.Leak <slope: float = @passed> (a) }
        <domain: "mine", opset_import: ["" : 21]>
        Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"""
    assert server.serve(source).infer({"x": np.float32([-1])})["y"] == [-0.5]


def test_old_broadcasts_along_an_axis_with_a_free_batch(server):
    graph = """(float[N, 2, 2] x) => (float[N, 3] y) {
        shifted = Add <broadcast = 1, axis = 1> (x, bias)
        flat = Flatten(shifted)
        y = Gemm <broadcast = 1> (flat, w, b)
    }"""
    w, bias, x = floats(4, 3), np.float32([1, 10]), floats(5, 2, 2)
    served = server.serve(model(graph, 6, bias=bias, w=w, b=np.zeros(3, "f")))
    assert_close(served.infer({"x": x}), {"y": (x + bias[:, None]).reshape(5, 4) @ w})


def test_sparse_weights(server):
    proto = scale(1)
    proto.graph.ClearField("initializer")
    values, indexes = (
        onnx.numpy_helper.from_array(a, "factor") for a in (np.float32([7]), np.int64([1]))
    )
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indexes, [2]))
    assert server.serve(proto).infer({"x": np.float32([1, 1])})["y"].tolist() == [0, 7]


def test_a_model_of_over_two_gigabytes_streams_through(start, tmp_path):
    rows, columns = 540_000, 1024
    proto = model("(int64[N] id) => (float[N, 1024] y) { y = Gather(table, id) }")
    table = proto.graph.initializer.add(name="table", data_type=1, dims=[rows, columns])
    table.data_location = table.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    with (tmp_path / "table.bin").open("w+b") as weights:
        weights.seek((rows - 1) * columns * 4)
        weights.write(floats(columns).tobytes())
        weights.flush()
        server = start()
        before = server.api_process().memory_info().rss
        parts = [
            ("model", ("m.onnx", proto.SerializeToString())),
            ("model", ("table.bin", weights)),
        ]
        served = server.serve(files=parts)
    assert_close(served.infer({"id": [rows - 1]}), {"y": floats(columns)[None]})
    status = Path(f"/proc/{server.api_process().pid}/status").read_text()
    peak = int(status.split("VmHWM:")[1].split()[0]) * 1024
    assert peak - before < 200 << 20
    server.http.delete(served.path)
