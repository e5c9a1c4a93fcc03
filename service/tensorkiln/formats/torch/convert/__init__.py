"""The routes from PyTorch to ONNX, all through PyTorch's own exporters."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import torch

from tensorkiln.documents import MODEL_FILE
from tensorkiln.formats.original import Conversion, Unconvertible
from tensorkiln.formats.torch.convert import handlers
from tensorkiln.formats.torch.convert.flat import flat_module
from tensorkiln.formats.torch.interface.ports import Port
from tensorkiln.formats.torch.walk import is_tensor
from tensorkiln.runtimes.torch import TorchEngine, explain
from tensorkiln.runtimes.torch.calls import leaves_of, name_results, to_tensor
from tensorkiln.tensors import FREE, Signature, Tensors, TensorSpec

handlers.register_for_scripts()


class Exporter:
    def __init__(
        self, engine: TorchEngine, ports: list[Port], blocker: Callable[[], str | None]
    ) -> None:
        """`blocker` is asked after the trials why no conversion would be true to the model."""
        self._engine = engine
        self._ports = ports
        self._blocker = blocker

    def conversions(self, inputs: Sequence[TensorSpec]) -> list[Conversion]:
        if not self._engine.interface.method:
            routes = {"torch.export": self._from_program}
        else:
            routes = {"torchscript": self._from_script}
            # The second exporter knows more ops, but builds in the ranks and options that it sees.
            if all(spec.shape is not None and not spec.optional for spec in inputs):
                routes["torch.export"] = self._from_script_as_program
        return [Conversion(name, partial(self._take, route)) for name, route in routes.items()]

    def _take(self, route: Callable[..., Path], *arguments: Any) -> Path:
        if reason := self._blocker():
            raise Unconvertible(reason)
        return route(*arguments)

    def _from_script(self, folder: Path, signature: Signature, cases: Sequence[Tensors]) -> Path:
        example, path = _fullest(cases, signature), folder / MODEL_FILE
        axes = {
            spec.name: {i: f"{spec.name}_{i}" for i, n in enumerate(spec.shape or ()) if n == FREE}
            for spec in signature.inputs
        }
        with _explained(), _without_ranks(signature):
            torch.onnx.export(
                *self._flat(example),
                str(path),
                dynamo=False,
                opset_version=handlers.OPSET,
                input_names=[spec.name for spec in signature.inputs],
                output_names=[spec.name for spec in signature.outputs],
                dynamic_axes=axes,
            )
        if defaults := [port for port in self._ports if port.default is not None]:
            model = onnx.load(path, load_external_data=False)
            for port in defaults:
                default = np.asarray(port.default, example[port.name].dtype)
                model.graph.initializer.append(onnx.numpy_helper.from_array(default, port.name))
            onnx.save(model, path)
        return path

    def _from_script_as_program(
        self, folder: Path, signature: Signature, cases: Sequence[Tensors]
    ) -> Path:
        # Slow to import, and seldom needed.
        from torch._export.converter import TS2EPConverter

        with _explained():
            program = TS2EPConverter(*self._flat(_fullest(cases, signature))).convert()
        return _export(program, signature, [spec.name for spec in signature.outputs], folder)

    def _from_program(self, folder: Path, signature: Signature, cases: Sequence[Tensors]) -> Path:
        program = self._engine.model
        results = list(leaves_of(self._engine.call(cases[0])))
        return _export(program, signature, name_results([r for r, _ in results]), folder)

    def _flat(self, example: Tensors) -> tuple[Any, tuple[Any, ...]]:
        module = flat_module(self._engine, self._ports, example)
        return module, tuple(to_tensor(example[port.name].copy()) for port in self._ports)


def _export(program: Any, signature: Signature, results: list[str], folder: Path) -> Path:
    with _explained():
        exported = torch.onnx.export(
            program,
            input_names=[spec.name for spec in signature.inputs],
            output_names=results,
            opset_version=handlers.OPSET,
            custom_translation_table=handlers.for_programs(),
            verbose=False,
        )
        exported.save(folder / MODEL_FILE)
    return folder / MODEL_FILE


def _fullest(cases: Sequence[Tensors], signature: Signature) -> Tensors:
    """A small case with every input. Exporters take a size of 1 for a constant."""
    full = [case for case in cases if len(case) == len(signature.inputs)]
    if not full:
        raise Unconvertible("no trial ran with every optional input; upload `samples` with them")

    def cost(case: Tensors) -> tuple[int, int, int]:
        arrays = case.values()
        ones, scalars = sum(a.shape.count(1) for a in arrays), sum(a.ndim < 2 for a in arrays)
        return ones, scalars, sum(array.size for array in arrays)

    return min(full, key=cost)


@contextmanager
def _without_ranks(signature: Signature) -> Iterator[None]:
    """The exporter has no setting for an input of any rank, though its ops allow for one."""
    name = "_jit_pass_onnx_set_dynamic_input_shape"
    set_shapes = getattr(torch._C, name)

    def set_or_clear_shapes(graph: Any, *arguments: Any) -> None:
        set_shapes(graph, *arguments)
        for spec, value in zip(signature.inputs, graph.inputs(), strict=False):
            if spec.shape is None and is_tensor(value):
                value.setType(torch.TensorType.get().with_dtype(value.type().dtype()))

    with patch.object(torch._C, name, set_or_clear_shapes):
        yield


@contextmanager
def _explained() -> Iterator[None]:
    """Exporters wrap the error that names the op in pages of advice."""
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise Unconvertible(explain(cause)) from error
