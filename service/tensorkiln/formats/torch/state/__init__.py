"""Reads the optimizers in a PyTorch checkpoint."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch

from tensorkiln.errors import InvalidModel
from tensorkiln.formats.original import Context, Found
from tensorkiln.formats.torch.read import read
from tensorkiln.formats.torch.state import checkpoint
from tensorkiln.tensors import Shape
from tensorkiln.training.document import UNKNOWN
from tensorkiln.training.findings import Findings, Setting, Slot
from tensorkiln.training.vocabulary import setting_kind, slot_kind

Weights: TypeAlias = dict[str, Shape]

# A checkpoint does not name its optimizer, but each has keys that those after it have not.
_KEYS = {
    "adamax": {"betas", "exp_inf"},
    "nadam": {"betas", "momentum_decay"},
    "adam": {"betas", "amsgrad"},
    "radam": {"betas", "decoupled_weight_decay", "differentiable"},
    "sgd": {"dampening", "nesterov"},
    "rmsprop": {"alpha", "centered"},
    "adagrad": {"lr_decay", "initial_accumulator_value"},
    "adadelta": {"rho", "acc_delta"},
    "adafactor": {"beta2_decay", "d"},
    "asgd": {"lambd", "t0"},
    "rprop": {"etas", "step_sizes"},
    "lbfgs": {"history_size", "max_eval"},
    "muon": {"ns_steps", "ns_coefficients"},
}
# These choose an implementation, and change no result.
_NOT_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


def read_state(found: Found, context: Context) -> list[Findings]:
    """Scripts and programs hold none: it comes in the `checkpoint` part."""
    return []


def read_checkpoint(path: Path, model: Found) -> list[Findings]:
    mappings = list(checkpoint.mappings_in(checkpoint.load(path)))
    optimizers = [(at, each) for at, each in mappings if {"state", "param_groups"} <= each.keys()]
    if not optimizers:
        raise InvalidModel(f"the 'checkpoint' part holds no optimizer state; {checkpoint.REMEDY}")
    slots = tuple(f"{at}state/" for at, _ in optimizers)
    others = [each for at, each in mappings if not at.startswith(slots)]
    weights = _model_weights(model) or _saved_weights(others)
    try:
        return [
            _findings(at, each["state"], each["param_groups"], weights) for at, each in optimizers
        ]
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        raise InvalidModel(
            "in the 'checkpoint' part, 'state' and 'param_groups' are not those of an optimizer; "
            + checkpoint.REMEDY
        ) from None


def _findings(at: str, state: Any, groups: Any, weights: Weights) -> Findings:
    stated = _stated_names(groups)
    names = stated or _matched_names(state, groups, weights)
    findings = Findings(_optimizer_of(state, groups))
    for index, group in enumerate(groups):
        only = names.get(group["params"][0]) if len(group["params"]) == 1 < len(groups) else None
        findings.settings += (
            Setting(f"{at}param_groups/{index}/{key}", kind, value, only)
            for key, kind, value in _settings(group)
        )
    for id_, slots in state.items():
        for key, value in slots.items():
            if isinstance(value, torch.Tensor | int | float):
                values = partial(checkpoint.array_of, value)
                kind = slot_kind(key)
                findings.state.append(Slot(f"{at}state/{id_}/{key}", kind, names.get(id_), values))
            elif value is not None:
                findings.notes.append(f"'{at}state/{id_}/{key}' is left out: it is not a tensor")
    if state.keys() - names.keys():
        findings.notes.append(
            "the checkpoint does not tell which weight each tensor belongs to; to have that "
            "recorded, build the optimizer from model.named_parameters()"
        )
    elif not stated and len({weights[name] for name in names.values()}) < len(names):
        findings.notes.append(
            "weights of one shape are told apart by position, which is right only if the optimizer "
            "got them in the model's order; to be sure, build it from model.named_parameters()"
        )
    return findings


def _optimizer_of(state: Any, groups: Any) -> str | None:
    keys = set().union(*groups, *state.values())
    name = next((name for name, own in _KEYS.items() if own <= keys), None)
    return "adamw" if name == "adam" and groups[0].get("decoupled_weight_decay") else name


def _settings(group: Any) -> Iterator[tuple[str, str, object]]:
    for key, value in group.items():
        if key == "betas":
            for index, beta in enumerate(value):
                yield f"betas/{index}", f"beta{index + 1}", _plain(beta)
        elif key not in _NOT_SETTINGS and value is not None:
            yield key, setting_kind(key), _plain(value)


def _plain(value: object) -> object:
    return checkpoint.array_of(value) if isinstance(value, torch.Tensor) else value


def _stated_names(groups: Any) -> dict[Any, str]:
    return {
        id_: name
        for group in groups
        # Distributed training uses the names as ids.
        for id_, name in zip(
            group["params"], group.get("param_names", group["params"]), strict=True
        )
        if isinstance(name, str)
    }


def _matched_names(state: Any, groups: Any, weights: Weights) -> dict[Any, str]:
    """Ids are only positions. They are tied to weights as far as order and shapes bear it out."""
    shapes = {
        id_: tuple(value.shape)
        for id_, slots in state.items()
        for key, value in slots.items()
        if slot_kind(key) not in ("step", UNKNOWN) and isinstance(value, torch.Tensor)
    }
    if len(groups) == 1 and len(groups[0]["params"]) == len(weights):
        in_order = dict(zip(groups[0]["params"], weights, strict=True))
        if all(weights.get(in_order.get(id_, "")) == shape for id_, shape in shapes.items()):
            return in_order
    counts = Counter(weights.values())
    # State that the weights have no room for is another model's.
    if Counter(shapes.values()) - counts:
        return {}
    unique = {shape: name for name, shape in weights.items() if counts[shape] == 1}
    return {id_: unique[shape] for id_, shape in shapes.items() if shape in unique}


def _model_weights(model: Found) -> Weights:
    # A model that does not load gets its own error from the stage after this one.
    with suppress(Exception):
        if model.family == "torch" and model.parsed != "ir":
            return {name: tuple(each.shape) for name, each in read(model).named_parameters()}
    return {}


def _saved_weights(mappings: list[Mapping[Any, Any]]) -> Weights:
    """Those of the checkpoint's `state_dict`, if it has just one."""
    candidates = [
        {name: tuple(value.shape) for name, value in each.items() if not name.endswith(_BUFFERS)}
        for each in mappings
        if each and all(isinstance(k, str) and isinstance(v, torch.Tensor) for k, v in each.items())
    ]
    return candidates[0] if candidates and all(c == candidates[0] for c in candidates) else {}
