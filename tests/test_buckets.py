"""The parts of the GPU path that need no GPU: buckets, buffers, and the models that it runs."""

import numpy as np
import onnx
import onnxruntime
import pytest

from tensorkiln.compiler.rewrites import rewritten
from tensorkiln.compiler.rewrites.alarms import with_alarms
from tensorkiln.compiler.rewrites.half import to_fp16
from tensorkiln.compiler.rewrites.replayable import make_replayable
from tensorkiln.errors import InferenceFailed
from tensorkiln.runtimes.cuda import buckets
from tensorkiln.runtimes.cuda.buckets import Layout, Shelf, bucket_of, fill
from tensorkiln.runtimes.guards import ALARM
from tensorkiln.runtimes.independence import Independence
from tensorkiln.runtimes.ort import OrtEngine
from tests.networks import assert_close, floats, model, reference
from tests.tuning import (
    branching_lookup,
    convnet,
    encoder,
    error_of,
    images,
    info,
    saved,
    taking,
    tokens,
)


@pytest.mark.parametrize(
    ("shapes", "facts", "expected"),
    [
        ([(1, 7)], {"batching": True}, [(1, 7)]),
        ([(3, 7), (3, 2)], {"batching": True}, [(4, 7), (4, 2)]),
        ([(33, 7)], {"batching": True}, [(64, 7)]),
        ([(3, 7)], {"batching": False}, [(3, 7)]),
        ([(3, 7), (1, 7)], {"batching": True}, [(3, 7), (1, 7)]),
        ([(3, 7), (3, 1)], {"batching": True, "batching_aligned": True}, [(3, 7), (3, 1)]),
    ],
)
def test_only_rows_that_are_proven_independent_are_padded(shapes, facts, expected):
    inputs = {f"x{n}": floats(*shape) for n, shape in enumerate(shapes)}
    rows = Independence(info(**facts), taking(**dict.fromkeys(inputs, (-1, -1)))).rows(inputs)
    assert [shape for _, shape in bucket_of(inputs, rows)] == expected


def test_a_reused_buffer_keeps_nothing_of_the_request_before():
    full = {"ids": np.arange(12).reshape(4, 3), "on": np.ones((4, 1), bool), "x": floats(4, 5)}
    layout = Layout(full)
    views = layout.views(np.zeros(layout.size, np.uint8))
    fill(views, full)
    assert_close(views, full)
    assert all(place.offset % 256 == 0 for place in layout.places.values())

    fill(views, {name: array[1:3] for name, array in full.items()})
    assert_close(views, {name: array[[1, 2, 1, 1]] for name, array in full.items()})


def test_a_full_shelf_gives_way_only_to_a_shape_that_keeps_coming():
    shelf = Shelf()
    assert [shelf.wants(0) for _ in range(3)] == [False, True, False]
    for bucket in range(buckets.MOST_GRAPHS):
        shelf.put(bucket, f"graph {bucket}")
    assert shelf.get(0) == "graph 0"
    runs = range(buckets.RUNS_TO_DISPLACE + buckets.RUNS_TO_CAPTURE)
    verdicts = [shelf.wants("new") and shelf.has_place("new") for _ in runs]
    assert verdicts.index(True) == len(verdicts) - 1
    shelf.put("new", "graph")
    assert (0 in shelf, 1 in shelf, "new" in shelf) == (True, False, True)


def test_a_replayable_model_takes_its_weights_as_inputs_and_can_be_fixed_to_a_shape(tmp_path):
    path, inputs = saved(encoder(), tmp_path), tokens(2, 5)
    make_replayable(tmp_path)
    shared = dict(np.load(tmp_path / buckets.SHARED_FILE))
    assert len(shared) == 3 and path.stat().st_size < 1000
    options = onnxruntime.SessionOptions()
    for axis, size in enumerate((2, 5)):
        options.add_free_dimension_override_by_name(buckets.size_name("ids", axis), size)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    assert session.get_outputs()[0].shape == [2, 5, 256]
    assert_close({"y": session.run(None, inputs | shared)[0]}, reference(encoder(), inputs))


@pytest.mark.filterwarnings("ignore")
def test_fp16_keeps_the_types_of_inputs_and_outputs(tmp_path):
    half = onnx.load(rewritten(saved(convnet(), tmp_path), to_fp16))
    assert {weight.data_type for weight in half.graph.initializer} == {onnx.TensorProto.FLOAT16}
    assert 0 < error_of(reference(half, images(2)), reference(convnet(), images(2))) < 0.01


@pytest.mark.parametrize("op", ["GatherND(x, at)", "GatherElements<axis = 1>(x, at)"])
def test_an_alarm_rings_for_just_the_indexes_that_the_cpu_refuses(tmp_path, op):
    proto = model(f"(float[2, 3] x, int64[1, 2] at) => (float y) {{ y = {op} }}", opset=17)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    proto.graph.node[0].name = "lookup"
    watched = onnx.load(with_alarms(saved(proto, tmp_path)))
    plain = OrtEngine(tmp_path, "cpu")
    for at in ([1, 2], [-2, -3], [1, 3], [0, -4], [2, 0], [2**40, 0]):
        inputs = {"x": floats(2, 3), "at": np.array([at])}
        outputs = reference(watched, inputs)
        if outputs.pop(f"{ALARM}lookup").any():
            with pytest.raises(InferenceFailed):
                plain.run(inputs)
        else:
            assert_close(outputs, plain.run(inputs))


def test_a_lookup_in_a_branch_fails_before_it_reads(tmp_path):
    path = with_alarms(saved(branching_lookup(), tmp_path))
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    inputs = {"x": floats(8), "go": np.array(True)}
    (found,) = session.run(None, inputs | {"at": np.array([7, -8])})
    assert np.array_equal(found, inputs["x"][[7, 0]])
    with pytest.raises(Exception, match="Reshape node"):
        session.run(None, inputs | {"at": np.array([1, 8])})
