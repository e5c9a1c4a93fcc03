"""What a Triton configuration asks for, in this server's terms."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tensorkiln.documents import Options
from tensorkiln.errors import InvalidModel
from tensorkiln.facade import Facade, Port
from tensorkiln.repository import pbtxt
from tensorkiln.repository.model_config import ModelConfig, Tensor, read_settings
from tensorkiln.tensors import DTYPES, FREE

CONFIG_FILE = "config.pbtxt"

_MOST_TEXT_BYTES = 16 << 20
_DATATYPES = {f"TYPE_{name}": name for name in DTYPES if name != "BYTES"} | {"TYPE_STRING": "BYTES"}
_SIGNATURE = "TF_SIGNATURE_DEF"
# By platform or backend, the files that Triton looks for in a version's folder.
_FILE_NAMES = {
    "onnxruntime": ["model.onnx"],
    "onnxruntime_onnx": ["model.onnx"],
    "openvino": ["model.onnx", "model.saved_model", "model.tflite"],
    "pytorch": ["model.pt"],
    "pytorch_libtorch": ["model.pt"],
    "tensorflow": ["model.savedmodel", "model.graphdef"],
    "tensorflow_graphdef": ["model.graphdef"],
    "tensorflow_savedmodel": ["model.savedmodel"],
    "": ["model.onnx", "model.savedmodel", "model.graphdef", "model.pt"],
}


class Config:
    """Making one raises `InvalidModel` where the model cannot be served as it asks."""

    def __init__(self, folder: Path, document: dict[str, Any] | None = None) -> None:
        """Read `document`, or else the folder's config.pbtxt. Label files lie in the folder."""
        self._folder = folder
        self.notes: list[str] = []
        try:
            if document is None and (folder / CONFIG_FILE).exists():
                document = pbtxt.parse(_read_text(folder / CONFIG_FILE))
            self._settings = settings = read_settings(document or {})
            _check_servable(settings)
            inputs, outputs = self._ports(settings.input), self._ports(settings.output)
        except InvalidModel as error:
            raise InvalidModel(f"{CONFIG_FILE}: {error}") from None
        self.facade = None
        if inputs or outputs or settings.max_batch_size:
            self.facade = Facade(
                inputs=inputs, outputs=outputs, max_batch_size=settings.max_batch_size
            )
        if ignored := dict.fromkeys(self._ignored()):
            self.notes.append(f"{CONFIG_FILE}: these have no effect: {', '.join(ignored)[:2000]}")

    @property
    def file_names(self) -> list[str]:
        """What the model is called in a version's folder; the first that exists."""
        settings = self._settings
        if settings.default_model_filename:
            return [settings.default_model_filename]
        return _FILE_NAMES[settings.platform or settings.backend]

    @property
    def names_its_file(self) -> bool:
        return bool(self._settings.default_model_filename)

    @property
    def most_versions(self) -> int | None:
        latest = self._settings.version_policy.latest
        return latest.num_versions if latest else None

    def admits(self, number: int) -> bool:
        specific = self._settings.version_policy.specific
        return specific is None or number in specific.versions

    def options(self, file_name: str) -> Options:
        """TorchScript and GraphDef files leave unsaid what the configuration has to state."""
        settings, facade = self._settings, self.facade or Facade()
        chosen: dict[str, Any] = {}
        kind = settings.platform or settings.backend
        is_script = kind.startswith("pytorch") or file_name.endswith(".pt")
        is_graph = kind == "tensorflow_graphdef" or file_name.endswith(".graphdef")
        if is_script or is_graph:
            stated = [_stated(port) for port in facade.inputs]
            chosen["input"] = stated if all(stated) else []
            chosen["by_position"] = is_script and bool(chosen["input"])
        if is_graph:
            chosen["output"] = [port.name for port in facade.outputs]
        if {group.kind for group in settings.instance_group} == {"KIND_CPU"}:
            chosen["device"] = "cpu"
        for parameter in settings.parameters:
            if parameter.key == _SIGNATURE:
                chosen["signature"] = parameter.value.string_value
        try:
            return Options(**chosen)
        except ValidationError as error:
            raise InvalidModel(f"{CONFIG_FILE}: {error.errors()[0]['msg']}") from None

    def _ports(self, tensors: list[Tensor]) -> tuple[Port, ...]:
        ports: dict[str, Port] = {}
        for tensor in tensors:
            if tensor.name in ports:
                raise InvalidModel(f"the tensor {tensor.name!r} is listed twice")
            _check_tensor(tensor)
            batch = (FREE,) if self._settings.max_batch_size else ()
            ports[tensor.name] = Port(
                name=tensor.name,
                datatype=_DATATYPES.get(tensor.data_type or ""),
                shape=(*batch, *tensor.dims) if tensor.dims else None,
                reshape=(*batch, *tensor.reshape.shape) if tensor.reshape else None,
                labels=self._labels(tensor.label_filename) if tensor.label_filename else None,
            )
        return tuple(ports.values())

    def _labels(self, file_name: str) -> tuple[str, ...] | None:
        try:
            text = _read_text(inside(self._folder, file_name))
        except InvalidModel as error:
            self.notes.append(f"{CONFIG_FILE}: the labels of {file_name!r} are left out: {error}")
            return None
        if not (text := text.rstrip("\n")):
            self.notes.append(f"{CONFIG_FILE}: {file_name!r} holds no labels")
            return None
        # A space may be a label of its own, as in an alphabet.
        return tuple(line.rstrip() or line for line in text.split("\n"))

    def _ignored(self) -> Iterator[str]:
        settings = self._settings
        if settings.name not in ("", self._folder.name):
            yield "name (the folder's is used)"
        yield from settings.others()
        for side, tensors in (("input", settings.input), ("output", settings.output)):
            yield from (f"{side}.{key}" for tensor in tensors for key in tensor.others())
        yield from (f"dynamic_batching.{key}" for key in settings.dynamic_batching.others())
        yield from (f"version_policy.{key}" for key in settings.version_policy.others())
        kinds = {group.kind for group in settings.instance_group}
        if kinds - {"KIND_AUTO"} and kinds != {"KIND_CPU"}:
            yield "instance_group.kind (a GPU is used if there is one)"
        for group in settings.instance_group:
            yield from (f"instance_group.{key}" for key in group.others())
        yield from (
            f"parameters.{each.key}" for each in settings.parameters if each.key != _SIGNATURE
        )


def inside(folder: Path, name: str) -> Path:
    """A configuration may have come over the network, and names nothing outside its folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
        raise InvalidModel(f"{name[:200]!r} leads out of the model's folder")
    return folder / name


def _check_servable(settings: ModelConfig) -> None:
    """Served without these, the model would give other answers than its clients expect."""
    refused = {
        "sequence_batching": settings.sequence_batching is not None,
        "ensemble_scheduling": settings.ensemble_scheduling is not None,
        "model_transaction_policy.decoupled": settings.model_transaction_policy.decoupled,
        f"the platform {settings.platform[:80]!r}": settings.platform not in _FILE_NAMES,
        f"the backend {settings.backend[:80]!r}": settings.backend not in _FILE_NAMES,
    }
    for what, asked in refused.items():
        if asked:
            raise InvalidModel(f"{what} is not supported, so the model is not imported")


def _check_tensor(tensor: Tensor) -> None:
    if tensor.data_type not in (None, "TYPE_INVALID", *_DATATYPES):
        raise InvalidModel(f"{tensor.data_type!r} of {tensor.name!r} is not a data_type")
    reshape = tensor.reshape.shape if tensor.reshape else tensor.dims
    if any(not FREE <= size < 1 << 40 for size in (*tensor.dims, *reshape)):
        raise InvalidModel(f"a size of {tensor.name!r} is neither -1 nor a count")
    if tensor.reshape and (not tensor.dims or _volume(reshape) != _volume(tensor.dims)):
        raise InvalidModel(f"the dims {tensor.dims} of {tensor.name!r} do not reshape to {reshape}")


def _volume(shape: list[int]) -> tuple[int, int]:
    return shape.count(FREE), abs(math.prod(shape))


def _stated(port: Port) -> str | None:
    """As the option `input` has it."""
    shape = port.shape if port.reshape is None else port.reshape
    if shape is None or port.datatype is None:
        return None
    return f"{port.name}:{port.datatype}:{'x'.join(map(str, shape))}"


def _read_text(path: Path) -> str:
    try:
        if not path.is_file():
            raise InvalidModel("there is no such file")
        if path.stat().st_size > _MOST_TEXT_BYTES:
            raise InvalidModel(f"it is over {_MOST_TEXT_BYTES >> 20} MiB")
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidModel(f"it is not UTF-8 text, at byte {error.start}") from None
    except OSError as error:
        raise InvalidModel(f"it cannot be read: {error.strerror}") from None
