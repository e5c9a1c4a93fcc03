"""The ways to make an engine's files from an ONNX model."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from onnxruntime import GraphOptimizationLevel as Level

from tensorkiln.compiler.rewrites.alarms import with_alarms
from tensorkiln.compiler.rewrites.replayable import make_replayable
from tensorkiln.documents import MODEL_FILE, WEIGHTS_FILE, Device
from tensorkiln.formats.onnx import weights
from tensorkiln.runtimes import ort

OPENVINO = "openvino"


@dataclass(frozen=True)
class Optimization:
    name: str
    level: Level
    without: tuple[str, ...] = ()


ALL = Optimization("all", Level.ORT_ENABLE_ALL)
EXTENDED = Optimization("extended", Level.ORT_ENABLE_EXTENDED)
BASIC = Optimization("basic", Level.ORT_ENABLE_BASIC)
NONE = Optimization("none", Level.ORT_DISABLE_ALL)
LADDER = (
    ALL,
    # The attention fusions assume right-padded masks. Their failure should not cost the rest.
    Optimization(
        "all but attention",
        Level.ORT_ENABLE_ALL,
        without=("AttentionFusion", "EmbedLayerNormFusion", "GroupQueryAttentionFusion"),
    ),
    EXTENDED,
    BASIC,
    NONE,
)


@dataclass(frozen=True)
class Design:
    name: str
    source: Callable[[], Path]
    """The ONNX model, which may have to be rewritten first."""
    optimization: Optimization
    device: Device
    runtime: str = ort.NAME
    lowered_to: str | None = None
    """The precision, if that is not the model's own."""
    settings: dict[str, str | int] = field(default_factory=dict)
    cuda_graphs: bool = False

    @property
    def provider(self) -> str:
        return "OpenVINO CPU" if self.runtime == OPENVINO else ort.PROVIDERS[self.device]

    @property
    def checks_indexes(self) -> bool:
        return self.device == "cuda" or self.runtime == OPENVINO

    @property
    def needs_backing(self) -> bool:
        return self.runtime == OPENVINO or self.lowered_to == "int8"

    def write(self, folder: Path) -> None:
        source = self.source()
        if self.checks_indexes:
            source = with_alarms(source)
        if self.runtime == OPENVINO:
            _write_for_openvino(source, folder)
            return
        optimize(source, folder, self.optimization, self.device, packed=self.device == "cpu")
        weights.inline_bodies(folder)
        if self.cuda_graphs:
            make_replayable(folder)


def optimize(
    source: Path, folder: Path, optimization: Optimization, device: Device, *, packed: bool
) -> None:
    """Weights in a file of their own, `packed` as the kernels want them, load by being mapped."""
    options = ort.session_options()
    options.graph_optimization_level = optimization.level
    options.optimized_model_filepath = str(folder / MODEL_FILE)
    entry = options.add_session_config_entry
    entry("session.optimized_model_external_initializers_file_name", WEIGHTS_FILE)
    if packed:
        entry("session.save_external_prepacked_constant_initializers", "1")
    else:
        entry("session.disable_prepacking", "1")
    # On a GPU that kernel reads any id unchecked.
    without = optimization.without + (("EmbedLayerNormFusion",) if device == "cuda" else ())
    ort.open_session(source, device, options, disabled_optimizers=without)


def simplified(source: Path) -> Path:
    """Still plain ONNX, but with constants folded and normalizations merged into weights."""
    folder = Path(tempfile.mkdtemp())
    optimize(source, folder, BASIC, "cpu", packed=False)
    return folder / MODEL_FILE


def _write_for_openvino(source: Path, folder: Path) -> None:
    # An optional extra.
    from tensorkiln.runtimes import openvino

    outputs = onnx.load(source, load_external_data=False).graph.output
    openvino.write(source, [value.name for value in outputs], folder)
