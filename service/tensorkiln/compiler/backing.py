"""Puts the first proven engine behind one that cannot be trusted with every input."""

from pathlib import Path

import numpy as np
import onnx

from tensorkiln.compiler.trials.compare import LIMIT
from tensorkiln.compiler.workshop import Built, Workshop
from tensorkiln.documents import MODEL_FILE, WEIGHTS_FILE, EngineInfo
from tensorkiln.formats.onnx import walk
from tensorkiln.runtimes import backed

# A new shape is checked on whatever values come with it, and is to fail only for a real fault.
_LENIENCE = 3


def back(workshop: Workshop, quick: Built, plain: Path) -> EngineInfo:
    model = onnx.load(plain / MODEL_FILE, load_external_data=False)
    for tensor in walk.all_tensors(model):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = backed.WEIGHTS_FILE
    (quick.folder / backed.MODEL_FILE).write_bytes(model.SerializeToString())
    if (plain / WEIGHTS_FILE).exists():
        (plain / WEIGHTS_FILE).rename(quick.folder / backed.WEIGHTS_FILE)

    limit = workshop.task.options.tolerance if quick.design.lowered_to else None
    ranges = _ranges_of_samples(workshop) if quick.design.lowered_to == "int8" else {}
    changes = {"backed_to": _LENIENCE * (limit or LIMIT), "input_ranges": ranges}
    return quick.info.model_copy(update=changes)


def _ranges_of_samples(workshop: Workshop) -> dict[str, tuple[float, float]]:
    ranges = {}
    for spec in workshop.trials.signature.required:
        if spec.dtype.kind == "f":
            arrays = [case.inputs[spec.name] for case in workshop.trials.real]
            finite = [array[np.isfinite(array)] for array in arrays]
            low = min(values.min(initial=0) for values in finite)
            ranges[spec.name] = float(low), float(max(values.max(initial=0) for values in finite))
    return ranges
