"""Writes what the readers found as one document and one archive of tensors."""

import math
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from tensorkiln.errors import CompileError, CompileLimit, InvalidModel
from tensorkiln.tensors import DATATYPES, Array
from tensorkiln.training.document import (
    DOCUMENT_FILE,
    TENSORS_FILE,
    UNKNOWN,
    Hyperparameter,
    OptimizerState,
    StateTensor,
    Statistics,
    member_of,
)
from tensorkiln.training.findings import Findings, Setting, Slot
from tensorkiln.training.statistics import statistics_of

_MOST_NOTES = 20


def record(found: Sequence[Findings], folder: Path, room: int) -> OptimizerState:
    """Tensors are stored as long as they fit into `room` bytes."""
    document = OptimizerState(notes=[note for each in found for note in each.notes])
    if found := [each for each in found if not each.is_empty]:
        with zipfile.ZipFile(folder / TENSORS_FILE, "w") as archive:
            recorder = _Recorder(archive, document.notes, room)
            for each in found:
                document.state += map(recorder.tensor, each.state)
                document.accumulators += map(recorder.tensor, each.accumulators)
                document.hyperparameters += map(recorder.hyperparameter, each.settings)
        document.optimizer = "+".join(sorted({each.optimizer or UNKNOWN for each in found}))
    steps = (each.max for each in document.state if each.kind == "step" and each.max is not None)
    document.step = max(map(int, steps), default=None)
    document.state_bytes = sum(each.bytes for each in document.state)
    if (more := len(document.notes) - _MOST_NOTES) > 0:
        document.notes[_MOST_NOTES:] = [f"and {more} more"]
    (folder / DOCUMENT_FILE).write_text(document.model_dump_json())
    return document


def cause_of(error: Exception) -> str:
    """A library's own message may hold the server's paths, so only ours are passed on."""
    if isinstance(error, CompileError):
        return str(error)
    if isinstance(error, MemoryError):
        return "memory ran out; raise --compile-memory"
    return f"it is damaged, or laid out in a way that is not known here ({type(error).__name__})"


class _Recorder:
    def __init__(self, archive: zipfile.ZipFile, notes: list[str], room: int) -> None:
        self._archive = archive
        self._notes = notes
        self._room = room
        self._uses: dict[str, int] = {}

    def tensor(self, slot: Slot) -> StateTensor:
        name, datatype, shape = self._unique(slot.name), slot.datatype, slot.shape
        array, statistics = None, Statistics()
        try:
            if slot.read is not None:
                values = self._admit(np.asarray(slot.read()))
                array, statistics = values, statistics_of(values)
        except Exception as error:
            self._notes.append(f"the values of {name!r} cannot be read: {cause_of(error)}")
        if array is not None:
            self._store(name, array)
            datatype, shape = DATATYPES.get(array.dtype, array.dtype.name.upper()), array.shape
        return StateTensor(
            name=name,
            kind=slot.kind,
            parameter=slot.parameter,
            datatype=datatype,
            shape=shape,
            stored=array is not None,
            bytes=0 if array is None else array.nbytes,
            **dict(statistics),
        )

    def hyperparameter(self, setting: Setting) -> Hyperparameter:
        name, value = self._unique(setting.name), setting.value
        if isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
            with suppress(CompileError):
                self._store(name, self._admit(array))
            value = array.item() if array.size == 1 else f"a tensor of shape {list(array.shape)}"
        if not isinstance(value, int | float | None) or not math.isfinite(value or 0):
            value = str(value)
        return Hyperparameter(
            name=name, kind=setting.kind, parameter=setting.parameter, value=value
        )

    def _admit(self, array: Array) -> Array:
        if array.dtype.kind in "OSU":
            raise InvalidModel("it holds text, not numbers")
        if array.nbytes > self._room:
            raise CompileLimit("it is far larger than the upload that it came in")
        self._room -= array.nbytes
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))

    def _unique(self, name: str) -> str:
        """Frameworks let two variables have one name, and a download needs one each."""
        self._uses[name] = uses = self._uses.get(name, 0) + 1
        return name if uses == 1 else self._unique(f"{name}~{uses}")

    def _store(self, name: str, array: Array) -> None:
        # A bare ZipInfo has a fixed date, so equal state makes one blob.
        with self._archive.open(zipfile.ZipInfo(member_of(name)), "w", force_zip64=True) as member:
            np.save(member, array, allow_pickle=False)
