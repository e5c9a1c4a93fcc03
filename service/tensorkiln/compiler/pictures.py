"""Records the model's graph at each stage, for people to look at."""

from pathlib import Path

from tensorkiln.errors import CompileError
from tensorkiln.formats.onnx.imported import Imported
from tensorkiln.formats.original import Context, Found


def record_source(found: Found, context: Context, folder: Path) -> None:
    """Called before validation, so the graph may be broken in any way."""


def record_imported(imported: Imported, folder: Path) -> None:
    pass


def record_fallback(runtime: str, import_folder: Path, build_folder: Path) -> None:
    """The model runs on its own framework, so what runs is the source graph."""


def mark_culprits(error: CompileError, folder: Path) -> None:
    pass
