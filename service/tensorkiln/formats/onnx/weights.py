"""Moves a model's weights into one file of our own naming.

What is left of the model is small enough to copy and infer freely, however large the upload, and
no path that a user wrote is ever opened.
"""

import math
import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import onnx

from tensorkiln.documents import MODEL_FILE, WEIGHTS_FILE
from tensorkiln.errors import InvalidModel, UnsafeModel, listing
from tensorkiln.formats.onnx.walk import all_tensors
from tensorkiln.formats.unpack import Upload
from tensorkiln.formats.unrecognized import identify
from tensorkiln.tensors import Array

# Shape inference reads the values of small tensors, so those stay in the graph.
_SMALL = 4096
_ALIGNMENT = 64
_CHUNK = 1 << 24
_FITS_ONE_FILE = 2**31 - 2**26


def gather(model: onnx.ModelProto, model_name: str, upload: Upload, folder: Path) -> None:
    with (folder / WEIGHTS_FILE).open("wb") as weights:
        for tensor in all_tensors(model):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                _take_external(tensor, model_name, upload, weights)
            elif math.prod(tensor.dims) > _SMALL and tensor.HasField("raw_data"):
                start = _align(weights)
                _point_at(tensor, start, weights.write(tensor.raw_data))


def values_of(tensor: onnx.TensorProto, model_name: str, upload: Upload) -> Array:
    """Read one tensor of a model that has not been gathered, and leave it as it is."""
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        path, offset, length = _extent(tensor, model_name, upload)
        tensor = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        with path.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError):
        raise InvalidModel(f"tensor {tensor.name!r} has no data of its type and shape") from None


def save(model: onnx.ModelProto, source: Path, folder: Path) -> None:
    """Write a model whose weights were gathered in `source`, as a single file where that fits."""
    weights = source / WEIGHTS_FILE
    whole = onnx.ModelProto()
    whole.CopyFrom(model)
    external = _external(all_tensors(whole))
    lengths = [int(_place(each)["length"]) for each in external]
    if sum(lengths) + model.ByteSize() < _FITS_ONE_FILE:
        _read_back(external, weights)
    else:
        if weights.stat().st_size > sum(lengths) + _ALIGNMENT * len(lengths):
            # Some were dropped after they were gathered, as optimizer state is.
            gather(whole, MODEL_FILE, {WEIGHTS_FILE: weights}, folder)
        else:
            weights.rename(folder / WEIGHTS_FILE)
        _read_back(_in_bodies(whole), folder / WEIGHTS_FILE)
    (folder / MODEL_FILE).write_bytes(whole.SerializeToString())


def inline_bodies(folder: Path) -> None:
    """Put the weights of a saved model's control-flow bodies back into its graph.

    For those alone ONNX refuses a file with several hard links, and the server loads by one.
    """
    model = onnx.load(folder / MODEL_FILE, load_external_data=False)
    if _read_back(_in_bodies(model), folder / WEIGHTS_FILE):
        (folder / MODEL_FILE).write_bytes(model.SerializeToString())


def _in_bodies(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return (tensor for node in model.graph.node for tensor in all_tensors(node))


def _external(tensors: Iterable[onnx.TensorProto]) -> list[onnx.TensorProto]:
    return [each for each in tensors if each.data_location == onnx.TensorProto.EXTERNAL]


def _place(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _read_back(tensors: Iterable[onnx.TensorProto], weights: Path) -> bool:
    external = _external(tensors)
    for tensor in external:
        place = _place(tensor)
        with weights.open("rb") as file:
            file.seek(int(place["offset"]))
            _inline(tensor, file.read(int(place["length"])))
    return bool(external)


def _take_external(
    tensor: onnx.TensorProto, model_name: str, upload: Upload, weights: BinaryIO
) -> None:
    path, offset, length = _extent(tensor, model_name, upload)
    with path.open("rb") as file:
        file.seek(offset)
        if length <= _SMALL:
            _inline(tensor, file.read(length))
        else:
            _point_at(tensor, _align(weights), length)
            for done in range(0, length, _CHUNK):
                weights.write(file.read(min(_CHUNK, length - done)))


def _extent(tensor: onnx.TensorProto, model_name: str, upload: Upload) -> tuple[Path, int, int]:
    """The file, offset and length of an external tensor's data."""
    place = _place(tensor)
    location = place.get("location", "")
    path = _locate(tensor.name, location, model_name, upload)
    size = path.stat().st_size
    try:
        offset = int(place.get("offset", 0))
        length = int(place.get("length", size - offset))
    except ValueError as error:
        raise InvalidModel(f"tensor {tensor.name!r} has a bad offset or length: {error}") from None
    if not 0 <= offset <= offset + length <= size:
        what = identify(path) or "cut short, or from another export"
        raise InvalidModel(
            f"tensor {tensor.name!r} needs bytes {offset} to {offset + length} of {location!r}, "
            f"which has {size}: that file is {what}"
        )
    return path, offset, length


def _locate(tensor: str, location: str, model_name: str, upload: Upload) -> Path:
    relative = location.replace("\\", "/")
    wanted = posixpath.normpath(posixpath.join(posixpath.dirname(model_name), relative))
    if relative.startswith("/") or relative[1:2] == ":" or wanted.split("/")[0] == "..":
        raise UnsafeModel(
            f"tensor {tensor!r} keeps its data at {location!r}, outside the upload; save the "
            "model with its external data beside it"
        )
    if wanted in upload:
        return upload[wanted]
    # Multipart uploads carry bare file names.
    if (bare := posixpath.basename(wanted)) in upload:
        return upload[bare]
    others = [name for name in upload if name != model_name]
    raise InvalidModel(
        f"tensor {tensor!r} keeps its data in {location!r}, which was not uploaded (other files: "
        f"{listing(others)}); send it as another 'model' part, or both files in one archive"
    )


def _align(weights: BinaryIO) -> int:
    weights.write(bytes(-weights.tell() % _ALIGNMENT))
    return weights.tell()


def _inline(tensor: onnx.TensorProto, data: bytes) -> None:
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    tensor.raw_data = data


def _point_at(tensor: onnx.TensorProto, offset: int, length: int) -> None:
    tensor.ClearField("external_data")
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", WEIGHTS_FILE), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
