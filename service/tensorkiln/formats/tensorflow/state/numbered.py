"""Names for the variables of an optimizer in a `.keras` file, which only numbers them."""

import re
from itertools import chain, repeat
from typing import Any

import numpy as np
import tensorflow as tf

from tensorkiln.errors import InvalidModel
from tensorkiln.formats.original import Context, Found
from tensorkiln.formats.tensorflow.read.keras import load_keras, path_of
from tensorkiln.formats.tensorflow.state.naming import Labelled, describe
from tensorkiln.formats.tensorflow.state.variables import Variable
from tensorkiln.training.findings import Findings
from tensorkiln.training.record import cause_of

_PLAIN_SLOTS = {"Adam": ("m", "v"), "AdamW": ("m", "v"), "SGD": ("momentum",)}
_MORE_SLOTS = ("amsgrad", "use_ema", "gradient_accumulation_steps")
_STAND_IN = "weight{}"


def name(variables: list[Variable], config: Any, found: Found, context: Context) -> Findings:
    findings = describe(_by_position(variables, config), [], config)
    if any(variable.shape for variable in variables):
        try:
            return describe(*_by_rebuilding(variables, config, found, context), config)
        except Exception as error:
            findings.notes.append(f"the slots cannot be tied to their weights: {cause_of(error)}")
    return findings


def _by_rebuilding(
    variables: list[Variable], config: Any, found: Found, context: Context
) -> tuple[list[Labelled], list[str]]:
    """Let Keras make the same optimizer again, for tiny stand-ins of the model's weights."""
    keras, model = load_keras(found, context.folder)
    weights = model.trainable_variables
    names = [_STAND_IN.format(index) for index in range(len(weights))]
    make = getattr(keras, "Variable", tf.Variable)
    optimizer = _optimizer(keras, config)
    optimizer.build(
        [
            make(np.zeros([1] * len(weight.shape), np.float32), name=name)
            for weight, name in zip(weights, names, strict=True)
        ]
    )
    mismatch = InvalidModel("they do not fit the weights that are trainable now")
    if len(optimizer.variables) != len(variables):
        raise mismatch
    labelled = []
    for variable, rebuilt in zip(variables, optimizer.variables, strict=True):
        label, owner = path_of(rebuilt), None
        if index := re.search(_STAND_IN.format(r"(\d+)"), label):
            weight = weights[int(index[1])]
            if len(rebuilt.shape) == len(weight.shape) and variable.shape != tuple(weight.shape):
                raise mismatch
            owner = path_of(weight)
        labelled.append(Labelled(variable, label, owner))
    return labelled, names


def _optimizer(keras: Any, config: Any) -> Any:
    """The config is not checked as the model's is, so only its plain numbers reach Keras."""
    options = config["config"]
    if inner := options.get("inner_optimizer"):
        return keras.mixed_precision.LossScaleOptimizer(_optimizer(keras, inner))
    kind: Any = getattr(keras.optimizers, config["class_name"], None)
    if keras.optimizers.Optimizer not in getattr(kind, "__mro__", ()):
        raise InvalidModel(f"{config['class_name']!r} is not one of Keras's own optimizers")
    plain = {key: value for key, value in options.items() if isinstance(value, int | float)}
    if "learning_rate" not in plain:
        # A schedule has no variable, whichever it is.
        plain["learning_rate"] = keras.optimizers.schedules.CosineDecay(1.0, 1)
    return kind.from_config(plain)


def _by_position(variables: list[Variable], config: Any) -> list[Labelled]:
    """The step, the rate unless it is a schedule, and then the slots of each weight in turn."""
    options = config["config"]
    labels: list[str] = []
    if "inner_optimizer" not in options:
        labels = ["iteration"]
        if [each.shape for each in variables[1:2]] == [()] and _is_rate(variables[1], options):
            labels.append("learning_rate")
        words = _PLAIN_SLOTS.get(config["class_name"], ())
        shapes = [each.shape for each in variables[len(labels) :]]
        if words and not any(map(options.get, _MORE_SLOTS)):
            firsts = shapes[:: len(words)]
            if shapes == [shape for shape in firsts for _ in words]:
                labels += words * len(firsts)
    return [*map(Labelled, variables, chain(labels, repeat("")))]


def _is_rate(variable: Variable, options: Any) -> bool:
    return variable.read is not None and variable.read().item() == options.get("learning_rate")
