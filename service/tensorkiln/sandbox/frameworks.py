"""Spares each child the seconds that it takes to import a framework.

Only a child may look at an upload, so only a child can tell which framework a job needs. It says
so by its exit code, and the job starts afresh from a zygote that has that framework imported.
"""

import importlib
import os
import tempfile
from contextlib import suppress
from importlib.abc import MetaPathFinder
from typing import NamedTuple


class Framework(NamedTuple):
    exit_code: int
    always: tuple[str, ...]
    sometimes: tuple[str, ...]
    """Imported after the first job, which then waits for no more than it needs."""


FRAMEWORKS = {
    "tensorflow": Framework(80, ("tensorflow", "tf2onnx.tfonnx"), ("keras", "tf_keras")),
    "torch": Framework(
        81,
        ("torch",),
        (
            "torch._export.converter",
            "torch.onnx._internal.exporter._compat",
            "torch.onnx._internal.torchscript_exporter.symbolic_opset20",
            "onnxscript.function_libs.torch_lib.ops",
        ),
    ),
}


class StartOver(MetaPathFinder):
    """In a zygote without one, ends a child as soon as anything in it looks for a framework."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name in FRAMEWORKS:
            os._exit(FRAMEWORKS[name].exit_code)


def preload(modules: list[str]) -> None:
    """Import as a child would: with no settings of the user's, and leaving no files behind."""
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(HOME=home, TMPDIR=home, USER="tensorkiln")
        tempfile.tempdir = home
        for module in modules:
            # The child that needs it will fail as well, and has a job to report that on.
            with suppress(Exception):
                importlib.import_module(module)
    tempfile.tempdir = None
    for name, value in list(os.environ.items()):
        if value.startswith(home):
            del os.environ[name]
