"""The graph route, on ONNX models."""

import asyncio
import time
from xml.etree import ElementTree

import httpx
import numpy as np
import onnx
import pygraphviz
import pytest

from tests.graphs import SVG, culprits, drawing, failed, get, graph, node, ops, wires
from tests.networks import mlp, model
from tests.server import wait_for

FOUR = "(float[4] x) => (float[4] y)"
BRANCHES = """(float[N, 4] x, bool flag) => (float[N, 4] y) {
    a = Relu(x)
    b = If(flag) <
        then_branch = t () => (float[N, 4] p) { p = Neg(a) },
        else_branch = e () => (float[N, 4] q) {
            q = Loop(trips, , a) <body =
              l (int64 i, bool c, float[N, 4] v) => (bool d, float[N, 4] w) {
                d = Identity(c)
                w = Add(v, v)
            }>
        }>
    y = Softmax(b)
}"""


def chain(length, name=lambda index: "", reach=1):
    """Each node adds its predecessor to the one `reach` before it."""
    nodes = [
        onnx.helper.make_node("Add", [f"t{i}", f"t{max(0, i + 1 - reach)}"], [f"t{i + 1}"], name(i))
        for i in range(length)
    ]
    proto = model(f"(float[4] t0) => (float[4] t{length}) {{}}")
    proto.graph.node.extend(nodes)
    return proto


@pytest.fixture(scope="module")
def layers(server):
    return server.serve(mlp())


def test_an_input_added_to_itself(server):
    served = server.serve(model(f"{FOUR} {{ y = Add(x, x) }}"))
    document = graph(served)
    assert wires(document) == [("Input", "Add", "FP32", [4])] * 2 + [("Add", "Output", "FP32", [4])]
    assert [edge["slot"] for edge in document["edges"]] == [0, 1, 0]
    dot = get(served, format="dot").text
    assert dot.startswith("digraph Optimized {")
    parsed = pygraphviz.AGraph(string=dot)
    assert [each.attr["shape"] for each in parsed.nodes()] == ["record"] * 3
    assert [edge.attr["label"] for edge in parsed.edges()] == ["[4]"] * 3


def test_each_stage_has_its_own_ops(layers):
    source, imported, optimized = (
        graph(layers, stage=stage) for stage in ("source", "imported", "optimized")
    )
    assert ops(source) == ops(imported) == ["Gemm", "Relu", "MatMul"]
    assert ops(optimized) == ["FusedGemm", "MatMul"]
    assert optimized == graph(layers)
    fused = node(optimized, "FusedGemm")
    assert (fused["provider"], node(source, "Gemm")["provider"]) == (
        layers.engine["provider"],
        None,
    )
    assert fused["attributes"]["activation"] == "Relu"
    assert fused["attributes"]["w1"] == {"datatype": "FP32", "shape": [96, 64]}
    assert ("FusedGemm", "MatMul", "FP32", [-1, 64]) in wires(optimized)
    assert get(layers, stage="source", format="dot").text.startswith("digraph Source {")


def test_the_source_keeps_what_the_import_drops(server):
    served = server.serve(model(f"{FOUR} {{ y = Neg(a) unused = Abs(x) a = Exp(x) }}"))
    assert ops(graph(served, stage="source")) == ["Abs", "Exp", "Neg"]
    assert ops(graph(served, stage="imported")) == ["Exp", "Neg"]


@pytest.mark.parametrize(
    ("format_", "media", "start"),
    [("png", "image/png", b"\x89PNG"), ("pdf", "application/pdf", b"%PDF")],
)
def test_pictures(layers, format_, media, start):
    whole, part = get(layers, format=format_), get(layers, format=format_, first=1, names=True)
    assert (whole.headers["content-type"], whole.headers["tensorkiln-version"]) == (media, "1")
    assert whole.content.startswith(start) and part.content.startswith(start)
    assert whole.content != part.content


def test_letters_are_drawn_in_a_real_font(server):
    # With no font, every letter is the same empty box.
    one, other = (server.serve(model(f"{FOUR} {{ y = {op}(x) }}")) for op in ("Sin", "Cos"))
    assert get(one, format="png").content != get(other, format="png").content


def test_the_drawing_has_the_ids_of_the_document(layers):
    boxes = drawing(layers)
    for each in graph(layers)["nodes"]:
        classes, lines = boxes.pop(f"node-{each['id']}")
        assert (classes, lines[0]) == (["node", each["kind"]], each["op"])
    assert not boxes


def test_a_window_keeps_its_ids(layers):
    whole = graph(layers, stage="source")["nodes"]
    assert graph(layers, stage="source", last=2)["nodes"] == whole[:3]
    assert graph(layers, stage="source", first=2, last=99)["nodes"] == whole[3:]
    middle = graph(layers, stage="source", first=1, last=2)
    assert (middle["nodes"], middle["edges"]) == ([whole[2]], [])
    assert list(drawing(layers, stage="source", first=1, last=2)) == ["node-2"]
    assert graph(layers, first=7)["nodes"] == []
    assert drawing(layers, first=1, last=1) == {}


def test_names_are_drawn_when_asked_for(layers):
    plain, named = (get(layers, stage="source", format="dot", names=n).text for n in (False, True))
    for name in ("Relu_hidden", "sums", "w1"):
        assert name in named and name not in plain


@pytest.mark.parametrize(
    "name",
    [
        '"]; evil -> x [label="',
        "<script>alert(1)</script>",
        r"a|{b}\N\l\\",
        "&lt; &#0; & é",
        "end\\",
    ],
)
def test_names_stay_text(server, name):
    proto = model(f"{FOUR} {{ y = Relu(x) }}")
    proto.graph.input[0].name = proto.graph.node[0].input[0] = proto.graph.node[0].name = name
    served = server.serve(proto)
    assert node(graph(served), "Relu")["name"] == name
    root = ElementTree.fromstring(get(served, format="svg", names=True).content)
    assert [each.text for each in root.iter(f"{SVG}text")].count(name) == 3
    shapes = {"svg", "g", "title", "text", "path", "polygon", "polyline"}
    assert {each.tag.removeprefix(SVG) for each in root.iter()} <= shapes


def test_control_flow_bodies(server):
    served = server.serve(model(BRANCHES, trips=np.int64(3)))
    for stage in ("source", "optimized"):
        document = graph(served, stage=stage)
        branch, loop, add = (node(document, op) for op in ("If", "Loop", "Add"))
        assert (loop["parent"], loop["body"]) == (branch["id"], "else_branch")
        assert (add["parent"], add["body"], add["step"]) == (loop["id"], "body", branch["step"])
        assert ("Relu", "Neg", "FP32", [-1, 4]) in wires(document)
    assert sorted(ops(graph(served, first=1, last=2))) == ["Add", "Identity", "If", "Loop", "Neg"]
    frames = [lines[0] for classes, lines in drawing(served).values() if "body" in classes]
    assert sorted(frames) == ["If: else_branch", "If: then_branch", "Loop: body"]


@pytest.mark.parametrize(
    ("nodes", "blamed"),
    [
        ("r = Relu(x) [one] a = Add(r, b) [two] b = Neg(a) y = Abs(b)", {"one", "two"}),
        ("r = Relu(x) y = Add(r, ghost)", {"Add_y"}),
        ("r = Relu(x) [odd] a = acme.Odd(r) y = Abs(a)", {"odd"}),
        # These two the runtime refuses, and names in its message.
        ("r = Relu(x) n = Cast<to=7>(r) [mixed] y = Add(r, n)", {"mixed"}),
        ("r = Relu(x) [short] y = Add(r)", {"short"}),
    ],
)
def test_a_failed_version_shows_its_culprits(server, nodes, blamed):
    broken = failed(server, model(f"{FOUR} {{ {nodes} }}"))
    document = graph(broken)
    assert (document["stage"], culprits(document)) == ("source", blamed)
    assert next(wire[2:] for wire in wires(document) if wire[0] == "Relu") == ("FP32", [4])
    marked = {lines[1] for classes, lines in drawing(broken).values() if "culprit" in classes}
    assert marked == blamed
    assert ("ghost" in nodes) == any(each["op"] == "Missing" for each in document["nodes"])
    assert "stage=source" in get(broken, stage="optimized").json()["error"]


def test_culprits_that_are_no_op_of_the_graph(server):
    assert culprits(graph(failed(server, model(f"{FOUR} {{ z = Neg(x) }}")))) == {"y"}
    source = f"""<ir_version: 10, opset_import: ["" : 21, "mine" : 1]>
        g {FOUR} {{ r = Relu(x) [call] y = mine.Wrapper(r) }}
        <domain: "mine", opset_import: ["" : 21]> Wrapper (a) => (b) {{ b = Odd(a) }}"""
    assert culprits(graph(failed(server, source))) == {"call"}


def test_a_graph_that_cannot_be_recorded_fails_nothing(server):
    proto = model(f"{FOUR} {{ y = Neg(x) unused = Abs(x) }}")
    proto.graph.node[1].attribute.add(name="dangling", ref_attr_name="elsewhere")
    served = server.serve(proto)
    assert ops(graph(served)) == ["Neg"]
    assert get(served, stage="source").status_code == 404


@pytest.mark.parametrize("name", [lambda i: "", lambda i: f"block{i // 500}/unit{i // 20}/add{i}"])
def test_ten_thousand_nodes_are_folded(server, name):
    proto = chain(10_000, name)
    proto.graph.node[7777].op_type = "Odd"
    broken = failed(server, proto)
    assert len(graph(broken)["nodes"]) == 10_002
    boxes = drawing(broken)
    assert len(boxes) <= 250 and "culprit" in boxes["node-7778"][0]
    folded = {
        id_: int(lines[1].split()[0]) for id_, (kinds, lines) in boxes.items() if "scope" in kinds
    }
    assert sum(folded.values()) + len(boxes) - len(folded) == 10_002

    assert {"node-0", "node-10001"} <= boxes.keys()
    id_, size = list(folded.items())[-1]
    inside = graph(broken, scope=id_.removeprefix("scope-"))
    assert len(ops(inside)) == size
    first = node(inside, "Add")["id"]
    assert f"node-{first}" not in boxes
    assert f"node-{first}" in drawing(broken, reveal=first)
    assert f"node-{first}" in drawing(broken, scope=id_.removeprefix("scope-"), boxes=size)


def test_random_wiring_is_folded_until_its_edges_can_be_read(server):
    proto, rng = chain(10_000, lambda i: f"part{i // 100}/add{i}"), np.random.default_rng(0)
    for index, each in enumerate(proto.graph.node):
        each.input[1] = f"t{rng.integers(index + 1)}"
    proto.graph.output[0].name = "absent"
    svg = get(failed(server, proto), format="svg").raise_for_status().text
    assert 10 < svg.count('class="edge"') < 500


def test_a_real_transformer_has_every_shape(server, minilm):
    served = server.serve(minilm.read_bytes())
    for stage in ("source", "imported", "optimized"):
        edges = graph(served, stage=stage)["edges"]
        assert all(edge["datatype"] and edge["shape"] is not None for edge in edges)
    labels = [lines[0] for classes, lines in drawing(served, stage="source").values()]
    assert len(labels) <= 120 and any(label.startswith("encoder/layer.5/") for label in labels)


def test_a_tangle_is_drawn_coarser_while_inference_goes_on(server, layers):
    tangle = server.serve(chain(2000, reach=700), optimize="none")
    api = server.api_process()

    async def both():
        async with httpx.AsyncClient(base_url=server.url, timeout=60, trust_env=False) as http:
            query = {"format": "svg", "boxes": 5000}
            picture = asyncio.create_task(http.get(f"{tangle.path}/graph", params=query))
            await asyncio.to_thread(wait_for, api.children)
            await asyncio.to_thread(layers.infer, {"x": np.ones((1, 96), "f")})
            assert not picture.done()
            return await picture

    assert 0 < asyncio.run(both()).raise_for_status().text.count('class="node') < 100
    assert not api.children()
    start = time.monotonic()
    assert get(tangle, format="svg", boxes=5000).is_success
    assert time.monotonic() - start < 3, "it was not cached"


@pytest.mark.parametrize(
    ("query", "status"),
    [
        ({"stage": "final"}, 400),
        ({"format": "gif"}, 400),
        ({"first": -1}, 400),
        ({"first": 2, "last": 1}, 400),
        ({"last": 10**30}, 400),
        ({"scope": 99}, 404),
        ({"scope": 99, "format": "svg"}, 404),
    ],
)
def test_bad_queries(layers, query, status):
    response = get(layers, **query)
    assert response.status_code == status
    assert next(iter(query)) in response.json()["error"]


def test_an_upload_that_is_no_model_has_no_graph(server):
    assert get(failed(server, b"not a model")).status_code == 404


def test_graphs_need_the_admin_key(start):
    server = start("--api-key", "user", "--admin-key", "root")
    for key, status in (("user", 403), ("root", 404)):
        headers = {"Authorization": f"Bearer {key}"}
        assert server.http.get("/v2/models/absent/graph", headers=headers).status_code == status
