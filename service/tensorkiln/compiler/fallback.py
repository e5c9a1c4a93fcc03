"""Serves a model on its own framework, where no conversion could be proven."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

from tensorkiln.compiler.trials.cases import Trials
from tensorkiln.compiler.trials.judge import judge
from tensorkiln.documents import ORIGINAL_FILE, Device, EngineInfo
from tensorkiln.errors import DeviceUnavailable, InferenceFailed, VerificationFailed
from tensorkiln.formats.original import Context, Original
from tensorkiln.report import Candidate, Report
from tensorkiln.runtimes.loading import load_on_framework
from tensorkiln.runtimes.ort import explain


def fall_back(
    original: Original, trials: Trials, context: Context, report: Report, folder: Path
) -> EngineInfo:
    assert original.file
    runtime = original.runtime
    device: Device = "cuda" if context.device == "cuda" and original.has_gpu else "cpu"
    if context.options.needs_gpu and device == "cpu":
        raise DeviceUnavailable(f"the model must run on {runtime}, which has no GPU support here")
    rejections = "; ".join(f"{each.name}: {each.rejected}" for each in report.candidates)
    reason = trials.unverifiable or rejections or "it has no route to ONNX"
    candidate = partial(Candidate, name="original", runtime=runtime, precision=original.precision)
    try:
        error = None if trials.unverifiable else _error_on(device, original, trials, context)
    except VerificationFailed as failure:
        if device == "cpu" or context.options.needs_gpu:
            raise
        # A script may make tensors on the CPU as it goes, and then runs nowhere else.
        report.candidates.append(candidate(rejected=str(failure)))
        device = "cpu"
        error = _error_on(device, original, trials, context)
    shutil.copyfile(original.file, folder / ORIGINAL_FILE)
    report.verification = trials.verification(error)
    report.candidates.append(candidate(error=error, chosen=True))
    return EngineInfo(
        runtime=runtime,
        provider=runtime,
        device=device,
        gpu=context.options.gpu if device == "cuda" else None,
        precision=original.precision,
        optimization="none",
        batching=False,
        batching_reason="rows can be proven independent only in an ONNX graph",
        fallback_reason=f"{reason.rstrip('.')}. {original.advice}" if original.advice else reason,
    )


def _error_on(device: Device, original: Original, trials: Trials, context: Context) -> float | None:
    """Load the file afresh, as the server will, and compare it with the recorded answers."""
    assert original.file
    scratch = Path(tempfile.mkdtemp(dir=context.folder))
    try:
        engine = load_on_framework(original.runtime, original.file, device, context.cores, scratch)
        # Backwards, so that an answer which depends on the calls before it shows.
        judgement = judge(engine, trials.cases[::-1])
    except (InferenceFailed, RuntimeError) as error:
        raise VerificationFailed(
            f"loaded again on the {device}, it fails: {explain(error)}"
        ) from None
    if judgement.fault:
        raise VerificationFailed(f"loaded again on the {device}, the model's {judgement.fault}")
    return judgement.error
