"""Puts the first proven engine behind one that cannot be trusted with every input."""

from pathlib import Path

import numpy as np
import onnx

from tensorkiln.compiler.trials.cases import Trials
from tensorkiln.compiler.trials.compare import LIMIT
from tensorkiln.compiler.workshop import Proven
from tensorkiln.documents import MODEL_FILE, WEIGHTS_FILE, EngineInfo
from tensorkiln.formats.onnx import walk
from tensorkiln.runtimes import backed

# A new shape is checked on whatever values come with it, and is to fail only for a real fault.
_LENIENCE = 3


def back(info: EngineInfo, quick: Proven, plain: Path, trials: Trials) -> EngineInfo:
    model = onnx.load(plain / MODEL_FILE, load_external_data=False)
    for tensor in walk.all_tensors(model):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = backed.WEIGHTS_FILE
    (quick.folder / backed.MODEL_FILE).write_bytes(model.SerializeToString())
    if (plain / WEIGHTS_FILE).exists():
        (plain / WEIGHTS_FILE).rename(quick.folder / backed.WEIGHTS_FILE)

    limit = quick.judgement.tolerance or LIMIT
    ranges = _ranges_of_samples(trials) if quick.design.lowered_to == "int8" else {}
    changes = {"backed_to": _LENIENCE * limit, "input_ranges": ranges}
    return info.model_copy(update=changes)


def _ranges_of_samples(trials: Trials) -> dict[str, tuple[float, float]]:
    ranges = {}
    for spec in trials.signature.required:
        if spec.dtype.kind == "f":
            arrays = [case.inputs[spec.name] for case in trials.real]
            finite = [array[np.isfinite(array)] for array in arrays]
            low = min(values.min(initial=0) for values in finite)
            ranges[spec.name] = float(low), float(max(values.max(initial=0) for values in finite))
    return ranges
