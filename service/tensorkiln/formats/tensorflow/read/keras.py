"""Reads a Keras model's config as data, and has the Keras that saved it load the model."""

import importlib
import json
import re
import shutil
from pathlib import Path
from typing import Any

import h5py
import tensorflow as tf

from tensorkiln.errors import CompileError, InvalidModel, UnknownFormat
from tensorkiln.formats import refusals
from tensorkiln.formats.original import Found
from tensorkiln.formats.tensorflow.read import keras_checks, siblings
from tensorkiln.formats.unpack import head_of, pack
from tensorkiln.runtimes.tensorflow.values import explain, first_cause

_MEMBERS = r"config\.json|metadata\.json|model\.weights\.(h5|npz)|assets(/(?!\.\.)[^/]+)+"
_UNKNOWN = (
    r"(?:Could not locate (?:class|function)|Unknown [a-z ]+:|function identifier:) '?([\w>.]+)"
)

_loaded: dict[Path, tuple[Any, Any]] = {}


def is_hdf5(found: Found) -> bool:
    """Whether a Keras model is one `.h5` file. Otherwise `siblings` has the rest of it."""
    return head_of(found.path).startswith(b"\x89HDF")


def keras_config(found: Found) -> dict[str, Any]:
    """The architecture: `class_name`, and `config` with the layers."""
    text = hdf5_attribute(found, "model_config") if is_hdf5(found) else found.path.read_bytes()
    if text is None:
        raise UnknownFormat(
            "the upload is an HDF5 file with no model in it, such as Keras's save_weights writes; "
            'load the weights into their model and upload the file from model.save("model.keras")'
        )
    try:
        config = json.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidModel(f"the Keras model's config is not JSON: {error}") from None
    if not isinstance(config, dict) or "class_name" not in config:
        raise InvalidModel("the Keras model's config names no class")
    return config


def hdf5_attribute(found: Found, name: str) -> Any:
    try:
        with h5py.File(found.path) as file:
            value = file.attrs.get(name)
    except OSError:
        raise InvalidModel(
            "the HDF5 file is cut short or damaged; download or save it again"
        ) from None
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def load_keras(found: Found, scratch: Path) -> tuple[Any, Any]:
    """The Keras that saved the model, and the model. Callers share it."""
    if found.path not in _loaded:
        keras_checks.check_config(keras_config(found))
        file, version = _restore_file(found, scratch)
        # Keras 3 misreads many of the files of Keras 2.
        keras = importlib.import_module("tf_keras" if version.startswith(("1.", "2.")) else "keras")
        # With a GPU in sight, Keras would trace recurrent layers to ops that only cuDNN has.
        tf.config.set_visible_devices([], "GPU")
        with refusals.diagnosed(diagnose):
            _loaded[found.path] = keras, keras.models.load_model(str(file), compile=False)
    return _loaded[found.path]


def path_of(variable: Any) -> str:
    """The full name of a variable, in Keras 2 or 3."""
    return str(getattr(variable, "path", variable.name)).removesuffix(":0")


def diagnose(error: Exception) -> CompileError:
    root = first_cause(error)
    if unknown := re.search(_UNKNOWN, str(root)):
        return keras_checks.foreign(unknown[1].rstrip("."))
    return InvalidModel(f"Keras cannot load the model: {explain(root)}")


def _restore_file(found: Found, scratch: Path) -> tuple[Path, str]:
    """The file under the kind of name that Keras goes by, and the version that wrote it."""
    if is_hdf5(found):
        keras_checks.check_weights(found.path)
        file = Path(shutil.copyfile(found.path, scratch / "model.h5"))
        return file, str(hdf5_attribute(found, "keras_version"))
    members = {n: path for n, path in siblings(found).items() if re.fullmatch(_MEMBERS, n)}
    if "model.weights.h5" in members:
        keras_checks.check_weights(members["model.weights.h5"])
    try:
        version = json.loads(members["metadata.json"].read_bytes())["keras_version"]
    except (KeyError, TypeError, ValueError):
        raise InvalidModel("the Keras file's metadata.json is missing or damaged") from None
    return pack(members, scratch / "model.keras"), str(version)
