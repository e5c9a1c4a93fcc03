"""The PyTorch engine. Its file is a TorchScript or `.pt2` archive that also holds an Interface."""

import re
import threading
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import msgspec
import torch

from tensorkiln.documents import Device
from tensorkiln.errors import InferenceFailed, listing
from tensorkiln.runtimes.torch import graphs
from tensorkiln.runtimes.torch.calls import Interface, leaves_of, name_results, to_array
from tensorkiln.tensors import Tensors

NAME = "torch"
INTERFACE_FILE = "tensorkiln.json"


class OtherResults(InferenceFailed):
    """The model ran, but what it gave has another structure than its signature."""


class Raised(InferenceFailed):
    """The script itself raised an exception, as an `assert` does."""


def has_gpu() -> bool:
    return bool(torch.cuda.is_available())


def configure(threads: int) -> None:
    torch.set_num_threads(threads)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


def load(file: Path, device: Device, threads: int, scratch: Path) -> "TorchEngine":
    configure(threads)
    with zipfile.ZipFile(file) as archive:
        member = next(name for name in archive.namelist() if name.endswith(f"/{INTERFACE_FILE}"))
        interface = msgspec.json.decode(archive.read(member), type=Interface)
    if interface.method:
        return TorchEngine(torch.jit.load(file, map_location=device), interface, device)
    # Slow to import, and not needed for TorchScript.
    from torch.export.passes import move_to_device_pass

    with file.open("rb") as stream:
        program = torch.export.load(stream)
    return TorchEngine(move_to_device_pass(program, device), interface, device)


class TorchEngine:
    def __init__(self, model: Any, interface: Interface, device: Device) -> None:
        self.model, self.interface = model, interface
        self.loop_seconds: float | None = None
        """For trials. A request is stopped at its own deadline, by ending its process."""
        self._device = device
        self._lock: AbstractContextManager[Any] = nullcontext()
        self._call, self._defaults = self._script() if interface.method else self._program()

    def run(self, inputs: Tensors, *, spread: bool = False) -> Tensors:
        results = self.results(inputs)
        if results.keys() != set(self.interface.results):
            raise OtherResults(
                f"for these inputs the model gives {listing(results)}, but its outputs are "
                f"{listing(self.interface.results)}"
            )
        return {name: results[name] for name in self.interface.outputs}

    def results(self, inputs: Tensors) -> Tensors:
        leaves = dict(leaves_of(self.call(inputs), self.interface.stacked))
        try:
            return dict(zip(name_results([*leaves]), map(to_array, leaves.values()), strict=True))
        except (RuntimeError, TypeError) as error:
            raise InferenceFailed(f"the result cannot be sent: {explain(error)}") from None

    def call(self, inputs: Tensors) -> Any:
        """The result as the model gives it."""
        try:
            # Unoptimized, so that the tenth call computes what the first, verified one did.
            with self._lock, torch.no_grad(), torch.jit.optimized_execution(False):
                return self._call(*self.arguments(inputs))
        except InferenceFailed:
            raise
        except Exception as error:
            raised = isinstance(error, torch.jit.Error) and graphs.STOPPED not in str(error)
            kind = Raised if raised else InferenceFailed
            raise kind(f"the model rejected these inputs: {explain(error)}") from None

    def arguments(self, inputs: Tensors) -> list[Any]:
        pairs = zip(self.interface.arguments, self._defaults, strict=True)
        return [argument.build(inputs, self._device, default) for argument, default in pairs]

    def _script(self) -> tuple[Callable[..., Any], list[Any]]:
        method = self.model._c._get_method(self.interface.method)
        graph = method.inlined_graph
        graphs.move_to(graph, self._device)
        graphs.check_recurrent_layers(graph)
        if "prim::SetAttr" in graphs.ops_of(graph):
            # Attributes that a call uses as scratch space must not be shared with another call.
            self._lock = threading.Lock()
        loops = graphs.add_brake(graph)
        function, module = torch._C._create_function_from_graph("serve", graph), self.model._c

        def call(*arguments: Any) -> Any:
            if not loops:
                return function(module, *arguments)
            running = torch.tensor(True)
            if self.loop_seconds is None:
                return function(module, *arguments, running)
            brake = threading.Timer(self.loop_seconds, running.fill_, [False])
            brake.start()
            try:
                return function(module, *arguments, running)
            finally:
                brake.cancel()

        return call, [argument.default_value for argument in method.schema.arguments[1:]]

    def _program(self) -> tuple[Callable[..., Any], list[Any]]:
        module, structure = self.model.module(), self.model.call_spec.in_spec

        def call(*leaves: Any) -> Any:
            positional, keywords = structure.unflatten(leaves)
            return module(*positional, **keywords)

        specs = self.model.graph_signature.input_specs
        given = [spec.arg for spec in specs if spec.kind.name == "USER_INPUT"]
        return call, [getattr(argument, "value", None) for argument in given]


def explain(error: BaseException) -> str:
    """PyTorch's message, without its tracebacks, graph dumps and file paths."""
    text = str(error).strip()
    if "Traceback of TorchScript" in text:
        text = re.split(r"^(?:[\w.]+\.)?\w*(?:Error|Exception): ", text, flags=re.M)[-1]
    text = re.split(r"\n\s*\n|\[Caused by|Please feel free|Exception raised from", text)[0]
    text = re.sub(r"\x1b\[\d+m|(?<![\w/:])/(?:[\w.+-]+/)+", "", text)
    return " ".join(text.split())[:500] or type(error).__name__
