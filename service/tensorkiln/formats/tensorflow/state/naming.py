"""What the names of a Keras optimizer's variables say, in each of their spellings."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tensorkiln.formats.tensorflow.state.variables import Variable
from tensorkiln.training.document import UNKNOWN
from tensorkiln.training.findings import Findings, Setting
from tensorkiln.training.vocabulary import OPTIMIZERS, SLOT_WORDS, setting_kind, slot_kind

_GRADIENTS = "gradient_accumulator"
_WORDS = sorted({_GRADIENTS, *SLOT_WORDS}, key=lambda word: (-len(word), word))
_SETTINGS = {"learning_rate", "decay", "momentum", "beta1", "beta2", "rho", "loss_scale"}
_SETTINGS |= {"learning_rate_power", "l1_regularization_strength", "l2_regularization_strength"}
# The wrapper for mixed precision has a step and a rate of its own, and uses neither.
_UNUSED = re.compile(r"loss_scale_optimizer(_\d+)?/(iteration|learning_rate)")


@dataclass(frozen=True)
class Labelled:
    variable: Variable
    label: str
    """The name that the optimizer gave it."""
    # Where the file states these, they need not be read from the label.
    weight: str | None = None
    word: str | None = None


def describe(
    variables: list[Labelled], weights: Iterable[str], config: Mapping[str, Any] | None
) -> Findings:
    """`config` is the serialized optimizer, where the file has it."""
    if config:
        wrapped = config["config"].get("inner_optimizer") or config["config"].get("optimizer")
        config = wrapped or config
    if config:
        findings = Findings(str(config["class_name"]).rpartition(">")[2].lower())
    else:
        findings = Findings(_optimizer_of(each.label for each in variables))
    names = _Names(weights)
    for each in variables:
        variable, label = each.variable, each.label.removesuffix(":0")
        word, weight = names.split(label)
        word, weight = each.word or word, each.weight or weight
        if _UNUSED.fullmatch(label):
            findings.state.append(variable.as_slot(UNKNOWN))
        elif weight is None and variable.shape == ():
            if setting_kind(word) in _SETTINGS:
                findings.settings.append(variable.as_setting(setting_kind(word)))
            else:
                findings.state.append(variable.as_slot(slot_kind(word)))
        elif word == _GRADIENTS:
            findings.accumulators.append(variable.as_slot("gradient", weight))
        else:
            findings.state.append(variable.as_slot(slot_kind(word, findings.optimizer), weight))
    stored = {setting.kind for setting in findings.settings}
    for key, value in config["config"].items() if config else ():
        if key != "name" and value is not None and setting_kind(key) not in stored:
            # A schedule stands where a number would.
            value = value.get("class_name") if isinstance(value, dict) else value
            findings.settings.append(Setting(key, setting_kind(key), value))
    return findings


def _optimizer_of(labels: Iterable[str]) -> str | None:
    """By default an optimizer's variables lie in a scope that is named after its class."""
    scopes = {re.sub(r"_\d+$|_", "", label.partition("/")[0]).lower() for label in labels}
    known = scopes & OPTIMIZERS
    return known.pop() if len(known) == 1 else None


class _Names:
    def __init__(self, weights: Iterable[str]) -> None:
        self._weights: Collection[str] = set(weights)
        self._flat: dict[str, str | None] = {}
        for weight in self._weights:
            flat = weight.replace("/", "_")
            # A tf.Variable's name ends in ":0", which Keras 3 turns into "_0".
            for spelling in (f"{flat}_0", flat):
                self._flat[spelling] = None if spelling in self._flat else weight

    def split(self, label: str) -> tuple[str, str | None]:
        """The slot's word and its weight. Any scopes may come before these."""
        *scopes, last = parts = label.split("/")
        for start in range(len(parts)):
            # Adam/dense/kernel/m
            if (weight := "/".join(scopes[start:])) in self._weights:
                return last, weight
            # Adam/m/dense/kernel
            if (weight := "/".join(parts[start + 1 :])) in self._weights:
                return parts[start], weight
        # adam/dense_kernel_momentum
        splits = [(w, last.removesuffix(f"_{w}")) for w in _WORDS if last.endswith(f"_{w}")]
        splits += [(last[at.end() :], last[: at.start()]) for at in re.finditer("_", last)][::-1]
        for word, flat in splits:
            if flat in self._flat:
                return word, self._flat[flat]
        return next((word for word, _ in splits if word in _WORDS), last), None
