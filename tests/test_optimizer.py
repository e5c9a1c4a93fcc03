"""Optimizer state in ONNX uploads, and the routes that show it."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from tensorkiln.formats.onnx import interface, weights
from tests.data import CORPUS, needs_data
from tests.networks import assert_close, floats, model, reference
from tests.optimizers import assert_holds, download, inspect, roles, values

WEIGHT, BIAS = "model.lin.weight", "model.lin.bias"
TRAINING = "ai.onnx.preview.training"


def with_tensors(proto, tensors, inputs=()):
    for name, array in tensors.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    for name in inputs:
        proto.graph.input.append(onnx.helper.make_tensor_value_info(name, 1, []))
    return proto


def linear(tensors=(), inputs=()):
    proto = model("(float[N, 2] x) => (float[N, 2] y) { y = Gemm(x, w, b) }")
    proto.graph.node[0].input[1:] = WEIGHT, BIAS
    return with_tensors(proto, {WEIGHT: floats(2, 2), BIAS: floats(2)} | dict(tensors), inputs)


def adam_state():
    return {
        f"Accl1___{WEIGHT}": floats(2, 2, seed=1),
        f"Accl2___{WEIGHT}": floats(2, 2, seed=2) ** 2,
        f"Step___{WEIGHT}": np.float32(12),
        f"Accl1___{BIAS}": floats(2, seed=3),
        f"Accl2___{BIAS}": floats(2, seed=4) ** 2,
        f"Step___{BIAS}": np.float32(12),
    }


def training_model(graph, **tensors):
    proto = model(graph, **tensors)
    proto.opset_import.add(domain=TRAINING, version=1)
    return proto


def test_a_model_without_state(server):
    path, document = inspect(server, linear({"accl1___x": floats(2), "my_Step___x": floats(2)}))
    assert document == {
        "name": path.rpartition("/")[2],
        "version": "1",
        "optimizer": None,
        "step": None,
        "state_bytes": 0,
        "hyperparameters": [],
        "state": [],
        "accumulators": [],
        "notes": [],
    }
    assert server.http.get(f"{path}/optimizer/tensors/{WEIGHT}").json()["code"] == "not_found"


def test_popart_checkpoint(server):
    inputs = {
        "lossScaling_FLOAT": ("loss_scale", None),
        f"learningRate___specific___{WEIGHT}": ("learning_rate", WEIGHT),
        f"weightDecay___specific___{BIAS}": ("weight_decay", BIAS),
    }
    state = adam_state()
    served = server.serve(linear(state | {f"Accum___{BIAS}": floats(2)}, inputs))
    document = served.http.get(f"{served.path}/versions/1/optimizer").json()
    assert (document["optimizer"], document["step"], document["state_bytes"]) == ("adam", 12, 56)
    assert roles(document["hyperparameters"]) == inputs
    assert set(values(document).values()) == {None}
    kinds = ("first_moment", "second_moment", "step")
    expected = [(kind, weight) for weight in (WEIGHT, BIAS) for kind in kinds]
    assert roles(document["state"]) == dict(zip(state, expected, strict=True))
    assert roles(document["accumulators"]) == {f"Accum___{BIAS}": ("gradient", BIAS)}
    assert_holds(server, served.path, document, state)

    assert served.report["training_bytes_dropped"] == 56 + 8
    assert b"Accl" not in served.http.get(f"{served.path}/file?stage=imported").content
    assert [each["name"] for each in served.metadata()["inputs"]] == ["x"]
    x = {"x": floats(3, 2)}
    assert_close(served.infer(x), reference(linear(), x))


@pytest.mark.parametrize(
    ("inputs", "optimizer", "kind"),
    [
        ([], "unknown", "unknown"),
        (["adaptiveEps___default___FLOAT"], "unknown", "unknown"),
        (["scaledMomentum2___default___FLOAT"], "sgd", "momentum"),
    ],
)
def test_a_lone_popart_slot_is_not_guessed_at(server, inputs, optimizer, kind):
    _, document = inspect(server, linear({f"Accl1___{BIAS}": floats(2)}, inputs))
    assert (document["optimizer"], document["step"]) == (optimizer, None)
    assert roles(document["state"]) == {f"Accl1___{BIAS}": (kind, BIAS)}


def test_state_and_no_nodes(server):
    proto = onnx.helper.make_model(onnx.helper.make_graph([], "checkpoint", [], []))
    state = adam_state()
    with_tensors(proto, state | {"adamBeta2___default___FLOAT": np.float32(0.5)})
    path, document = inspect(server, proto, ends="failed")
    assert_holds(server, path, document, state)
    assert values(document) == {"beta2": 0.5}
    assert download(server, path, "adamBeta2___default___FLOAT") == np.float32(0.5)


def test_awkward_names_and_values(server):
    quiet_and_signalling = np.array([0x7FC00123, 0x7F800001], np.uint32).view(np.float32)
    state = {
        "Accl___/a//b/../c:0 ?#%2F<é>": np.array([1, -0.0, np.inf, -np.inf, 3], np.float32),
        "Accl___nan": quiet_and_signalling,
        "Accl___empty": np.zeros((0, 3), np.float32),
        "Accl___half": np.full(1000, 60000, np.float16),
        "Accl___brain": floats(5).astype(ml_dtypes.bfloat16),
        "Accl___narrow": np.array([1, np.nextafter(1, 2)]),
        "Accl___long": floats(200_000),
    }
    path, document = inspect(server, linear(state))
    assert_holds(server, path, document, state)


def test_statistics_do_not_overflow(server):
    state = {"Accl___huge": [1e308, -1e308, 1e308], "Accl___tiny": [3e-300, 4e-300]}
    huge, tiny = inspect(server, linear(state))[1]["state"]
    assert (huge["mean"], huge["norm"]) == pytest.approx((1e308 / 3, 3**0.5 * 1e308))
    assert tiny["norm"] == pytest.approx(5e-300, rel=1e-9, abs=0)


def test_a_broken_tensor_spoils_neither_the_rest_nor_the_compile(server):
    proto = linear({"Accl___sound": floats(2)})
    proto.graph.initializer.add(name="Accl___short", data_type=1, dims=[4], raw_data=b"1234")
    proto.graph.initializer.add(name="Accl___untyped")
    path, document = inspect(server, proto)
    assert [each["stored"] for each in document["state"]] == [True, False, False]
    assert "'Accl___short' has no data of its type and shape" in document["notes"][0]
    reply = server.http.get(f"{path}/optimizer/tensors/Accl___short")
    assert (reply.status_code, "no tensor of values" in reply.text) == (404, True)


def externalized(location):
    proto = linear()
    tensor = proto.graph.initializer.add(name="Accl___w", data_type=1, dims=[3], data_location=1)
    for key, value in {"location": location, "offset": "4", "length": "12"}.items():
        tensor.external_data.add(key=key, value=value)
    return proto.SerializeToString()


def test_external_data(server):
    parts = {"m.onnx": externalized("m.data"), "m.data": floats(5).tobytes()}
    path, document = inspect(server, files=[("model", part) for part in parts.items()])
    assert_holds(server, path, document, {"Accl___w": floats(5)[1:4]})


def test_external_data_outside_the_upload_is_not_read(server, tmp_path):
    (tmp_path / "other").write_bytes(floats(5).tobytes())
    path, document = inspect(server, externalized(str(tmp_path / "other")), ends="failed")
    assert server.http.get(f"{path}/status").json()["error"]["code"] == "unsafe_model"
    assert not document["state"][0]["stored"]
    assert "outside the upload" in document["notes"][0]


def test_a_model_too_large_for_one_file_leaves_its_state_behind_too(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_FITS_ONE_FILE", 0)
    graph = "(float[5000] x) => (float[5000] y) { y = Mul(x, w) }"
    proto, x = model(graph, Accl___w=(5000,), w=(5000,)), {"x": floats(5000)}
    expected = reference(proto, x)
    weights.gather(proto, "m.onnx", {}, tmp_path)
    interface.choose_outputs(proto, [])
    (saved := tmp_path / "saved").mkdir()
    weights.save(proto, tmp_path, saved)
    assert (saved / "weights.bin").stat().st_size == 20_000
    assert_close(reference(saved / "model.onnx", x), expected)


def test_training_info(server):
    proto = training_model("(float[N, 2] x) => (float[N, 2] y) { y = Mul(x, w) }", w=(2,))
    state = {"t": np.int64(7), "v": floats(2, seed=1), "h": floats(2) ** 2, "seen": np.int64(3)}
    algorithm = training_model(
        f"""() => (float[2] w2, float[2] v2, float[2] h2) {{
            r = Constant<value_float = 0.25>()
            g = {TRAINING}.Gradient<xs = ["w"], zs = ["x"], y = "y">(w, x)
            w2, v2, h2 = {TRAINING}.Adam<alpha = 0.5>(r, t, w, g, v, h)
        }}""",
        **state,
    )
    info = proto.training_info.add(algorithm=algorithm.graph)
    for name in ("w", *state):
        info.update_binding.add(key=name, value=f"{name}2")
    path, document = inspect(server, proto)
    assert (document["optimizer"], document["step"]) == ("adam", 7)
    assert values(document) == {"learning_rate": 0.25, "beta1": 0.5}
    assert roles(document["state"]) == {
        "t": ("step", None),
        "v": ("first_moment", "w"),
        "h": ("second_moment", "w"),
        "seen": ("unknown", None),
    }
    assert_holds(server, path, document, state)


def test_inference_outputs_are_served_and_updates_are_not(server):
    proto = training_model(
        f"""(float[N, 2] x, float rate, int64 t) => (float[2] w2, float[N, 2] y, float[2] g) {{
            y = Mul(x, w)
            g = {TRAINING}.Gradient<xs = ["w"], zs = ["x"], y = "y">(w, x)
            new, h2 = {TRAINING}.Adagrad(rate, t, w, g, h)
            w2 = Identity(new)
        }}""",
        w=np.float32([2, 3]),
        h=(2,),
    )
    served = server.serve(proto)
    assert_close(served.infer({"x": np.float32([[1, 2]])}), {"y": np.float32([[2, 6]])})
    assert served.report["training_bytes_dropped"] == 8
    assert "'w2', 'g'" in served.http.get(f"{served.path}/optimizer").json()["notes"][0]
    assert server.refusal(proto, output="w2")[0] == "unsupported_op"


def test_what_a_served_output_needs_is_kept(server):
    proto = model(
        """(float[2] x, float lossScaling_FLOAT) => (float[2] y, float[2] next) {
            y = Mul(x, lossScaling_FLOAT)
            next = Add(x, Accl___w)
        }""",
        Accl___w=np.float32([1, 2]),
    )
    served, x = server.serve(proto), {"x": np.float32([1, 1])}
    assert served.report["training_bytes_dropped"] == 8
    assert "lossScaling_FLOAT" in served.post(x).json()["error"]
    assert_close(served.infer(x | {"lossScaling_FLOAT": np.float32(2)}), {"y": np.float32([2, 2])})

    served = server.serve(proto, output="next")
    assert served.report["training_bytes_dropped"] == 0
    assert_close(served.infer(x), {"next": np.float32([2, 3])})


def test_onnx_runtime_training(server):
    state, updates = {}, ""
    for weight, decay in (("w", 0.5), ("b", 0.0)):
        names = [f"{prefix}_{weight}" for prefix in ("Update_Count", "Moment_1", "Moment_2")]
        state |= zip(names, (np.array([9]), floats(2), floats(2) ** 2), strict=True)
        updates += f"""{weight}2 = com.microsoft.AdamOptimizer<alpha = 0.75, lambda = {decay}>(
            Learning_Rate, {names[0]}, {weight}, grad, {names[1]}, {names[2]})\n"""
    graph = f"""(float[2] x, float Learning_Rate, float[2] grad) => (float[2] y, int64[1] w2) {{
        y = Sum(x, w, b)
        {updates}
    }}"""
    path, document = inspect(server, model(graph, w=(2,), b=(2,), **state))
    assert (document["optimizer"], document["step"]) == ("adam", 9)
    assert roles(document["state"])["Update_Count_b"] == ("step", "b")
    assert roles(document["state"])["Moment_2_w"] == ("second_moment", "w")
    assert [(h["kind"], h["parameter"], h["value"]) for h in document["hyperparameters"]] == [
        ("learning_rate", None, None),
        ("beta1", None, 0.75),
        ("weight_decay", "w", 0.5),
        ("weight_decay", "b", 0),
    ]
    assert_holds(server, path, document, state)


@needs_data
@pytest.mark.parametrize(
    ("file", "optimizer", "state"),
    [
        (
            "onnx-training-ops/test_adam_multiple/model.onnx",
            "adam",
            {"T": ("step", None)}
            | {f"V{n}": ("first_moment", f"X{n}") for n in "12"}
            | {f"H{n}": ("second_moment", f"X{n}") for n in "12"},
        ),
        (
            "onnx-training-ops/test_nesterov_momentum/model.onnx",
            "sgd",
            {"T": ("step", None), "V": ("momentum", "X")},
        ),
        ("ort-training/mobilenetv2_optimizer.onnx", "adamw", {"step": ("step", None)}),
    ],
)
def test_state_that_is_only_declared(server, file, optimizer, state):
    _, document = inspect(server, (CORPUS / file).read_bytes(), ends="failed")
    assert (document["optimizer"], document["state_bytes"]) == (optimizer, 0)
    assert roles(document["state"]) == state
    assert not any(each["stored"] for each in document["state"])


def test_an_upload_that_was_never_opened_says_so(server):
    _, document = inspect(server, b"not a model", ends="failed")
    assert (document["optimizer"], len(document["notes"])) == (None, 1)


def test_damage_in_the_store_is_not_passed_on(server):
    values = floats(50, seed=77)
    path, _ = inspect(server, linear({"Accl___w": values}))
    for blob in (server.data_dir / "blobs").iterdir():
        if blob.stat().st_size < 1000 and (data := blob.read_bytes()).startswith(b"PK"):
            blob.chmod(0o600)
            blob.write_bytes(data.replace(values.tobytes(), (-values).tobytes()))
    reply = server.http.get(f"{path}/optimizer/tensors/Accl___w")
    assert (reply.status_code, "damaged" in reply.text) == (404, True)


def test_keys_and_a_version_that_is_still_queued(start):
    server = start("--no-compile", "--api-key", "api", "--admin-key", "admin")
    server.http.headers["authorization"] = "Bearer admin"
    server.upload(linear(adam_state()), "m", wait=False)
    for route in ("optimizer", f"optimizer/tensors/Step___{BIAS}"):
        for key, code in (("admin", 503), ("api", 403), ("wrong", 401)):
            headers = {"authorization": f"Bearer {key}"}
            assert server.http.get(f"/v2/models/m/{route}", headers=headers).status_code == code


def test_a_name_alone_does_not_cost_an_output(server):
    graph = "(float[N] x) => (float[N] y, float[N] z) { y = Neg(x) z = Mul(x, Moment_1_scale) }"
    served = server.serve(model(graph, Moment_1_scale=np.float32(2)))
    assert list(served.infer({"x": np.float32([1])})) == ["y", "z"]
