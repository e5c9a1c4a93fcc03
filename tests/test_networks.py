"""Whole networks give the answers of bare ONNX Runtime, or of NumPy."""

import io
from pathlib import Path

import numpy as np
import onnx
import pytest
import tritonclient.http as triton
from skl2onnx import to_onnx
from sklearn import datasets, ensemble, linear_model, pipeline, preprocessing

from tests.networks import assert_close, floats, mlp, model, reference

EXAMPLES = Path(__file__).parent.parent / "models"


def softmax(values):
    powers = np.exp(values - values.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("join", "expected"),
    [("Concat <axis = 1>", lambda a, b: np.hstack([a, b])), ("Add", np.add), ("Mul", np.multiply)],
)
def test_branches_that_split_and_meet(server, join, expected):
    graph = f"""(float[N, 6] x) => (float[N, M] y) {{
        left, right = Split <axis = 1, num_outputs = 2> (x)
        a = Softmax(left)
        b = Softmax(right)
        y = {join} (a, b)
    }}"""
    served, x = server.serve(model(graph)), floats(5, 6)
    assert_close(served.infer({"x": x}), {"y": expected(softmax(x[:, :3]), softmax(x[:, 3:]))})
    assert served.engine["batching"]


def test_diamond_with_sides_of_unequal_length_and_nodes_out_of_order(server):
    graph = """(float[N] x) => (float[N] y) {
        y = Add(short, long)
        long = Tanh(longer)
        longer = Neg(top)
        short = Exp(top)
        top = Relu(x)
    }"""
    x, top = floats(7), np.maximum(floats(7), 0)
    assert_close(server.serve(model(graph)).infer({"x": x}), {"y": np.exp(top) + np.tanh(-top)})


def test_chain_of_the_usual_layers(server):
    proto = model(
        """(float[N, 3, 16, 16] image) => (float[N, 10] y) {
            conv = Conv <pads = [1, 1, 1, 1]> (image, kernel)
            normal = BatchNormalization(conv, gamma, beta, mean, variance)
            active = Relu(normal)
            local = LRN <size = 3> (active)
            pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (local)
            flat = Flatten(pooled)
            dense = Gemm(flat, weight, bias)
            even = LayerNormalization(dense, gain)
            y = Softmax(even)
        }""",
        kernel=(16, 3, 3, 3),
        gamma=(16,),
        beta=(16,),
        mean=(16,),
        variance=np.full(16, 2, np.float32),
        weight=(1024, 10),
        bias=(10,),
        gain=(10,),
    )
    served, inputs = server.serve(proto), {"image": floats(4, 3, 16, 16)}
    assert_close(served.infer(inputs), reference(proto, inputs))
    assert_close(served.infer(inputs, binary=False), reference(proto, inputs))
    assert served.engine["batching"]
    assert served.engine["optimization"] == "all"
    assert 0 < served.report["verification"]["error"] <= 1e-4


@pytest.mark.parametrize(
    "classifier",
    [
        pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()),
        ensemble.RandomForestClassifier(10, random_state=0),
    ],
    ids=["linear", "forest"],
)
def test_sklearn_export_with_zip_map(server, classifier):
    iris = datasets.load_iris()
    x = iris.data.astype(np.float32)
    classifier.fit(x, iris.target_names[iris.target])
    served = server.serve(to_onnx(classifier, x[:1]))
    outputs = served.infer({"X": x}, binary=False)
    assert outputs["output_label"].tolist() == classifier.predict(x).tolist()
    np.testing.assert_allclose(
        outputs["output_probability"], classifier.predict_proba(x), atol=1e-5
    )
    assert served.metadata()["outputs"][1]["parameters"] == {"labels": list(iris.target_names)}
    assert served.engine["batching"], served.engine


@pytest.mark.parametrize("bits", [34, 62])
def test_wide_integers_that_the_runtime_alone_gets_wrong(server, bits):
    graph = """(int64[N, 37] x, int64[N, 37] z) => (int64[] a, int64[] b, int64[] c, int64[] d,
                                                    int64[] e, int64[] f, int64[] g) {
        a = Max(x, z, five) b = Min(x, z) c = Clip(x, five) d = Sign(x)
        e = ReduceMax <keepdims = 0> (x, axis) f = ReduceMin(x, axis) g = ReduceSum(x, axis)
    }"""
    served = server.serve(model(graph, five=np.int64(5), axis=[1]))
    x, z = np.random.default_rng(0).integers(-(2**bits), 2**bits, (2, 40, 37))
    expected = [np.maximum(x, z).clip(5), np.minimum(x, z), x.clip(5), np.sign(x), x.max(1)]
    expected += [x.min(1, keepdims=True), x.sum(1, keepdims=True)]
    assert_close(served.infer({"x": x, "z": z}), dict(zip("abcdefg", expected, strict=True)))
    assert served.engine["batching"]


def test_minilm_through_the_stock_triton_client(server, minilm):
    with minilm.open("rb") as file:
        served = server.serve(file)
    assert (served.engine["batching"], served.engine["optimization"]) == (True, "all")
    ids = np.random.default_rng(1).integers(1000, 30000, (3, 21))
    mask = np.ones_like(ids)
    mask[0, :9] = mask[1, 15:] = mask[2, 3:6] = 0
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    expected = reference(minilm, inputs)

    with triton.InferenceServerClient(f"127.0.0.1:{server.port}", network_timeout=120) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready(served.name) and not client.is_model_ready("nobody")
        assert client.get_model_metadata(served.name)["outputs"][0]["shape"] == [-1, -1, 384]
        for binary in (True, False):
            tensors = [
                triton.InferInput(name, array.shape, "INT64").set_data_from_numpy(array, binary)
                for name, array in inputs.items()
            ]
            wanted = [triton.InferRequestedOutput(name, binary) for name in expected]
            result = client.infer(served.name, tensors, "1", wanted, request_id="abc")
            assert_close({name: result.as_numpy(name) for name in expected}, expected)
            assert result.get_response()["id"] == "abc"
        with pytest.raises(triton.InferenceServerException, match=r"attention_mask.*missing"):
            client.infer(served.name, tensors[:1])


def test_examples_load_at_start_and_a_restart_imports_nothing_again(start):
    server = start("--models", EXAMPLES)

    def answer(name):
        request = (EXAMPLES / f"{name}.request.json").read_bytes()
        return server.http.post(f"/v2/models/{name}/infer", content=request).json()

    assert answer("digits")["outputs"][0]["data"] == [7]
    assert answer("fahrenheit")["outputs"][0]["data"] == [-40, 32, 212]
    assert server.upload(mlp(), "digits").status_code == 409
    server.stop()
    assert start("--models", EXAMPLES).model("digits").metadata()["versions"] == ["1"]


def test_a_broken_file_in_the_models_folder_does_not_stop_the_rest(start, tmp_path):
    folder = tmp_path / "models"
    folder.mkdir()
    (folder / "broken.onnx").write_text("not a model")
    (folder / "bad name.onnx").write_bytes(mlp().SerializeToString())
    onnx.save(mlp(), folder / "good.onnx", save_as_external_data=True, location="good.onnx_data")
    server = start("--models", folder)
    assert server.model("broken").status["error"]["code"] == "unknown_format"
    assert "bad name.onnx was not loaded" in server.log
    inputs = {"x": floats(2, 96)}
    assert_close(server.model("good").infer(inputs), reference(mlp(), inputs))


def test_the_imported_file_runs_anywhere(server):
    served, inputs = server.serve(mlp()), {"x": floats(2, 96)}
    response = server.http.get(f"{served.path}/file", params={"stage": "imported"})
    assert response.status_code == 200
    assert_close(reference(onnx.load(io.BytesIO(response.content)), inputs), served.infer(inputs))
