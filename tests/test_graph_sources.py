"""Each framework's model is shown in its own ops."""

from importlib.util import find_spec

import pytest

from tests.data import DATA, needs_data
from tests.graphs import culprits, drawing, failed, graph, node, ops, wires

needs_tensorflow = pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")


def serve_case(server, name):
    return server.serve(next((DATA / "cases" / name).glob("model.*")).read_bytes())


@needs_data
@pytest.mark.parametrize(
    ("case", "op"),
    [
        pytest.param("k2saved_mlp", "BiasAdd", marks=needs_tensorflow),
        pytest.param("k2h5_mlp", "Dense", marks=needs_tensorflow),
        pytest.param("tflite_cnn", "CONV_2D", marks=needs_tensorflow),
        pytest.param("ts_trace_mlp", "aten::linear", marks=needs_torch),
        pytest.param("pt2_mlp", "aten::linear", marks=needs_torch),
    ],
)
def test_a_source_graph_has_its_ends_weights_and_shapes(server, case, op):
    served = serve_case(server, case)
    source, metadata = graph(served, stage="source"), served.metadata()
    for kind in ("input", "output"):
        names = [each["name"] for each in source["nodes"] if each["kind"] == kind]
        assert names == [spec["name"] for spec in metadata[f"{kind}s"]]
    assert all(edge["datatype"] and edge["shape"] is not None for edge in source["edges"])
    attributes = node(source, op)["attributes"].values()
    assert any(isinstance(each, dict) and each["datatype"] == "FP32" for each in attributes)
    assert op not in ops(graph(served, stage="imported")) + ops(graph(served))


@needs_torch
def test_a_model_on_its_framework_runs_as_its_source(server):
    served = server.serve(
        """graph(%x : Float(3, 3)):
          %zero : int = prim::Constant[value=0]()
          %rank : int = aten::dim(%x)
          %any : bool = aten::gt(%rank, %zero)
          %y : Tensor = prim::If(%any)
            block0():
              %inverse : Tensor = aten::linalg_inv(%x)
              -> (%inverse)
            block1():
              -> (%x)
          return (%y)"""
    )
    document = graph(served)
    inverse = node(document, "aten::linalg_inv")
    assert (inverse["provider"], inverse["body"]) == ("torch", "then")
    assert node(document, "aten::gt")["attributes"] == {"b": 0}
    assert ops(document) == ops(graph(served, stage="source"))
    _, _, datatype, shape = next(wire for wire in wires(document) if wire[0] == inverse["op"])
    assert (datatype, len(shape)) == ("FP32", 2)


@needs_tensorflow
def test_a_graph_def_with_a_cycle_shows_it_and_its_functions(server):
    floats = 'attr { key: "T" value { type: DT_FLOAT } }'
    text = f"""
        node {{ name: "x" op: "Placeholder" attr {{ key: "dtype" value {{ type: DT_FLOAT }} }} }}
        node {{ name: "one" op: "AddV2" input: ["x", "two"] {floats} }}
        node {{ name: "two" op: "Neg" input: "one" {floats} }}
        node {{
          name: "y" op: "StatelessIf" input: ["x", "two"]
          attr {{ key: "Tout" value {{ list {{ type: DT_FLOAT }} }} }}
          attr {{ key: "then_branch" value {{ func {{ name: "f" }} }} }}
        }}
        library {{ function {{
          signature {{
            name: "f"
            input_arg {{ name: "a" type: DT_FLOAT }}
            output_arg {{ name: "b" type: DT_FLOAT }}
          }}
          node_def {{ name: "inner" op: "Tanh" input: "a" {floats} }}
          ret {{ key: "b" value: "inner:y:0" }}
        }} }}"""
    broken = failed(server, text)
    document = graph(broken)
    assert culprits(document) == {"one", "two"}
    assert ("Tanh", "BodyOutput", "FP32", None) in wires(document)
    assert (["cluster", "body"], ["StatelessIf: then_branch"]) in drawing(broken).values()


@needs_torch
def test_an_op_that_the_error_names_is_a_culprit(server):
    text = """graph(%x : Float(3)):
      %file : str = prim::Constant[value="kept.pt"]()
      %no : NoneType = prim::Constant()
      %kept : Tensor = aten::from_file(%file, %no, %no, %no, %no, %no, %no)
      %y : Tensor = aten::mul(%x, %kept)
      return (%y)"""
    nodes = graph(failed(server, text))["nodes"]
    assert [each["op"] for each in nodes if each["culprit"]] == ["aten::from_file"]
