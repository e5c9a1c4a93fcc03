"""Refuses a Keras file that would run code or open other files, before Keras sees it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
from tensorflow.python.util.tf_export import get_symbol_from_name

from tensorkiln.errors import InvalidModel, UnsupportedOp
from tensorkiln.formats import refusals

_EXPORT = 'call model.export("folder") and upload that SavedModel as a zip'

_HOLDS_CODE = ("Lambda", "__lambda__", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")
_KERAS = r"(tf_|tensorflow\.(python\.)?)?keras(\.[\w.]+)?"
_PURE_FUNCTIONS = (
    r"builtins|(tf_)?keras(\.src)?\.(activations|ops|backend|losses|metrics)(\.[\w.]+)?"
    r"|tensorflow\.python\.ops\.(gen_)?(nn|math)\w*"
)


def check_config(config: dict[str, Any]) -> None:
    objects = list(_objects(config))
    for kind, module, settings in objects:
        name = settings.get("name")
        what = f"the {kind} layer {name!r}" if name else f"a {kind.strip('_')} in the config"
        culprits = [str(name)] if name else []
        if kind in _HOLDS_CODE or _calls_any_function(kind, module, settings):
            raise refusals.unsafe(what, "runs Python code", culprits, _EXPORT)
        if kind == "TFSMLayer" or isinstance(settings.get("vocabulary"), str):
            raise refusals.unsafe(what, "reads a file outside the model", culprits)
    for kind, module, settings in objects:
        if module and kind != "function" and not re.fullmatch(_KERAS, module):
            raise foreign(kind, settings.get("name"))


def foreign(kind: str, name: object = None) -> UnsupportedOp:
    return UnsupportedOp(
        f"the model uses {kind!r}, whose code is neither in Keras nor in the file; {_EXPORT}",
        [str(name)] if name else [],
    )


def check_weights(path: Path) -> None:
    def is_outside(name: str, link: Any) -> str | None:
        item = file[name] if isinstance(link, h5py.HardLink) else None
        stored_outside = isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)
        return name if stored_outside or isinstance(link, h5py.ExternalLink) else None

    try:
        with h5py.File(path) as file:
            outside = file.visititems_links(is_outside)
    except (OSError, KeyError, RuntimeError):
        raise InvalidModel("the model's weights are cut short or damaged; save it again") from None
    if outside:
        raise refusals.unsafe(f"the weight {outside!r}", "reads a file outside the model")


def _calls_any_function(kind: str, module: str, settings: dict[str, Any]) -> bool:
    if kind in ("TFOpLambda", "SlicingOpLambda"):
        # Keras 2 makes these layers only of functions that dispatch on its tensors.
        name = str(settings.get("function"))
        symbol = get_symbol_from_name(name) or get_symbol_from_name(name.removeprefix("compat.v1."))
        return symbol is not None and not hasattr(symbol, "_tf_fallback_dispatchers")
    return kind == "function" and not re.fullmatch(_PURE_FUNCTIONS, module or "builtins")


def _objects(config: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The class, module and settings of all that loading would build."""
    waiting: list[Any] = [config]
    while waiting:
        match value := waiting.pop():
            case list():
                waiting += reversed(value)
            case dict():
                if "class_name" in value:
                    settings = value.get("config")
                    settings = settings if isinstance(settings, dict) else {}
                    yield str(value["class_name"]), str(value.get("module") or ""), settings
                # The loss and the optimizer are never loaded.
                waiting += (each for key, each in value.items() if key != "compile_config")
