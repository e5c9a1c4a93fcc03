"""The console, used as a person would use it, in a real Chromium."""

import io
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.networks import floats, mlp, model, npz, scale, text
from tests.server import wait_for

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
expect.set_options(timeout=30_000)

MARKUP = """<img src=x onerror=alert(1)>'"'""\\$(echo)"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"]
        )


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a breach of the page's policy, or a call to elsewhere."""
    faults = []
    with browser.new_context(permissions=["clipboard-read"]) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
        page.on("request", lambda sent: "//127.0.0.1:" in sent.url or faults.append(sent.url))
        yield page
    assert faults == []


@pytest.fixture(scope="module")
def trained(server):
    proto = mlp()
    state = {"Accl1___w2": floats(64, 4), "Accl2___w2": floats(64, 4) ** 2, "Step___w2": 12}
    state["Accl1___w2"][0, :3] = np.nan
    for name, values in state.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), name))
    rate = onnx.helper.make_tensor_value_info("learningRate___specific___w2", 1, [])
    proto.graph.input.append(rate)
    return server.serve(proto)


def visit(page, served, tab):
    page.goto(str(served.http.base_url.join(f"/#/{served.name}/1/{tab}")))


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    link = page.get_by_role("link", name=name, exact=True)
    link.click()
    return link


def downloaded(page, action):
    with page.expect_download() as pending:
        action()
    return pending.value.path().read_bytes()


def drop(page, files):
    transfer = page.evaluate_handle(
        """files => {
            const transfer = new DataTransfer();
            for (const [name, bytes] of files) {
                transfer.items.add(new File([new Uint8Array(bytes)], name));
            }
            return transfer;
        }""",
        [[name, list(content)] for name, content in files.items()],
    )
    page.dispatch_event("main", "drop", {"dataTransfer": transfer})
    return page.get_by_role("dialog")


def run_copied(page, language, folder, **variables):
    press(page, language)
    press(page, "Copy")
    program = ["sh"] if language == "curl" else [sys.executable]
    code = page.evaluate("navigator.clipboard.readText()")
    env = {"PATH": os.environ["PATH"]} | variables
    done = subprocess.run([*program, "-c", code], cwd=folder, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def test_dropped_files_are_uploaded_with_their_roles_and_options(server, page):
    proto = mlp()
    weights = proto.graph.initializer[0].raw_data
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], "w1.bin")
    proto.graph.initializer[0].ClearField("raw_data")
    files = {"my net.onnx": proto.SerializeToString(), "w1.bin": weights}
    page.goto(server.url)
    dialog = drop(page, files | {"real.npz": npz(x=floats(2, 96)), "stray.pt": b"x"})
    expect(dialog.get_by_label("Name")).to_have_value("my-net")
    press(dialog, "Remove stray.pt")
    dialog.get_by_text("Options").click()
    dialog.get_by_label("optimize").select_option("basic")

    dialog.get_by_role("textbox", name="input").fill("x is a float")
    press(dialog, "Upload")
    expect(dialog.get_by_role("alert")).to_contain_text("NAME:DATATYPE:SHAPE")
    dialog.get_by_role("textbox", name="input").fill("")
    dialog.get_by_role("textbox", name="output").fill("hidden\ny")
    press(dialog, "Upload")

    expect(page.locator(".title .badge")).to_have_text("ready")
    expect(page.locator(".model[aria-current]")).to_contain_text("ready")
    status = server.model("my-net").status
    assert status["options"] == {"optimize": "basic", "output": ["hidden", "y"]}
    assert {part["filename"]: part["role"] for part in status["parts"]} == {
        "my net.onnx": "model",
        "w1.bin": "model",
        "real.npz": "samples",
    }
    assert downloaded(page, lambda: press(page, "Download w1.bin")) == weights


def test_a_compile_is_followed_through_its_stages(page, trained):
    # A real compile of this size is over between two polls.
    now = {"state": "queued"}
    unsettled = trained.status | {"engine": None, "report": None}
    page.route("**/status", lambda route: route.fulfill(json=unsettled | now))
    visit(page, trained, "")
    current = page.locator("[aria-current=step] b")
    expect(current).to_have_text("queued")
    for stage in (stage["name"] for stage in trained.report["stages"]):
        now.update(state="compiling", stage=stage)
        expect(page.get_by_role("status")).to_have_text(f"Compiling: {stage}")
        expect(page.locator(".steps b", has_text=stage)).to_be_visible()
    expect(current).to_have_text("publish")
    now.update(trained.status)
    expect(page.get_by_role("heading", name="Engine")).to_be_visible()


def test_a_failure_is_shown_on_the_graph(server, page):
    cycle = "(float[N] x) => (float[N] y) { a = Add(x, b)\n b = Neg(a)\n y = Abs(b) }"
    page.goto(server.url)
    press(drop(page, {"looped.onnxtxt": text(cycle).encode()}), "Upload")
    expect(page.get_by_role("alert")).to_contain_text("graph_cycle")
    culprits = page.locator(".node.culprit")
    expect(culprits).to_have_count(2)
    assert sorted(culprits.locator("text:first-of-type").all_text_contents()) == ["Add", "Neg"]
    press(page, "optimized")
    expect(page.get_by_role("heading", name="No optimized graph")).to_be_visible()


def test_stages_are_compared_searched_and_exported(page, trained):
    visit(page, trained, "graph")
    press(page, "Side by side")
    source, optimized = page.locator(".pane").all()
    expect(source.locator(".node.op")).to_have_count(3)
    optimized.locator(".node", has_text="FusedGemm").click()
    details = page.get_by_role("region", name="Nodes")
    expect(details).to_contain_text("CPUExecutionProvider")
    expect(details).to_contain_text("FP32 [96, 64]")

    page.get_by_label("Search the graph").fill("gemm")
    expect(page.locator(".node.match")).to_have_count(2)
    page.keyboard.press("Enter")
    expect(source.locator(".selected")).to_contain_text("Gemm")
    details.get_by_role("button", name="Relu").press("Enter")
    expect(source.locator(".selected")).to_contain_text("Relu")
    expect(details).to_be_focused()

    press(source, "Export")
    page.get_by_label("Format").select_option("dot")
    assert downloaded(page, lambda: press(page, "Download")).startswith(b"digraph Source")


def test_a_node_shows_64_bit_integers_unrounded(server, page):
    proto = model("(int64[N] x) => (int64[N] y) { y = Add(x, most) }", most=[2**63 - 2])
    visit(page, server.serve(proto), "graph")
    page.locator(".node.op").click()
    expect(page.get_by_role("region", name="Nodes")).to_contain_text(f"[{2**63 - 2}]")


def test_the_graph_pans_and_zooms(page, trained):
    visit(page, trained, "graph")
    node, canvas = page.locator(".node.output"), page.get_by_role("application")
    start = node.bounding_box()
    canvas.hover(position={"x": 10, "y": 10})
    corner = canvas.bounding_box()
    page.mouse.down()
    page.mouse.move(corner["x"] + 110, corner["y"] + 10)
    page.mouse.up()
    assert node.bounding_box()["x"] == pytest.approx(start["x"] + 100, abs=1)
    canvas.press("ArrowDown")
    assert node.bounding_box()["y"] < start["y"]
    canvas.press("+")
    assert node.bounding_box()["width"] > 1.2 * start["width"]
    press(page, "Fit")
    assert node.bounding_box() == pytest.approx(start, abs=1)


def test_a_large_graph_is_folded_and_search_finds_a_way_in(server, page):
    nodes = "\n".join(f"t{n + 1} = Sin(t{n})" for n in range(600))
    proto = model(f"(float[N] t0) => (float[N] t600) {{ {nodes} }}")
    for n, node in enumerate(proto.graph.node):
        node.name = f"block{n // 60}/step{n}"
    visit(page, server.serve(proto), "graph")
    folded = page.locator(".node.scope")
    expect(folded.first).to_be_attached()
    press(page, "Fit")
    folded.last.click()
    expect(page.locator(".trail button")).to_have_count(2)
    expect(page.locator(".node.op")).to_have_count(60)

    page.get_by_label("Search the graph").fill("step333")
    page.keyboard.press("Enter")
    expect(page.locator(".node.selected")).to_be_in_viewport()
    expect(page.get_by_role("region", name="Nodes")).to_contain_text("block5/step333")


def test_the_report_and_the_optimizer_state_are_shown(page, trained):
    visit(page, trained, "report")
    expect(page.get_by_role("group", name="Ops")).to_contain_text("3 → 2")
    expect(page.get_by_text(trained.engine["batching_reason"])).to_be_visible()
    expect(page.get_by_role("cell", name="verify")).to_be_visible()
    expect(page.get_by_text("Gemm + Relu → FusedGemm")).to_be_visible()
    expect(page.get_by_role("row", name="MatMul CPUExecutionProvider")).to_be_visible()

    follow(page, "Optimizer")
    expect(page.get_by_role("group", name="Step")).to_contain_text("12")
    expect(page.get_by_role("row", name="learning rate")).to_contain_text("not stored")
    row = page.get_by_role("row", name="Accl1___w2")
    expect(row.locator(".histogram rect")).to_have_count(32)
    expect(row.locator(".badge")).to_have_text("3")
    saved = downloaded(page, lambda: press(page, "Download Accl2___w2"))
    np.testing.assert_array_equal(np.load(io.BytesIO(saved)), floats(64, 4) ** 2)


def test_names_stay_text_in_pages_and_in_copied_code(server, page, tmp_path):
    proto = model("(int64[N] x) => (int64[N] y) { y = Neg(x) }")
    proto.graph.input[0].name = proto.graph.node[0].input[0] = proto.graph.node[0].name = MARKUP
    served = server.serve(proto)
    visit(page, served, "overview")
    expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()
    follow(page, "Graph")
    expect(page.locator(".node.input")).to_contain_text("<img src=x")
    expect(page.locator("main img")).to_have_count(0)

    follow(page, "Try it")
    press(page, "Send")
    expect(page.locator(".reply")).to_contain_text("200 OK")
    # More than a JavaScript number holds.
    large = 2**62 + 1
    request = {"inputs": [{"name": MARKUP, "datatype": "INT64", "shape": [1], "data": [large]}]}
    page.get_by_label("Request").fill(json.dumps(request))
    page.keyboard.press("Control+Enter")
    expect(page.locator(".reply")).to_contain_text(f"[{-large}]")
    for language in ("curl", "Python"):
        assert f"[{-large}]" in run_copied(page, language, tmp_path)

    page.get_by_label("Request").fill("{")
    press(page, "Send")
    expect(page.locator(".reply")).to_contain_text("invalid_request")


def test_a_long_request_is_sent_whole_and_copied_as_a_file(server, page, tmp_path):
    graph = "(float[1, 50000] x) => (float[1, 1] y) { y = ReduceMax(x) }"
    visit(page, server.serve(text(graph)), "try")
    expect(page.get_by_label("Request")).not_to_be_editable()
    press(page, "Send")
    expect(page.locator(".reply")).to_contain_text("200 OK")
    saved = downloaded(page, lambda: press(page, "request.json"))
    (tmp_path / "request.json").write_bytes(saved)
    largest = max(json.loads(saved)["inputs"][0]["data"])
    for language in ("curl", "Python"):
        assert str(largest) in run_copied(page, language, tmp_path)


def test_traffic_is_live(server, page):
    served = server.serve(scale(3))
    visit(page, served, "overview")
    rate = page.get_by_role("group", name="Requests per second")
    expect(rate.locator("b")).to_have_text("0")
    for _ in range(20):
        served.infer({"x": floats(1)})
    served.post({"wrong": floats(1)})
    expect(rate).to_contain_text("20 answered")
    wait_for(lambda: served.infer({"x": floats(1)}) and rate.locator("b").inner_text() != "0")
    expect(page.get_by_role("group", name="Mean latency")).to_contain_text(re.compile(r"\d [µm]s"))
    expect(page.get_by_role("group", name="Failures")).to_contain_text("1 in all")


def test_versions_are_picked_and_deleted(server, page):
    served = server.serve(scale(1))
    for factor in (2, 3):
        server.serve(scale(factor), served.name)
    page.goto(f"{server.url}/#/{served.name}")
    picker = page.get_by_label("Version", exact=True)
    expect(picker).to_have_value("3")
    picker.select_option("2")
    page.wait_for_url(f"**/{served.name}/2")
    expect(page.get_by_role("option", name="Version 3 (ready)")).to_be_attached()
    press(page, "Delete")
    press(page.get_by_role("dialog"), "Delete")
    expect(picker).to_have_value("3")
    assert served.metadata()["versions"] == ["1", "3"]

    press(page, "Delete")
    page.get_by_label("all its other versions").check()
    press(page.get_by_role("dialog"), "Delete")
    expect(page.get_by_role("button", name="Drop a model")).to_be_visible()
    assert server.http.get(served.path).status_code == 404


def test_an_alias_is_made_changed_and_removed(server, page):
    served = server.serve(scale(1))
    server.serve(scale(2), served.name)
    listings, held = re.compile(r"/v2/models(\?|$)"), []
    page.route(listings, lambda route: held.append(route))
    visit(page, served, "overview")
    expect(page.get_by_role("button", name="New alias")).to_be_disabled()
    # This lets the held requests go on.
    page.unroute(listings)
    dialog, row = page.get_by_role("dialog"), page.get_by_role("row", name="canary")
    press(page, "New alias")
    dialog.get_by_label("Alias", exact=True).fill("9 lives")
    press(dialog, "Save")
    expect(dialog.get_by_role("alert")).to_contain_text("letter")
    dialog.get_by_label("Alias", exact=True).fill("canary")
    press(dialog, "Save")
    expect(row).to_contain_text("Version 1100%")

    press(page, "Change canary")
    dialog.get_by_label("Weight of version 1").fill("7")
    dialog.get_by_label("Weight of version 2").fill("1")
    press(dialog, "Save")
    expect(row).to_contain_text("Version 187.5%Version 212.5%")
    assert server.http.get(f"{served.path}/aliases/canary").json()["weights"] == {"1": 7, "2": 1}

    press(page, "Remove canary")
    press(dialog, "Remove")
    expect(row).to_have_count(0)
    assert server.http.get(f"{served.path}/aliases/canary").status_code == 404


def test_a_tolerance_is_uploaded_and_the_engines_tried_are_shown(server, page):
    page.goto(server.url)
    files = {"lenient.onnx": mlp().SerializeToString(), "real.npz": npz(x=floats(64, 96))}
    dialog = drop(page, files)
    dialog.get_by_label("Tolerance").fill("0.03")
    press(dialog, "Upload")
    follow(page, "Report")
    expect(page.get_by_text("accepts an error of 0.03")).to_be_visible()
    candidates = server.model("lenient").report["candidates"]
    outcomes = ["chosen" if c["chosen"] else c["rejected"] or "not chosen" for c in candidates]
    expect(page.locator(".candidates td:last-child")).to_have_text(outcomes, ignore_case=True)


def test_a_version_that_was_confined_says_why(page, trained):
    moved = {"confined": True, "confined_reason": MARKUP, "confined_until": "2031-05-06T12:00:00Z"}
    status = trained.status | {"engine": trained.engine | moved}
    page.route("**/status", lambda route: route.fulfill(json=status))
    visit(page, trained, "overview")
    expect(page.get_by_role("note")).to_contain_text(MARKUP)
    expect(page.get_by_role("note")).to_contain_text("2031")
    status.update(trained.status)
    page.reload()
    expect(page.get_by_text("The API process", exact=True)).to_be_visible()
    expect(page.get_by_role("note")).to_have_count(0)


def test_each_key_opens_its_views(start, page, tmp_path):
    server = start("--api-key", "reader", "--admin-key", "owner")
    server.http.headers["Authorization"] = "Bearer owner"
    server.serve(scale(2), "double")

    def enter(key):
        press(page, "Enter key")
        page.get_by_label("API key or admin key").fill(key)
        page.keyboard.press("Enter")

    page.goto(server.url)
    enter("reader")
    page.get_by_role("main").get_by_role("link", name="double").click()
    follow(page, "Try it")
    expect(page.get_by_text("made from the shapes alone")).to_be_visible()
    for language in ("curl", "Python"):
        assert "[2.0]" in run_copied(page, language, tmp_path, TENSORKILN_API_KEY="reader")
    assert "reader" not in page.content()

    follow(page, "Graph")
    expect(page.get_by_role("alert")).to_contain_text("needs the admin key")
    enter("owner")
    expect(page.locator(".node.op")).to_contain_text("Mul")


def test_the_reference_lists_every_route_and_calls_one(server, page, trained):
    page.goto(f"{server.url}/docs")
    paths = server.http.get("/openapi.json").json()["paths"]
    expect(page.locator(".method")).to_have_count(sum(map(len, paths.values())))
    entry = page.locator(".entry", has_text="/versions/{version}/status")
    entry.locator("summary").click()
    entry.get_by_label("name").fill(trained.name)
    entry.get_by_label("version").fill("1")
    press(entry, "Send")
    expect(entry.locator("pre")).to_contain_text(trained.status["sha256"])
    entry.get_by_role("link", name="Status").click()
    expect(page.get_by_role("cell", name="created_at")).to_be_visible()


def test_it_works_under_a_path_prefix(server, page, trained):
    prefix = f"{server.url}/team/ml/"

    def proxy(route):
        url = route.request.url
        if url.startswith(prefix):
            route.continue_(url=url.replace(prefix, f"{server.url}/"))
        else:
            route.abort()

    page.route("**", proxy)
    page.goto(f"{prefix}#/{trained.name}/1/try")
    expect(page.locator(".snippet")).to_contain_text(f"{prefix}v2/models/")
    follow(page, "API")
    expect(page.locator(".method").first).to_be_visible()
    assert page.url == f"{prefix}docs"


def test_a_narrow_screen_never_scrolls_sideways(page, trained):
    page.set_viewport_size({"width": 360, "height": 740})
    visit(page, trained, "")
    for tab in ("Overview", "Graph", "Report", "Optimizer", "Try it"):
        expect(follow(page, tab)).to_have_attribute("aria-current", "page")
        expect(page.locator(".spinner")).to_have_count(0)
        assert page.get_by_role("main").evaluate("main => main.scrollWidth") == 360, tab
    press(page, "Menu")
    page.get_by_role("link", name=f"{trained.name} v1").click()
    expect(page.get_by_role("heading", name=trained.name)).to_be_visible()


def test_the_theme_follows_the_system_until_it_is_switched(server, page):
    def brightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.findall(r"\d+", colour)[0])

    page.emulate_media(color_scheme="dark")
    page.goto(server.url)
    assert brightness() < 50
    press(page, "Switch theme")
    page.reload()
    assert brightness() > 200
