"""Lays out the files of an upload as one multipart body, without reading them."""

import io
import os
import secrets
import tarfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln.client.bodies import Body, File, Piece
from tensorkiln.errors import InvalidRequest
from tensorkiln.protocols.binary_tensors import to_bytes
from tensorkiln.tensors import Array

PathLike: TypeAlias = str | os.PathLike[str]
Source: TypeAlias = PathLike | bytes
Samples: TypeAlias = Source | Mapping[str, ArrayLike]

# What exporters add to the name of model.onnx for its external data.
_DATA_ENDINGS = ("_data", ".data")
_IN_FILE_NAME = str.maketrans({'"': '\\"', "\\": "\\\\", "\r": "%0D", "\n": "%0A"})


def pack(
    model: Source,
    external_data: PathLike | Iterable[PathLike],
    samples: Samples | None,
    checkpoint: Source | None,
) -> Body:
    data = [external_data] if isinstance(external_data, str | os.PathLike) else external_data
    paths = [Path(each) for each in data]
    if not isinstance(model, bytes):
        if Path(model).is_dir() and paths:
            raise InvalidRequest("external data goes with a file; a folder must hold its own")
        beside = (Path(os.fspath(model) + ending) for ending in _DATA_ENDINGS)
        paths = paths or [path for path in beside if path.is_file() and Path(model).is_file()]
    parts: list[tuple[str, Source | None]] = [("model", each) for each in (model, *paths)]
    parts += [("samples", npz_of(samples) if isinstance(samples, Mapping) else samples)]
    parts += [("checkpoint", checkpoint)]

    boundary = secrets.token_hex(16)
    pieces: list[Piece] = []
    for role, source in parts:
        if source is not None:
            name, content = (role, [source]) if isinstance(source, bytes) else _read(Path(source))
            disposition = f'form-data; name="{role}"; filename="{name.translate(_IN_FILE_NAME)}"'
            head = f"--{boundary}\r\ncontent-disposition: {disposition}\r\n\r\n"
            pieces += [head.encode(errors="replace"), *content, b"\r\n"]
    pieces.append(f"--{boundary}--\r\n".encode())
    return Body(pieces, {"content-type": f"multipart/form-data; boundary={boundary}"})


def _read(path: Path) -> tuple[str, list[Piece]]:
    if not path.is_dir():
        return path.name, [File.at(path)]
    if not (members := list(_tar(path))):
        raise InvalidRequest(f"the folder {path} holds no files")
    return f"{path.resolve().name}.tar", [*members, bytes(2 * tarfile.BLOCKSIZE)]


def _tar(folder: Path) -> Iterator[Piece]:
    """With no times or owners in it, so that the same files make no new version."""
    for path in _files_under(folder, set()):
        file, member = File.at(path), tarfile.TarInfo(path.relative_to(folder).as_posix())
        member.size = file.size
        yield from (member.tobuf(), file, bytes(-file.size % tarfile.BLOCKSIZE))


def _files_under(folder: Path, above: set[Path]) -> Iterator[Path]:
    """Links are followed, as caches are made of them. Hidden files, such as .env, stay behind."""
    if folder.resolve() in above:
        raise InvalidRequest(f"{folder} is a link to a folder that holds it")
    for path in sorted(folder.iterdir()):
        if not path.name.startswith("."):
            yield from _files_under(path, above | {folder.resolve()}) if path.is_dir() else [path]


def npz_of(arrays: Mapping[str, ArrayLike]) -> bytes:
    """`np.savez` would take a tensor named `file` for its own argument."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, value in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, storable(np.asarray(value)))
    return buffer.getvalue()


def storable(array: Array) -> Array:
    """NumPy's files hold neither objects, without pickle, nor bfloat16."""
    if array.dtype.kind == "O" and bytes in map(type, array.flat):
        strings = [to_bytes(each) for each in array.flat]
        if any(each.endswith(b"\0") for each in strings):
            raise InvalidRequest("NumPy's files cannot hold a string that ends in a zero byte")
        return np.array(strings).reshape(array.shape)
    stand_ins: dict[str, Any] = {"O": np.str_, "V": np.float32}
    return array.astype(stand_ins.get(array.dtype.kind, array.dtype), copy=False)
