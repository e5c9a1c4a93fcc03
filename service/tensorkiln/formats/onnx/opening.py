"""Makes an `Original` of an ONNX upload."""

from tensorkiln.errors import InvalidModel
from tensorkiln.formats.onnx import effects, walk
from tensorkiln.formats.onnx.hints import hints_of
from tensorkiln.formats.onnx.imported import import_onnx
from tensorkiln.formats.original import Context, Found, Original
from tensorkiln.runtimes import ort
from tensorkiln.runtimes.engine import cancel_after
from tensorkiln.tensors import Tensors

_LOOP_SECONDS = 5


def open_original(found: Found, context: Context) -> Original:
    if context.options.signature is not None:
        raise InvalidModel("signature= is for SavedModels and TorchScript; ONNX has only one")
    imported = import_onnx(found.parsed, found.name, found.upload, context)
    model = imported.model
    loops = any(node.op_type == "Loop" for node in walk.all_nodes(model))
    return Original(
        runtime=ort.NAME,
        signature=imported.signature,
        engine=_TrialRunner(imported.reference) if loops else imported.reference,
        hints=hints_of(model),
        random=effects.random_node(model),
        imported=imported,
    )


class _TrialRunner:
    """Made-up inputs can send a Loop round for ever."""

    def __init__(self, engine: ort.OrtEngine) -> None:
        self._engine = engine

    def run(self, inputs: Tensors, *, spread: bool = False) -> Tensors:
        with cancel_after(_LOOP_SECONDS) as cancel:
            return self._engine.run(inputs, spread=spread, cancel=cancel)
