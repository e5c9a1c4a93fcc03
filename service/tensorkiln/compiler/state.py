"""Records the training optimizer's state that an upload holds."""

import logging
from pathlib import Path

from tensorkiln.formats.onnx import state as onnx_state
from tensorkiln.formats.original import Context, Found
from tensorkiln.training.document import TENSORS_FILE
from tensorkiln.training.findings import Findings
from tensorkiln.training.record import cause_of, record

log = logging.getLogger(__name__)

_READERS = {"onnx": onnx_state.read}


def record_state(found: Found, checkpoint: Path | None, context: Context, folder: Path) -> int:
    """Called before validation. Return the bytes of state that the engine will not carry."""
    try:
        own = _READERS[found.format](found, context) if found.format in _READERS else []
        document = record(own, folder)
    # Whether the model itself is sound is for the stages after this one to say.
    except Exception as error:
        log.exception("the optimizer state cannot be read")
        (folder / TENSORS_FILE).unlink(missing_ok=True)
        record([Findings(notes=[f"the model's state cannot be read: {cause_of(error)}"])], folder)
        return 0
    served = {name for each in own for name in each.served}
    tensors = (*document.state, *document.accumulators)
    return sum(tensor.bytes for tensor in tensors if tensor.name not in served)
