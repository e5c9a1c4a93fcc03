"""Records the training optimizer's state that an upload holds."""

import logging
from pathlib import Path

from tensorkiln.formats import families
from tensorkiln.formats.original import Context, Found
from tensorkiln.training.document import TENSORS_FILE
from tensorkiln.training.findings import Findings
from tensorkiln.training.record import cause_of, record

log = logging.getLogger(__name__)

# A few bytes can stand for a huge tensor, by a fill value or a stride of zero.
_EXPANSION, _ALLOWANCE = 16, 1 << 28


def record_state(found: Found, checkpoint: Path | None, context: Context, folder: Path) -> int:
    """Called before validation. Return the bytes of state that the engine will not carry."""
    findings = _own_state(found, context)
    files = [*found.upload.values(), *filter(None, [checkpoint])]
    room = _ALLOWANCE + _EXPANSION * sum(path.stat().st_size for path in files)
    try:
        if checkpoint is not None:
            findings += families.read_checkpoint(checkpoint, found)
    finally:
        dropped = _record(findings, folder, room)
    return dropped


def _own_state(found: Found, context: Context) -> list[Findings]:
    try:
        return families.read_state(found, context)
    # Whether the model itself is sound is for the stages after this one to say.
    except Exception as error:
        return [_failure(error)]


def _record(findings: list[Findings], folder: Path, room: int) -> int:
    try:
        document = record(findings, folder, room)
    except Exception as error:
        (folder / TENSORS_FILE).unlink(missing_ok=True)
        document = record([_failure(error)], folder, room)
    served = {name for each in findings for name in each.served}
    tensors = (*document.state, *document.accumulators)
    return sum(tensor.bytes for tensor in tensors if tensor.name not in served)


def _failure(error: Exception) -> Findings:
    log.warning("the optimizer state cannot be read", exc_info=error)
    return Findings(notes=[f"the optimizer state cannot be read: {cause_of(error)}"])
