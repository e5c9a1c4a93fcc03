"""The choice of an engine on the CPU. Which one is quickest is the benchmarks' business."""

from importlib.util import find_spec
from types import SimpleNamespace as Bag

import numpy as np
import onnx
import pytest

from tensorkiln.compiler.designs import ALL, OPENVINO, Design
from tensorkiln.compiler.tuning import obstacles
from tensorkiln.compiler.tuning.int8.quantizer import Quantizer
from tensorkiln.compiler.tuning.int8.ranking import rank
from tensorkiln.compiler.tuning.timing import Timing
from tensorkiln.compiler.workshop import Workshop
from tensorkiln.errors import InferenceFailed
from tensorkiln.runtimes.backed import Backed
from tensorkiln.runtimes.loading import load_compiled
from tests.networks import assert_close, floats, mlp, model, reference
from tests.tuning import (
    VOCABULARY,
    candidates,
    convnet,
    encoder,
    error_of,
    images,
    info,
    saved,
    taking,
    tokens,
    weights,
    with_samples,
)

needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="needs the openvino extra")


@pytest.fixture(scope="module")
def tolerant(server):
    return server.serve(files=with_samples(convnet(), images(12)), tolerance=0.1, device="cpu")


def test_with_no_tolerance_precision_stays_and_every_candidate_is_accounted_for(server):
    served = server.serve(files=with_samples(encoder(), tokens(4, 96)), device="cpu")
    everyone = served.report["candidates"]
    assert {each["precision"] for each in everyone} == {served.engine["precision"]} == {"fp32"}
    assert {each["runtime"] for each in everyone} == {"onnxruntime", "openvino"}
    (chosen,) = candidates(served, chosen=True)
    assert chosen["items_per_second"] > 0 and chosen["rejected"] is None
    assert all(each["rejected"] for each in everyone if each is not chosen)
    assert_close(served.infer(tokens(3, 5)), reference(encoder(), tokens(3, 5)))


def test_a_tolerance_has_lower_precisions_tried_on_samples_that_were_held_out(tolerant):
    assert {"bf16", "fp16", "int8"} <= {each["precision"] for each in candidates(tolerant)}
    int8 = candidates(tolerant, precision="int8")[-1]
    assert 1e-4 < int8["error"] <= 0.1 and 0 <= int8["agreement"] <= 1
    assert int8["items_per_second"] > 0
    if tolerant.engine["precision"] == "int8":
        assert tolerant.report["verification"]["cases"] == 4


def test_a_tuned_engine_answers_within_its_tolerance_and_shows_its_own_graph(tolerant):
    assert error_of(tolerant.infer(images(5, 9)), reference(convnet(), images(5, 9))) < 0.1
    unscaled = {"x": images(2, 9)["x"] * 255}
    assert error_of(tolerant.infer(unscaled), reference(convnet(), unscaled)) < 0.1
    assert tolerant.engine["batching"], tolerant.engine["batching_reason"]
    nodes = tolerant.http.get(f"{tolerant.path}/graph").json()["nodes"]
    assert {node["provider"] for node in nodes} - {None} == {tolerant.engine["provider"]}
    assert [node["name"] for node in nodes if node["op"] in ("Input", "Output")] == ["x", "scores"]
    assert tolerant.report["profile"]["ops"]


def test_a_tolerance_that_nothing_meets_leaves_full_precision(server):
    served = server.serve(files=with_samples(convnet(), images(6)), tolerance=1e-5, device="cpu")
    assert served.engine["precision"] == "fp32"
    assert served.report["verification"]["tolerance"] is None
    assert "least sensitive layer" in candidates(served, precision="int8")[-1]["rejected"]


def test_integer_outputs_must_agree_whatever_the_tolerance(server):
    proto = model(
        """(float[N, 256] x) => (int64[N, 256] y) {
            sums = MatMul(x, w)
            y = Cast<to = 7>(sums)
        }""",
        w=floats(256, 256) * 4,
    )
    samples = {"x": floats(6, 256)}
    served = server.serve(files=with_samples(proto, samples), tolerance=0.5, device="cpu")
    assert served.engine["precision"] == "fp32"
    assert not any(each["items_per_second"] for each in candidates(served, precision="int8"))


def test_a_tolerance_needs_samples_and_a_free_hand(server):
    code, message = server.refusal(mlp(), tolerance=0.03)
    assert code == "inputs_needed" and "samples" in message
    for options in ({"tolerance": 0}, {"tolerance": "nan"}, {"tolerance": 0.1, "optimize": "none"}):
        response = server.upload(mlp(), **options)
        assert response.status_code == 400 and "tolerance" in response.json()["error"]


@needs_openvino
@pytest.mark.parametrize(
    ("body", "suits"),
    [
        ("n = Shape(x) i = Cast<to = 7>(n) f = Cast<to = 1>(i) y = Mul(x, f)", True),
        ("n = Neg(x) i = Cast<to = 7>(n) y = Cast<to = 1>(i)", False),
        ("n = Neg(x) y = Mod<fmod = 1>(n, x)", False),
        ("d = Cast<to = 11>(x) y = Cast<to = 1>(d)", False),
    ],
)
def test_openvino_is_left_out_where_32_bits_would_not_do(body, suits):
    proto = model(f"(float[N] x) => (float[N] y) {{ {body} }}")
    workshop = Workshop(None, Bag(model=proto, signature=taking()), Bag(signature=taking()), None)
    assert (obstacles.to_openvino(workshop) is None) == suits


def test_an_empty_request_to_a_recurrent_model_is_refused_before_the_runtime_aborts(server):
    graph = "(float[L, N, 3] x) => (float[L, 1, N, 2] y) { y = GRU<hidden_size = 2>(x, w, r) }"
    served = server.serve(model(graph, w=(1, 6, 3), r=(1, 6, 2)))
    for shape in ((0, 2, 3), (2, 0, 3)):
        response = served.post({"x": floats(*shape)})
        assert response.status_code == 400 and "is empty" in response.json()["error"]
    assert served.infer({"x": floats(2, 2, 3)})["y"].shape == (2, 1, 2, 2)


@pytest.mark.parametrize("strict", [True, False])
def test_int8_is_close_and_no_row_depends_on_another(tmp_path, strict):
    runs = [images(1, seed) for seed in range(8)]
    quantizer = Quantizer(saved(convnet(), tmp_path), runs, 1, strict=strict)
    quantized = onnx.load(quantizer.write(quantizer.layers))
    assert len(quantizer.layers) == 5
    inputs = images(2, 50)
    answer = reference(quantized, inputs)
    assert 1e-4 < error_of(answer, reference(convnet(), inputs)) < 0.1
    inputs["x"][1] *= 1000
    assert np.array_equal(reference(quantized, inputs)["scores"][0], answer["scores"][0])


def test_the_layer_that_int8_harms_most_is_ranked_last(tmp_path):
    """The second layer's result is the small difference of two large ones."""
    second = weights(64, 64, seed=2)
    proto = model(
        """(float[N, 64] x) => (float[N, 64] y) {
            a = MatMul(x, w0)
            twice = Concat<axis = 1>(a, a)
            b = MatMul(twice, w1)
            y = MatMul(b, w2)
        }""",
        w0=weights(64, 64, seed=1),
        w1=np.concatenate([weights(64, 64, seed=3) * 30 + second, weights(64, 64, seed=3) * -30]),
        w2=weights(64, 64, seed=4),
    )
    runs = [{"x": floats(4, 64, seed=seed)} for seed in range(8)]
    ranking = rank(Quantizer(saved(proto, tmp_path), runs, 1, strict=True), runs, seconds=60)
    assert ranking.layers[-1].node.output == ["b"]
    assert ranking.noise[3] > 5 * ranking.noise[2] > 0


def on_openvino(proto, folder, **facts):
    source = saved(proto, folder)
    Design("", lambda: source, ALL, "cpu", OPENVINO).write(folder)
    return load_compiled(info(OPENVINO, **facts), taking(), folder, 2)


@needs_openvino
def test_openvino_keeps_to_fp32_and_refuses_the_ids_that_the_original_does(tmp_path):
    engine = on_openvino(encoder(), tmp_path, checks_indexes=True)
    for wild in (VOCABULARY, -VOCABULARY - 1):
        with pytest.raises(InferenceFailed, match="out of bounds"):
            engine.run({"ids": np.array([[1, wild]])})
    inputs = {"ids": np.array([[0, -1, VOCABULARY - 1]])}
    answers = [engine.run(inputs, spread=spread) for spread in (True, False)]
    engine.run(tokens(1, 3))
    for answer in answers:
        assert_close(answer, reference(encoder(), inputs))


@needs_openvino
def test_a_run_that_fails_halfway_leaves_nothing_behind_in_openvino(tmp_path):
    graph = """(float[N, 2, L] x) => (float[N, 2, M] y, float[N, 2, M] z) {
        a = Conv(x, w)
        b = Relu(a)
        c = Conv(b, w)
        y = Identity(c)
        z = Identity(c)
    }"""
    proto, inputs = model(graph, opset=17, w=(2, 2, 3)), {"x": floats(2, 2, 20)}
    engine = on_openvino(proto, tmp_path)
    for _ in range(3):
        for _ in range(4):
            assert_close(engine.run(inputs), reference(proto, inputs))
        with pytest.raises(InferenceFailed):
            engine.run({"x": floats(5, 2, 3)})


@needs_openvino
def test_each_model_that_openvino_compiles_has_one_stream(tmp_path, monkeypatch):
    """With more they race as they are compiled, which only now and then spoils an answer."""
    from tensorkiln.runtimes import openvino

    compile_model, streams = openvino.compile_model, []

    def counted(*arguments):
        compiled = compile_model(*arguments)
        streams.append(int(str(compiled.get_property("NUM_STREAMS"))))
        return compiled

    monkeypatch.setattr(openvino, "compile_model", counted)
    engine = on_openvino(mlp(), tmp_path, settings={"PERFORMANCE_HINT": "THROUGHPUT"})
    for spread in (True, False):
        engine.run({"x": floats(1, 96)}, spread=spread)
    assert streams == [1, 1]


class Adding:
    """Tells by its answer which engine ran."""

    def __init__(self, amount):
        self.amount, self.streams_are_off_by = amount, 0

    def run(self, inputs, *, spread=False, cancel=None):
        (x,) = inputs.values()
        return {"y": x + self.amount(x) + (0 if spread else self.streams_are_off_by)}


def backed(quick, shape=(-1, -1), **facts):
    return Backed(quick, Adding(lambda x: 0), info(backed_to=0.1, **facts), taking(x=shape))


def test_each_unusual_row_goes_to_the_plain_engine_and_the_others_do_not():
    engine = backed(Adding(lambda x: 0.25), input_ranges={"x": (0, 10)})
    x = np.float32([[255, 1], [8, 4], [np.nan, 4], [0.01, 0.02], [10.5, 0], [-2, 8], [9, 9]])
    added = engine.run({"x": x})["y"][:, 1] - x[:, 1]
    assert added.tolist() == [0, 0.25, 0, 0, 0.25, 0, 0.25]
    ids = np.array([[2**32 + 5, 9]])
    assert np.array_equal(engine.run({"x": ids})["y"], ids)


def test_an_input_of_any_rank_is_split_into_rows_only_at_the_rank_of_the_proof():
    engine = backed(Adding(lambda x: 0.25), shape=None, input_ranges={"x": (0, 10)})
    x = np.float32([8, 255])
    assert engine.run({"x": x[:, None]})["y"].ravel().tolist() == [8.25, 255]
    assert engine.run({"x": x})["y"].tolist() == [8, 255]
    assert engine.run({"x": np.array(8.0)})["y"] == 8.25


def test_streams_that_went_wrong_are_caught_though_a_lone_request_was_right():
    quick, x = Adding(lambda x: 0.25), np.full((3, 2), 8.0)
    quick.streams_are_off_by = 50
    engine = backed(quick)
    answers = [engine.run({"x": x}, spread=spread)["y"].max() for spread in (True, False) * 2]
    assert answers == [8.25, 8] * 2


def test_a_shape_at_which_the_quick_engine_is_wrong_stays_with_the_plain_one():
    engine = backed(Adding(lambda x: 0.25 if x.shape[1] % 2 else 5))
    for length, amount in [(3, 0.25), (4, 0)] * 2:
        assert (engine.run({"x": np.full((2, length), 8.0)})["y"] == 8 + amount).all()


@pytest.mark.parametrize(
    ("seconds", "rows"),
    [
        ({1: 0.005, 8: 0.026, 16: 0.052, 32: 0.11}, 16),
        ({1: 0.005, 8: 0.026, 16: 0.048}, None),
        ({1: 1e-5, 2: 3e-5}, None),
    ],
)
def test_batches_are_capped_only_where_growth_was_seen_not_to_pay(seconds, rows):
    assert Timing(seconds, busy=False).enough_rows == rows
