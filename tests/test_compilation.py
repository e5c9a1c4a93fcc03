"""The compiler in this process, where its devices, its clock and its memory can be watched."""

import tempfile
import tracemalloc
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

from tensorkiln.compiler import tuning, workshop
from tensorkiln.compiler.job import ENGINE_FOLDER, IMPORT_ARTEFACTS, Task
from tensorkiln.compiler.journal import Journal
from tensorkiln.compiler.pipeline import Compilation
from tensorkiln.compiler.trials.compare import worst_difference
from tensorkiln.compiler.tuning import contest, cpu
from tensorkiln.documents import Options, Part, UploadLimits
from tensorkiln.errors import VerificationFailed
from tensorkiln.formats.onnx import sketch
from tensorkiln.graph.document import Graph, file_of
from tensorkiln.runtimes import gpu, ort
from tests.networks import assert_close, floats, mlp, model, reference


@pytest.fixture
def compile_here(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def run(proto, device="cpu", options=None, **more):
        onnx.save(proto, tmp_path / "upload")
        task = Task(
            parts=[Part(role="model", filename="model.onnx", sha256="upload", size=0)],
            options=options or Options(),
            device=device,
            cores=1,
            limits=UploadLimits(unpacked=1 << 30, files=10, nodes=100_000, nesting=8),
            allow_unconfined=False,
            **more,
        )
        return Compilation(task, tmp_path, Journal(tmp_path, [])).run()[1]

    return run


class Doubling:
    def __init__(self, engine):
        self.engine = engine

    def run(self, inputs, **how):
        return {name: 2 * array for name, array in self.engine.run(inputs, **how).items()}


@pytest.fixture
def wrong_gpu(monkeypatch):
    """The CPU stands in for a GPU that doubles every answer."""
    open_session, load = ort.open_session, workshop.load_compiled

    def open_on_cpu(path, device, *arguments, **more):
        return open_session(path, "cpu", *arguments, **more)

    def load_on_cpu(info, *arguments):
        engine = load(info.model_copy(update={"device": "cpu"}), *arguments)
        return Doubling(engine) if info.device == "cuda" else engine

    monkeypatch.setattr(ort, "open_session", open_on_cpu)
    monkeypatch.setattr(workshop, "load_compiled", load_on_cpu)
    monkeypatch.setattr(gpu, "select", lambda number: None)
    monkeypatch.setattr(gpu, "check_gpu", lambda: None)


def test_the_cpu_takes_over_from_a_gpu_that_gives_other_answers(compile_here, wrong_gpu, tmp_path):
    built = compile_here(mlp(), "cuda")
    engine, (*on_gpu, chosen) = built.engine, built.report.candidates
    assert (engine.device, engine.provider) == ("cpu", "CPUExecutionProvider")
    assert (engine.gpu, engine.streams, engine.checks_indexes) == (None, None, False)
    assert engine.batching and built.report.verification.error < 1e-4
    assert (chosen.name, chosen.chosen) == ("all, on the CPU", True)
    assert len(on_gpu) == 5 and all("'y' is off by 1" in each.rejected for each in on_gpu)
    inputs = {"x": floats(2, 96)}
    answer = ort.OrtEngine(tmp_path / ENGINE_FOLDER, "cpu").run(inputs)
    assert_close(answer, reference(mlp(), inputs))


def test_the_cpu_takes_over_from_a_gpu_that_crashes(compile_here, wrong_gpu):
    built = compile_here(mlp(), "cuda", crashed=["optimize"] * 2 + ["verify"] * 3)
    assert (built.engine.device, built.engine.optimization) == ("cpu", "all")
    assert "crash" in built.report.candidates[0].rejected


def test_a_gpu_that_was_asked_for_is_not_replaced(compile_here, wrong_gpu):
    with pytest.raises(VerificationFailed, match="the GPU gives other answers"):
        compile_here(mlp(), "cuda", Options(device="cuda"))


def test_a_model_that_cannot_be_verified_stays_on_the_gpu(compile_here, wrong_gpu):
    dice = model("(float[N] x) => (float[N] y) { y = RandomUniformLike(x) }")
    engine = compile_here(dice, "cuda").engine
    assert (engine.device, engine.optimization, engine.checks_indexes) == ("cuda", "none", False)


@pytest.mark.parametrize("thorough", [False, True])
def test_running_out_of_time_never_makes_a_provisional_choice_firm(
    compile_here, monkeypatch, thorough
):
    def after_a_close_call(own):
        own.provisional = True
        assert own.challenge(own.best.design) is None

    monkeypatch.setitem(tuning._CHALLENGES, "cpu", after_a_close_call)
    monkeypatch.setitem(contest._SECONDS, "cpu", 0)
    monkeypatch.setattr(contest, "_THOROUGH_SECONDS", 0)
    built = compile_here(mlp(), thorough=thorough)
    assert built.provisional and "lack of time" in built.report.candidates[-1].rejected


def fan(width):
    ops = " ".join(f"t{n} = Pow(x, w{n})" for n in range(width))
    parts = ", ".join(f"t{n}" for n in range(width))
    graph = f"(float[N, 1] x) => (float[N, M] y) {{ {ops} y = Concat<axis = 1>({parts}) }}"
    return model(graph, **{f"w{n}": np.float32([n % 3]) for n in range(width)})


@pytest.mark.skipif(not find_spec("openvino"), reason="needs the openvino extra")
def test_openvino_is_spared_a_graph_that_it_would_take_minutes_over(compile_here, monkeypatch):
    monkeypatch.setattr(cpu, "_WORTHWHILE_SECONDS", 0)
    built = compile_here(fan(1001), thorough=True)
    (openvino,) = (each for each in built.report.candidates if each.runtime == "openvino")
    assert "too long" in openvino.rejected


def test_a_graph_of_many_branches_is_drawn_with_the_types_seen_in_a_run(
    compile_here, monkeypatch, tmp_path
):
    monkeypatch.setattr(sketch, "_MOST_TYPE_COPIES", 0)
    monkeypatch.delattr(onnx.shape_inference, "infer_shapes")
    graph = """(float[3] x, bool go) => (float[3] y) {
        inner = Neg(x)
        y = If(go) <
            then_branch = a () => (float[3] p) { p = Sin(inner) },
            else_branch = b () => (float[3] q) { q = Cos(inner) }>
    }"""
    compile_here(model(graph))
    edges = Graph.read(tmp_path / IMPORT_ARTEFACTS / file_of("imported")).edges
    assert {(e.datatype, len(e.shape)) for e in edges if e.tensor == "inner"} == {("FP32", 1)}


def test_no_trial_makes_a_large_batch_of_large_answers(compile_here, monkeypatch):
    """Small integer inputs would otherwise be tried, and timed, in batches of 129 and 64."""
    run, sizes = ort.OrtEngine.run, []

    def measured(*arguments, **how):
        outputs = run(*arguments, **how)
        sizes.append(outputs["y"].nbytes)
        return outputs

    monkeypatch.setattr(ort.OrtEngine, "run", measured)
    graph = "(int64[N, 64] x) => (int64[N, M] y) { y = Tile(x, repeats) }"
    assert compile_here(model(graph, repeats=[1, 8192])).engine.batching
    assert max(sizes) <= 64 << 20


def test_comparing_takes_the_memory_of_one_case_however_many_there_are():
    references = [{"y": floats(256, 256)}] * 100
    tracemalloc.start()
    results = ({"y": each["y"] * np.float32(1 + 1e-5)} for each in references)
    error = worst_difference(results, references).error
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert error == pytest.approx(1e-5, rel=0.05)
    assert peak < 10 * references[0]["y"].nbytes
