"""Keras's own files. `.h5` names the optimizer's variables; `.keras` only numbers them."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from tensorkiln.errors import InvalidModel
from tensorkiln.formats.original import Context, Found
from tensorkiln.formats.tensorflow.read import siblings
from tensorkiln.formats.tensorflow.read.keras import hdf5_attribute, keras_config
from tensorkiln.formats.tensorflow.state import numbered
from tensorkiln.formats.tensorflow.state.naming import Labelled, describe
from tensorkiln.formats.tensorflow.state.variables import Variable
from tensorkiln.tensors import DTYPES, Array
from tensorkiln.training.findings import Findings


def read_h5(found: Found) -> list[Findings]:
    training = json.loads(hdf5_attribute(found, "training_config") or "{}")
    config = training.get("optimizer_config")
    datasets = _datasets(found.path)
    variables = [
        Labelled(Variable(label, variable.shape, variable.read), label)
        for name, variable in datasets.items()
        if (label := name.removeprefix("optimizer_weights/")) != name
    ]
    # model_weights/LAYER/WEIGHT
    weights = [
        name.split("/", 2)[-1].removesuffix(":0")
        for name in datasets
        if name.startswith("model_weights/")
    ]
    return [describe(variables, weights, config)] if variables or config else []


def read_archive(found: Found, context: Context) -> list[Findings]:
    config = (keras_config(found).get("compile_config") or {}).get("optimizer")
    if not config:
        return []
    if isinstance(config, str):
        config = {"class_name": config, "config": {}}
    files = siblings(found)
    if "model.weights.h5" not in files:
        raise InvalidModel("the weights are not in HDF5; save the model with the default format")
    by_number = {
        int(match[1]): variable
        for name, variable in _datasets(files["model.weights.h5"]).items()
        if (match := re.fullmatch(r"optimizer/vars/(\d+)", name))
    }
    variables = [by_number[number] for number in sorted(by_number)]
    return [numbered.name(variables, config, found, context)]


def _datasets(path: Path) -> dict[str, Variable]:
    found = {}

    def note(name: str, entry: Any) -> None:
        if isinstance(entry, h5py.Dataset):
            found[name] = Variable(name, entry.shape, partial(_values, path, name))

    # This follows no link, so it stays within the file.
    with h5py.File(path) as file:
        file.visititems(note)
    return found


def _values(path: Path, name: str) -> Array:
    with h5py.File(path) as file:
        dataset = file[name]
        if dataset.external or dataset.is_virtual:
            raise InvalidModel("it keeps its data in another file")
        array = np.asarray(dataset[()])
        return array.view(DTYPES["BF16"]) if dataset.attrs.get("dtype") == "bfloat16" else array
