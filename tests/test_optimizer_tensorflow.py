"""Optimizer state in TensorFlow and Keras files, against what the frameworks read from them."""

import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.data import CORPUS, DATA, needs_data
from tests.networks import floats, zipped
from tests.optimizers import assert_holds, download, inspect, roles, values

CASES, MLNET = DATA / "cases", CORPUS / "mlnet/Microsoft.ML.TensorFlow.TestModels"
MOMENTS = ("first_moment", "second_moment")


def packed(folder):
    return zipped({str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*.*")})


def unpacked(case, folder):
    with zipfile.ZipFile(CASES / case / "model.zip") as archive:
        archive.extractall(folder)
    return folder


def look(server, content):
    """Whether the model is then served is for other tests, and converting it takes long."""
    return inspect(server, content, ends="failed", signature="nothing")


def checkpoint(folder):
    reader = tf.train.load_checkpoint(str(folder / "variables/variables"))
    return {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}


def slots(server, path, document):
    """The values of the state that belongs to weights, by kind and weight."""
    return {
        (each["kind"], each["parameter"]): download(server, path, each["name"]).tobytes()
        for each in document["state"]
        if each["parameter"]
    }


def moments(optimizer, weights):
    lists = (optimizer._momentums, optimizer._velocities)
    return {
        (kind, weight): variable.numpy().tobytes()
        for kind, variables in zip(MOMENTS, lists, strict=True)
        for weight, variable in zip(weights, variables, strict=True)
    }


def trained(optimizer, library=keras):
    layers = library.layers
    frozen = layers.Dense(3, name="frozen", trainable=False)
    x = library.Input((3,), name="x")
    y = layers.Dense(3, name="b")(layers.Dense(3, name="z")(frozen(x)))
    model = library.Model(x, y)
    model.compile(optimizer, "mse", run_eagerly=True)
    for _ in range(2):
        model.train_on_batch(floats(4, 3), floats(4, 3, seed=1))
    return model


@needs_data
def test_tf1_adam(server):
    folder = MLNET / "cifar_saved_model"
    path, document = look(server, packed(folder))
    expected = {name: (name, None) for name in ("beta1_power", "beta2_power")}
    for weight in ("W1", "Wconv1", "b1", "bconv1"):
        expected |= {
            f"{weight}/Adam": (MOMENTS[0], weight),
            f"{weight}/Adam_1": (MOMENTS[1], weight),
        }
    assert (document["optimizer"], document["step"]) == ("adam", None)
    assert roles(document["state"]) == expected
    assert values(document).keys() == {"learning_rate", "beta1", "beta2", "epsilon"}
    assert values(document)["beta2"] == np.float32(0.999)
    assert_holds(
        server, path, document, {k: v for k, v in checkpoint(folder).items() if k in expected}
    )


@needs_data
def test_tf1_momentum(server):
    folder = MLNET / "mnist_conv_model"
    path, document = look(server, packed(folder))
    state = {key: value for key, value in checkpoint(folder).items() if "/" in key}
    assert document["optimizer"] == "sgd"
    assert roles(document["state"]) == {key: ("momentum", key.partition("/")[0]) for key in state}
    assert_holds(server, path, document, state)


@needs_data
def test_tf1_names_suffice_once_the_training_ops_are_gone(server, tmp_path):
    saved = checkpoint(unpacked("tf1_savedmodel", tmp_path))
    with tf.Graph().as_default() as graph:
        for name, value in saved.items():
            tf.constant(value, name=name)
    path, document = look(server, graph.as_graph_def())
    assert (document["optimizer"], document["step"]) == ("adam", 3)
    assert roles(document["state"])["fc/w/Adam_1"] == ("second_moment", "fc/w")
    assert_holds(server, path, document, {k: v for k, v in saved.items() if k[-2:] != "/w"})


@needs_data
def test_missing_variables_are_noted_and_hide_no_error(server, tmp_path):
    next(unpacked("tf1_savedmodel", tmp_path).glob("variables/*.index")).write_bytes(b"broken")
    path, document = inspect(server, packed(tmp_path), ends="failed")
    assert "cannot be read" in document["notes"][0]
    assert str(server.data_dir) not in document["notes"][0]
    assert "optimizer" not in server.http.get(f"{path}/status").json()["error"]["error"]


@needs_data
def test_tf2_slots_under_a_loss_scale(server):
    folder = CORPUS / "tf-keras/lso_savedmodel_tf2.2"
    path, document = look(server, packed(folder))
    assert (document["optimizer"], document["step"]) == ("sgd", 1)
    rate = float(np.float32(0.1))
    expected = {"learning_rate": rate, "momentum": rate, "decay": 0, "loss_scale": 32768}
    assert values(document).items() >= expected.items()
    assert slots(server, path, document) == {
        ("momentum", f"sequential/dense/{key.split('/')[1]}"): value.tobytes()
        for key, value in checkpoint(folder).items()
        if ".OPTIMIZER_SLOT" in key
    }


@needs_data
@pytest.mark.parametrize(
    ("case", "first", "weights", "step"),
    [
        ("tf2_module_adam", 2, ["w"], 3),
        ("k2saved_mlp", 1, ["hidden/kernel", "hidden/bias", "probs/kernel", "probs/bias"], 4),
        ("ksaved_mlp_adam", 2, ["hidden/kernel", "hidden/bias", "probs/kernel", "probs/bias"], 4),
    ],
)
def test_tf2_numbered_variables(server, tmp_path, case, first, weights, step):
    saved = checkpoint(unpacked(case, tmp_path))
    path, document = look(server, packed(tmp_path))
    assert (document["optimizer"], document["step"]) == ("adam", step)
    assert values(document)["learning_rate"] == np.float32(0.01)
    assert slots(server, path, document) == {
        role: saved[f"optimizer/_variables/{number}/.ATTRIBUTES/VARIABLE_VALUE"].tobytes()
        for number, role in enumerate(((k, w) for w in weights for k in MOMENTS), first)
    }


def test_tf2_with_no_telling_names(server, tmp_path):
    module = tf.Module()
    module.a, module.b = tf.Variable([1.0, 2.0]), tf.Variable([3.0, 4.0])
    module.optimizer = keras.optimizers.RMSprop(momentum=0.5, name="mine")
    module.optimizer.apply([module.a * 1, module.b * 1], [module.a, module.b])
    tf.saved_model.save(module, tmp_path)
    _, document = look(server, packed(tmp_path))
    assert (document["optimizer"], document["step"]) == ("unknown", 1)
    assert sorted(roles(document["state"][1:]).values()) == [("unknown", w) for w in "aabb"]


@needs_data
@pytest.mark.parametrize(
    ("file", "spelling"),
    [
        (CASES / "h5_lstm/model.h5", "adam_2/{flat}_{word}"),
        (CASES / "k2h5_lstm/model.h5", "Adam/{weight}/{letter}:0"),
        (CASES / "k2h5_mlp/model.h5", "Adam/{letter}/{weight}:0"),
        (
            CORPUS / "hand-gesture/point_history_classifier/point_history_classifier.hdf5",
            "Adam/{weight}/{letter}:0",
        ),
    ],
    ids=["keras3", "legacy", "keras2", "hand-gesture"],
)
def test_h5(server, file, spelling):
    with h5py.File(file) as content:
        group = content["optimizer_weights"]
        names = np.array(group.attrs["weight_names"], str)
        state = {name: group[name][()] for name in names if "learning_rate" not in name}
        layers = content["model_weights"].values()
        weights = [name for layer in layers for name in np.array(layer.attrs["weight_names"], str)]
    expected = {names[0]: ("step", None)}
    for weight in (name.removesuffix(":0") for name in weights):
        for kind, letter, word in zip(MOMENTS, "mv", ("momentum", "velocity"), strict=True):
            flat = weight.replace("/", "_")
            expected[spelling.format(weight=weight, flat=flat, letter=letter, word=word)] = (
                kind,
                weight,
            )
    path, document = look(server, file.read_bytes())
    assert (document["optimizer"], document["step"]) == ("adam", state[names[0]])
    assert values(document)["beta1"] == pytest.approx(0.9)
    assert roles(document["state"]) == expected
    assert_holds(server, path, document, state)


@needs_data
def test_an_export_holds_none(server):
    _, document = look(server, (CASES / "kexport_mlp/model.zip").read_bytes())
    assert (document["optimizer"], document["state"], document["notes"]) == (None, [], [])


@needs_data
def test_keras_archive(server):
    file = CASES / "keras_attention/model.keras"
    model = keras.models.load_model(file)
    path, document = inspect(server, file.read_bytes())
    assert (document["optimizer"], document["step"], document["notes"]) == ("adam", 4, [])
    weights = [weight.path for weight in model.trainable_variables]
    assert slots(server, path, document) == moments(model.optimizer, weights)
    report = server.http.get(f"{path}/status").json()["report"]
    assert report["training_bytes_dropped"] == document["state_bytes"] > 0


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
def test_keras_archive_with_a_frozen_layer_and_a_schedule(server, tmp_path, library):
    schedule = library.optimizers.schedules.ExponentialDecay(0.1, 5, 0.5)
    model = trained(library.optimizers.Adam(schedule, amsgrad=True, use_ema=True), library)
    model.save(tmp_path / "m.keras")
    path, document = look(server, (tmp_path / "m.keras").read_bytes())
    assert (document["step"], values(document)["learning_rate"]) == (2, "ExponentialDecay")
    found = slots(server, path, document)
    expected = moments(model.optimizer, ["z/kernel", "z/bias", "b/kernel", "b/bias"])
    assert found.items() >= expected.items()
    assert {kind for kind, _ in found} == {*MOMENTS, "max_second_moment", "weight_average"}


def test_keras_slots_that_no_longer_fit_are_tied_to_nothing(server, tmp_path):
    model = trained(keras.optimizers.Adam())
    model.get_layer("z").trainable = False
    model.save(tmp_path / "m.keras")
    _, document = look(server, (tmp_path / "m.keras").read_bytes())
    assert [*roles(document["state"]).values()] == [(kind, None) for kind in ("step", *MOMENTS * 4)]
    assert "trainable now" in document["notes"][0]
