"""What this machine can run, found by trying it, and the remedy for what it cannot."""

import importlib.metadata
import importlib.util
import json
import re
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

from tensorkiln import __version__, machine
from tensorkiln.cli import FAILED, output, probe
from tensorkiln.sandbox.child import Order
from tensorkiln.sandbox.launcher import Sandbox
from tensorkiln.sandbox.zygote import Abandoned

_SECONDS = 120
_COLOURS = {"ok": "green", "absent": "dim", "warning": "yellow", "failed": "red"}
# What each extra is for, and the modules that have to load.
_EXTRAS = {
    "tensorflow": ("SavedModel, GraphDef, Keras and TFLite uploads", "tensorflow, keras, tf2onnx"),
    "torch": ("TorchScript and .pt2 uploads", "torch, onnxscript"),
    "openvino": ("OpenVINO engines on the CPU", "openvino"),
}
_RUNTIMES = ("onnxruntime", "onnxruntime-gpu")
_GPU_LIBRARIES = ("cuda-runtime", "cublas", "cudnn", "cufft", "curand", "cuda-nvrtc")
_GUARDS = {
    "landlock": (
        "keeps uploads from other files",
        "run Linux 5.13 or newer with `landlock` in the kernel's lsm= list",
    ),
    "seccomp": (
        "keeps uploads from the network and from other processes",
        "on Linux, install libseccomp (apt-get install libseccomp2)",
    ),
}


class Check(NamedTuple):
    name: str
    state: Literal["ok", "absent", "warning", "failed"]
    """What is optional and not installed is absent. What is installed and broken has failed."""
    detail: str
    remedy: str | None = None


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(flags: Namespace) -> int | None:
    with ThreadPoolExecutor() as pool:
        groups = (_basics(), _providers(), _gpu(), *map(_extra, _EXTRAS), _confinement())
        checks = [check for group in pool.map(list[Check], groups) for check in group]
    if flags.json:
        output.dump({"checks": [check._asdict() for check in checks]})
    else:
        rows = [(c.name, output.styled(c.state, _COLOURS[c.state]), c.detail) for c in checks]
        output.table(("CHECK", "STATE", "DETAIL"), rows)
        output.table(("", ""), [(c.name, c.remedy) for c in checks if c.remedy], "Remedies")
    return FAILED if any(check.state == "failed" for check in checks) else None


def _basics() -> Iterator[Check]:
    python = ".".join(map(str, sys.version_info[:3]))
    has = f"{machine.cpu_count()} cores and {output.size(machine.memory_bytes())}"
    yield Check("tensorkiln", "ok", f"{__version__} on Python {python}, with {has}")


def _providers() -> Iterator[Check]:
    installed = [f"{name} {version}" for name, version in _packages().items() if name in _RUNTIMES]
    remedy = f"pip uninstall onnxruntime onnxruntime-gpu, and then {_install()}"
    works, said = _attempt(f"import {probe.__name__} as probe; probe.use_the_cpu()")
    if len(installed) > 1:
        yield Check(
            "providers", "failed", f"{' and '.join(installed)} overwrite each other", remedy
        )
    elif works:
        yield Check("providers", "ok", f"{', '.join(installed)} runs on the CPU; it has {said}")
    else:
        yield Check("providers", "failed", said, remedy)


def _gpu() -> Iterator[Check]:
    names = _packages()
    missing = [
        library
        for library in _GPU_LIBRARIES
        if not any(re.fullmatch(rf"nvidia-{library}(-cu\d+)?", name) for name in names)
    ]
    driver = any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg"))
    works, said = False, ""
    if driver:
        works, said = _attempt(f"import {probe.__name__} as probe; probe.use_the_gpu()")
    if works:
        yield Check("gpu", "ok", f"CUDA computes on {said}")
    elif driver:
        remedy = "see that `nvidia-smi` works, that the driver is new enough for the GPU libraries"
        yield Check("gpu", "failed", said, f"{remedy}, and that CUDA_VISIBLE_DEVICES hides nothing")
    else:
        remedy = "install NVIDIA's driver; give a container `--gpus all`"
        yield Check("gpu", "absent", "there is no NVIDIA driver, so models run on the CPU", remedy)
    if works or not missing:
        yield Check("gpu libraries", "ok", "the system's own" if missing else "the cuda extra")
    else:
        yield Check("gpu libraries", "absent", f"pip has no {', '.join(missing)}", _install("cuda"))


def _extra(name: str) -> Iterator[Check]:
    purpose, modules = _EXTRAS[name]
    if not all(map(importlib.util.find_spec, modules.split(", "))):
        yield Check(name, "absent", f"needed for {purpose}", _install(name))
        return
    works, said = _attempt(f"import tensorkiln, {modules}; print({name}.__version__)")
    if works:
        yield Check(name, "ok", f"{said}, for {purpose}")
    else:
        yield Check(name, "failed", said, _install(name, "--force-reinstall "))


def _confinement() -> Iterator[Check]:
    with TemporaryDirectory() as folder, closing(Sandbox(f"{probe.__name__}:tell")) as sandbox:
        with suppress(Abandoned):
            order = Order(folder, folder, machine.memory_bytes(), gpu=False)
            sandbox.run(order, _SECONDS)
        told = Path(folder, probe.FILE)
        applied = json.loads(told.read_text()) if told.exists() else None
    if applied is None:
        remedy = "let this user start processes and write to the temporary folder"
        yield Check("confinement", "failed", "a confined child does not start", remedy)
        return
    for guard, (purpose, remedy) in _GUARDS.items():
        if guard in applied:
            yield Check(guard, "ok", purpose)
        else:
            loss = "TensorFlow and PyTorch uploads need loopback or --allow-unconfined"
            yield Check(guard, "warning", f"missing, so {loss}", remedy)


def _attempt(code: str) -> tuple[bool, str]:
    """Whether it ran, and its last words. In a child, since a broken library may crash."""
    try:
        command = [sys.executable, "-P", "-c", code]
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return False, f"it did not load in {_SECONDS} s"
    lines = (done.stderr if done.returncode else done.stdout).strip().splitlines()
    return not done.returncode, lines[-1] if lines else f"it ended with code {done.returncode}"


@cache
def _packages() -> dict[str, str]:
    installed = importlib.metadata.distributions()
    return {each.name.lower().replace("_", "-"): each.version for each in installed}


def _install(extra: str = "", flag: str = "") -> str:
    target = f"'.[{extra}]'" if extra else "."
    return f"in tensorkiln's folder: pip install {flag}-c constraints.txt {target}"
