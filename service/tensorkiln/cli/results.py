"""Prints tensors, or saves them."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tensorkiln.cli import output
from tensorkiln.client.packing import npz_of, storable
from tensorkiln.errors import InvalidRequest, listing
from tensorkiln.protocols.json_tensors import to_json
from tensorkiln.tensors import DATATYPES, Array, Tensors


def deliver(tensors: Tensors, flags: Namespace, about: Mapping[str, str]) -> None:
    if flags.save:
        _save(tensors, Path(flags.save))
        output.saved(flags.save, flags.json)
    elif flags.json:
        described = [
            {
                "name": name,
                "datatype": _datatype(array),
                "shape": array.shape,
                "data": np.asarray(to_json(array), object).tolist(),
            }
            for name, array in tensors.items()
        ]
        output.dump({**about, "outputs": described})
    else:
        for name, array in tensors.items():
            output.say(output.styled(f"{name}  {_datatype(array)} {list(array.shape)}", "bold"))
            output.say(*np.array2string(array, 100, separator=", ").split("\n"))


def _save(tensors: Tensors, path: Path) -> None:
    if path.suffix.lower() == ".npz":
        path.write_bytes(npz_of(tensors))
    elif len(tensors) == 1:
        with path.open("wb") as file:
            np.save(file, storable(*tensors.values()))
    else:
        raise InvalidRequest(f"an .npy holds one tensor, not {listing(tensors)}; save as .npz")


def _datatype(array: Array) -> str:
    """Optimizer state may be of a type that the protocol lacks."""
    return DATATYPES.get(array.dtype, array.dtype.name)
