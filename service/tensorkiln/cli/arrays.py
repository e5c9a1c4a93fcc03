"""Reads tensors from a command line, and prints or saves them."""

import io
import json
import math
import os
import sys
import zipfile
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.cli import output
from tensorkiln.client import Client
from tensorkiln.client.packing import npz_of, storable
from tensorkiln.client.tensors import inputs_of
from tensorkiln.errors import InvalidRequest, listing
from tensorkiln.protocols.json_tensors import to_json
from tensorkiln.tensors import DATATYPES, Tensors

_NUMPY_MARKS = (b"\x93NUMPY", b"PK\x03\x04")


def gather(client: Client, flags: Namespace) -> Any:
    """The inputs that the arguments name, as `Client.infer` takes them."""
    if not flags.items:
        return client.example(*flags.model)
    named: dict[str, Any] = {}
    for item in flags.items:
        value = _read_item(item)
        if not isinstance(value, dict):
            if len(flags.items) > 1:
                raise InvalidRequest(f"{item[:80]!r} needs a name among several: NAME={item[:80]}")
            return value
        if repeated := named.keys() & value.keys():
            raise InvalidRequest(f"the input {listing(repeated)} is given twice")
        named |= value
    return named


def _read_item(item: str) -> Any:
    name, equals, text = item.partition("=")
    if equals and not item.startswith(("{", "[", '"')) and not _is_file(item):
        return {name: _read_value(text)}
    return _read_value(item)


def _is_file(text: str) -> bool:
    # Unlike Path.exists, this takes text that is too long for a file name.
    return os.path.exists(text)  # noqa: PTH110


def _read_value(text: str) -> Any:
    try:
        # A file named 5 must not stand in for the number.
        return _from_json(text, "the argument")
    except InvalidRequest:
        path = text.removeprefix("@")
        if text != "-" and not _is_file(path):
            if text.startswith(("{", "[")):
                raise
            raise InvalidRequest(
                f'{text[:80]!r} is neither a file nor JSON; text goes in quotes, as in ["hello"]'
            ) from None
    content = sys.stdin.buffer.read() if text == "-" else Path(path).read_bytes()
    source = "standard input" if text == "-" else path
    if not content.startswith(_NUMPY_MARKS):
        return _from_json(content, source)
    try:
        loaded = np.load(io.BytesIO(content))
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InvalidRequest(f"{source} cannot be read as NumPy's format: {error}") from None


def _from_json(text: str | bytes, source: str) -> Any:
    try:
        document = json.loads(text, parse_float=_finite)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{source} is not .npy, .npz or JSON: {error}") from None
    tensors = document.get("inputs") if isinstance(document, dict) else None
    if not (isinstance(tensors, list) and tensors and isinstance(tensors[0], dict)):
        return document
    try:
        return inputs_of(document)
    except ValueError as error:
        raise InvalidRequest(f"{source} is not an inference request: {error}") from None


def _finite(literal: str) -> float:
    if math.isinf(value := float(literal)):
        raise ValueError(f"{literal[:40]} is out of range")
    return value


def deliver(tensors: Tensors, flags: Namespace, about: Mapping[str, str]) -> None:
    if flags.save:
        _save(tensors, Path(flags.save))
        output.saved(flags.save, flags.json)
    elif flags.json:
        described = [
            {
                "name": name,
                "datatype": DATATYPES.get(array.dtype, array.dtype.name),
                "shape": array.shape,
                "data": np.asarray(to_json(array), object).tolist(),
            }
            for name, array in tensors.items()
        ]
        output.dump({**about, "outputs": described})
    else:
        for name, array in tensors.items():
            datatype = DATATYPES.get(array.dtype, array.dtype.name)
            output.say(output.styled(f"{name}  {datatype} {list(array.shape)}", "bold"))
            output.say(*np.array2string(array, 100, separator=", ").split("\n"))


def _save(tensors: Tensors, path: Path) -> None:
    if path.suffix.lower() == ".npz":
        path.write_bytes(npz_of(tensors))
    elif len(tensors) == 1:
        with path.open("wb") as file:
            np.save(file, storable(*tensors.values()))
    else:
        raise InvalidRequest(f"an .npy holds one tensor, not {listing(tensors)}; save as .npz")
