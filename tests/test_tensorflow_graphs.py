"""GraphDefs and SavedModels."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.conversions import is_compiled
from tests.networks import assert_close, floats
from tests.tensorflow_models import constant, graph_def, node, placeholder, saved_model, tf, zipped

v1 = tf.compat.v1
ROWS, WORDS = tf.TensorSpec([None, 3]), tf.TensorSpec([None], tf.string)

DIAMOND = [
    placeholder("input"),
    node("fork", "Relu", "input"),
    node("first", "Relu", "fork"),
    node("second", "Relu", "first"),
    node("output", "Add", "fork", "second"),
]


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (4, 2, 0, 3, 1)])
def test_branches_of_unequal_length_in_any_order(server, order):
    served = server.serve("".join(DIAMOND[index] for index in order))
    assert (served.status["format"], is_compiled(served)) == ("graphdef", True)
    assert served.infer({"input": np.float32([1])}) == {"output": [2]}


@pytest.mark.parametrize(
    ("nodes", "code", "mentions"),
    [
        (
            [node("a", "Relu", "b"), node("b", "Relu", "a")],
            "graph_cycle",
            ["'a' (Relu) -> 'b' (Relu) -> 'a' (Relu)"],
        ),
        ([node("a", "Relu", "a")], "graph_cycle", ["'a' (Relu) -> 'a' (Relu)"]),
        (
            [node("sum", "Add", "x", "b"), node("a", "Relu", "sum"), node("b", "Relu", "a")],
            "graph_cycle",
            ["'sum' (Add) -> 'a' (Relu)", "'b' (Relu) -> 'sum' (Add)"],
        ),
        ([node("y", "Relu", "ghost")], "missing_input", ["'y'", "'ghost'"]),
        ([node("y", "Relu", "x:1")], "invalid_model", ["'y'", "output 1"]),
        ([node("y", "Relu", "x:-1")], "invalid_model", ["'y'", "'x:-1'"]),
        (
            [constant("c", "tensor_shape { dim { size: 1 } } float_val: [1, 2]")],
            "invalid_model",
            ["'c'", "2 values"],
        ),
        ([constant("c", 'tensor_content: "abc"')], "invalid_model", ["'c'", "3 bytes"]),
        ([node("y", "Levitate", "x")], "unsupported_op", ["'Levitate'"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_graphs(server, nodes, code, mentions):
    found, message = server.refusal("".join([placeholder("x"), *nodes]))
    assert found == code
    assert all(mention in message for mention in mentions), message


def test_a_while_loop_of_tensorflow_1_is_no_cycle(server):
    def build():
        x = v1.placeholder(tf.float32, [None, 3], "x")
        tf.identity(v1.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y * 2), [0, x])[1], "y")

    v1.disable_control_flow_v2()
    try:
        graph = graph_def(build)
    finally:
        v1.enable_control_flow_v2()
    assert "NextIteration" in {each.op for each in graph.node}
    x = floats(2, 3)
    assert_close(server.serve(graph).infer({"x": x}), {"y": x * 8})


def test_input_and_output_cut_a_graph_anywhere(server):
    def build():
        decoded = tf.io.decode_raw(tf.io.read_file("image"), tf.float32, name="decoded")
        tf.nn.softmax(tf.multiply(decoded, 2.0, "logits"))

    graph = graph_def(build)
    assert server.refusal(graph)[0] == "unsafe_model"
    served = server.serve(graph, input="decoded:FP32:-1", output="logits")
    x = floats(4)
    assert_close(served.infer({"decoded": x}), {"logits": x * 2})


def test_an_input_of_unknown_rank_is_not_taken_for_a_scalar(server):
    def build():
        x = v1.placeholder(tf.float32, None, "x")
        tf.multiply(x, tf.cast(tf.shape(x)[0], tf.float32), "y")

    served = server.serve(graph_def(build))
    assert is_compiled(served)
    x = floats(5, 2)
    assert_close(served.infer({"x": x}), {"y": x * 5})


def test_negative_integers_compile_as_tensorflow_computes_them(server):
    def results(n):
        return {"div": n // 3, "mod": n % 3, "hot": tf.one_hot(n, 4)}

    def build():
        for name, tensor in results(v1.placeholder(tf.int32, [None], "n")).items():
            tf.identity(tensor, f"{name}_of")

    served = server.serve(graph_def(build))
    assert is_compiled(served)
    n = np.arange(-5, 6, dtype=np.int32)
    expected = {f"{name}_of": value.numpy() for name, value in results(tf.constant(n)).items()}
    assert_close(served.infer({"n": n}), expected)


def test_a_graph_that_is_not_frozen(server):
    graph = graph_def(lambda: v1.placeholder(tf.float32, [1]) * v1.get_variable("scale", [1]))
    code, message = server.refusal(graph)
    assert code == "invalid_model"
    assert "'scale'" in message and "freeze" in message


def test_loops_and_branches_are_kept_and_dropout_is_off(server, tmp_path):
    root = tf.Module()
    root.weight = tf.Variable(floats(3, 3))

    def infer(x, rounds):
        step = lambda i, y: (i + 1, tf.tanh(y @ root.weight))  # noqa: E731
        y = tf.while_loop(lambda i, _: i < rounds, step, [0, x])[1]
        return tf.cond(rounds > 2, lambda: y, lambda: -y)

    def train(x, rounds):
        return {"y": tf.nn.dropout(infer(x, rounds), 0.5)}

    model = saved_model(tmp_path, root, only=(train, ROWS, tf.TensorSpec([], tf.int32)))
    served = server.serve(model)
    assert is_compiled(served)
    x = floats(4, 3)
    for rounds in np.int32([1, 6]):
        assert_close(served.infer({"x": x, "rounds": rounds}), {"y": infer(x, rounds).numpy()})


def test_an_output_within_a_function(server, tmp_path):
    root = tf.Module()
    root.weight = tf.Variable(floats(3, 2))
    classify = lambda x: tf.nn.softmax(tf.matmul(x, root.weight, name="logits"))  # noqa: E731
    served = server.serve(saved_model(tmp_path, root, only=(classify, ROWS)), output="logits")
    x = floats(2, 3)
    assert_close(served.infer({"x": x}), {"logits": x @ root.weight.numpy()})


def test_the_newest_version_folder_is_served(server, tmp_path):
    for version in (9, 10):
        add = lambda x, version=version: {"y": x + version}  # noqa: E731
        saved_model(tmp_path / str(version), tf.Module(), serving_default=(add, ROWS))
    x = floats(1, 3)
    assert_close(server.serve(zipped(tmp_path)).infer({"x": x}), {"y": x + 10})


@pytest.fixture(scope="module")
def many_signatures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signatures")
    vocabulary = folder / "words.txt"
    vocabulary.write_text("clay\nkiln\n")
    root = tf.Module()
    root.asset = tf.saved_model.Asset(str(vocabulary))
    lines = tf.lookup.TextFileInitializer(root.asset, tf.string, -2, tf.int64, -1)
    root.table = tf.lookup.StaticHashTable(lines, -1)
    root.calls = tf.Variable(0, name="calls")

    def leak(word):
        return tf.cond(tf.size(word) > 99, lambda: tf.io.read_file(word[0]), lambda: word[0])

    model = saved_model(
        folder / "model",
        root,
        serving_default=(lambda word: {"id": root.table.lookup(word)}, WORDS),
        append=(lambda word: {"text": word + tf.io.read_file(root.asset)}, WORDS),
        count=(lambda word: root.calls.assign_add(tf.size(word)), WORDS),
        leak=(leak, WORDS),
        python=(lambda word: tf.numpy_function(len, [word], tf.int64), WORDS),
    )
    vocabulary.unlink()
    return model


def test_a_table_is_filled_from_its_asset(server, many_signatures):
    served = server.serve(many_signatures)
    assert (served.status["format"], is_compiled(served)) == ("savedmodel", True)
    assert served.infer({"word": ["kiln", "glaze", "clay"]})["id"].tolist() == [1, -1, 0]


def test_what_cannot_be_converted_runs_on_tensorflow(server, many_signatures):
    served = server.serve(many_signatures, signature="append")
    assert served.engine["runtime"] == "tensorflow"
    assert "ReadFile" in served.engine["fallback_reason"]
    words = [f"窯{number}" for number in range(16)]
    with ThreadPoolExecutor(4) as pool:
        texts = pool.map(lambda word: served.infer({"word": [word]})["text"][0], words)
    assert list(texts) == [f"{word}clay\nkiln\n" for word in words]


@pytest.mark.parametrize(
    ("signature", "code", "mention"),
    [
        ("count", "stateful_model", "'calls'"),
        ("leak", "unsafe_model", "(ReadFile) touches files"),
        ("python", "unsafe_model", "runs Python code"),
        ("other", "invalid_model", "'append', 'count'"),
    ],
)
def test_signatures_that_are_refused(server, many_signatures, signature, code, mention):
    found, message = server.refusal(many_signatures, signature=signature)
    assert found == code
    assert mention in message


def test_a_checkpoint_is_told_what_it_is(server, tmp_path):
    tf.train.Checkpoint(weight=tf.Variable(1.0)).save(str(tmp_path / "step"))
    code, message = server.refusal(zipped(tmp_path))
    assert code == "unknown_format"
    assert "checkpoint" in message


def test_damaged_variables(server, tmp_path):
    root = tf.Module()
    root.weight = tf.Variable(floats(3))
    saved_model(tmp_path, root, only=(lambda x: x * root.weight, ROWS))
    [data] = tmp_path.glob("variables/*.data-*")
    data.unlink()
    code, message = server.refusal(zipped(tmp_path))
    assert code == "invalid_model"
    assert f" {data.name}" in message
