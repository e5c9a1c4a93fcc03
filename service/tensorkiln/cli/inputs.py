"""Reads a model's inputs from a command line."""

import io
import json
import math
import os
import re
import sys
import zipfile
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.client import Client
from tensorkiln.client.tensors import inputs_of
from tensorkiln.errors import InvalidRequest, listing

_NUMPY_MARKS = (b"\x93NUMPY", b"PK\x03\x04")


def add_inputs(parser: ArgumentParser) -> None:
    # argparse knows -5 for a number, but would take -1e3 for a flag.
    parser._negative_number_matcher = re.compile(r"-(\.?\d|Infinity)")
    parser.add_argument(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="NAME=FILE.npy or NAME=JSON; a .npy, .npz or .json file; or - for JSON on standard "
        "input (default: the model's own example)",
    )


def read_inputs(client: Client, flags: Namespace) -> Any:
    """As `Client.infer` takes them."""
    if not flags.inputs:
        return client.example(*flags.model)
    named: dict[str, Any] = {}
    for item in flags.inputs:
        value = _read_item(item)
        if not isinstance(value, dict):
            if len(flags.inputs) > 1:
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
    if text == "-":
        return _from_file(sys.stdin.buffer.read(), "standard input")
    try:
        # First, since a file named 5 must not stand in for the number.
        return _from_json(text, "the argument")
    except InvalidRequest:
        if _is_file(path := text.removeprefix("@")):
            return _from_file(Path(path).read_bytes(), path)
        if text.startswith(("{", "[")):
            raise
    raise InvalidRequest(
        f'{text[:80]!r} is neither a file nor JSON; text goes in quotes, as in ["hello"]'
    )


def _from_file(content: bytes, source: str) -> Any:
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
