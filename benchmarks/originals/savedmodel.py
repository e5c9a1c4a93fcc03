"""Keras's ResNet50 with random weights, and a small perceptron, as zipped SavedModels."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from benchmarks.originals import RESNET, SMALL, Images, main

IMAGE = [224, 224, 3]


def save(folder: Path) -> None:
    keras.utils.set_random_seed(0)
    layers = keras.Input([32]), keras.layers.Dense(64, "relu"), keras.layers.Dense(4)
    resnet = keras.applications.ResNet50(
        weights=None, input_tensor=keras.Input(IMAGE, name="x"), classifier_activation=None
    )
    for name, model in ((SMALL, keras.Sequential(list(layers))), (RESNET, resnet)):
        export = folder / f"{name}.savedmodel"
        model.export(export, verbose=False)
        Path(shutil.make_archive(str(export), "zip", export)).rename(folder / name)


def load(folder: Path) -> Callable[[Images], Any]:
    model = tf.saved_model.load(folder / f"{RESNET}.savedmodel")
    return lambda images: model.signatures["serving_default"](x=images)["output_0"].numpy()


if __name__ == "__main__":
    main(save, load, IMAGE)
