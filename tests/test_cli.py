"""The commands, against a real server. Most run in this process, which saves a second each."""

import io
import json
import os
import pty
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest

from tensorkiln import cli
from tensorkiln.cli.commands import doctor
from tests.networks import model
from tests.stand import Stand

MODELS = Path(__file__).parent.parent / "models"
FAHRENHEIT = MODELS / "fahrenheit.onnxtxt"
COMMAND = [sys.executable, "-m", "tensorkiln"]


@pytest.fixture
def run(server, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("TENSORKILN_URL", server.url)
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, code=0, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["tensorkiln", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as ended:
            cli.main()
        out, err = capsys.readouterr()
        assert (ended.value.code or 0) == code, err
        return json.loads(out) if "--json" in arguments else out + err

    return run_command


def rows(text):
    return [line.split() for line in text.splitlines()]


def test_a_rollout(run, tmp_path):
    path = tmp_path / "cli rollout.onnxtxt"
    path.write_bytes(FAHRENHEIT.read_bytes())
    shown = run("upload", path)
    assert rows(shown)[0] == ["cli-rollout:1", "ready"]
    assert ["input", "celsius", "FP32", "[-1]"] in rows(shown)
    second = run("upload", "cli-rollout", "--no-promote", "--output", "scaled", path, "--json")
    assert second["options"] == {"promote": False, "output": ["scaled"]}

    run("alias", "cli-rollout", "default", "1")
    changed = run("alias", "cli-rollout", "default", "1=3", "2=1")
    assert "To undo: tensorkiln alias cli-rollout default 1=100" in changed
    assert ["default", "2", "25%"] in rows(run("alias", "cli-rollout"))
    assert any(row[:2] == ["cli-rollout", "1"] and "75%" in row for row in rows(run("list")))
    assert run("delete", "cli-rollout:2", "--json", code=1)["code"] == "conflict"
    run("alias", "cli-rollout", "default", "1=90", "2", code=2)
    run("alias", "cli-rollout", "default", "--delete")
    run("delete", "cli-rollout:", code=2)
    assert run("delete", "cli-rollout", "--json")["deleted"] == ["1", "2"]


def test_inputs_in_every_form(run):
    run("upload", "cli-f", FAHRENHEIT)
    celsius = np.float32([-40, 0, 100])
    np.save("x.npy", celsius)
    np.savez("x.npz", celsius=celsius)
    Path("x.json").write_text('{"celsius": [-40, 0, 100]}', "utf-16")
    request = MODELS / "fahrenheit.request.json"
    for form in ("celsius=x.npy", "x.npy", "x.npz", "x.json", request, "celsius=[-40,0,100]", "-"):
        reply = run("infer", "cli-f", "--json", form, stdin=b"[-40, 0, 100]")
        assert reply["outputs"][0]["data"] == [-40, 32, 212]
    run("infer", "cli-f", "x.npy", "-o", "y.npy")
    assert np.load("y.npy").tolist() == [-40, 32, 212]
    assert "fahrenheit  FP32" in run("infer", "cli-f")

    for form, words in (
        ("celsius=absent.npy", "neither a file nor JSON"),
        ("celsius=[1,", "is not .npy, .npz or JSON"),
        ("celsius=[1e999]", "out of range"),
        ("kelvin=[1]", "takes 'celsius'"),
    ):
        assert words in run("infer", "cli-f", form, code=1)


def test_a_negative_number_is_an_input_and_not_a_flag(run):
    negation = model("(float x) => (float y) { y = Neg(x) }")
    Path("cli-neg.onnx").write_bytes(negation.SerializeToString())
    run("upload", "cli-neg.onnx")
    for number, shown in (("-5", "5."), ("-1e3", "1000."), ("-Infinity", "inf")):
        assert run("infer", "cli-neg", number).split()[-1] == shown
    assert "unrecognized arguments: -x" in run("infer", "cli-neg", "-x", code=2)


def test_graph_and_bench(run):
    run("upload", "cli-f", FAHRENHEIT)
    assert [row[1] for row in rows(run("graph", "cli-f", "--stage", "source"))[2:]] == [
        *("Input", "Mul", "Add", "Output")
    ]
    run("graph", "cli-f", "-o", "graph.dot")
    assert Path("graph.dot").read_text().startswith("digraph")
    result = run("bench", "cli-f", "-s", "0.2", "-c", "2", "--json")
    assert result["requests"] >= 2
    assert not result["failures"]


def test_exit_codes(run):
    Path("cli-bad.txt").write_text("words")
    failed = run("upload", "cli-bad.txt", "--json", code=1)
    assert (failed["code"], failed["version"]) == ("unknown_format", "1")
    assert "unknown_format" in run("status", "cli-bad", "--wait", code=1)
    assert "absent.onnx: No such file" in run("upload", "absent.onnx", code=1)
    assert "error: --port: " in run("serve", "--port", "many", code=2)
    assert "error: --device: 'tpu'" in run("upload", FAHRENHEIT, "--device", "tpu", code=2)
    assert "the name comes first" in run("upload", "cli-bad.txt", FAHRENHEIT, code=2)
    assert "any more files" in run("upload", "cli-bad", FAHRENHEIT, "cli-bad.txt", code=2)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        assert "cannot connect" in run(
            "list", "--url", f"127.0.0.1:{unheard.getsockname()[1]}", code=3
        )


def test_status_ranks_the_candidates(run):
    status = run("upload", "cli-f", FAHRENHEIT, "--json")
    base = {"runtime": "r", "chosen": False, "rejected": None, "agreement": None}
    status["report"]["candidates"] = [
        base | {"name": "a", "precision": "fp32", "items_per_second": 100.0, "error": 0.0},
        base | {"name": "b", "precision": "int8", "items_per_second": 350.0, "error": 0.16},
    ]
    status["report"]["candidates"][0].update(chosen=True)
    status["report"]["candidates"][1].update(agreement=0.9375, rejected="too far off")
    answer = json.dumps(status | {"engine": None}).encode()
    with Stand(lambda _: (200, {}, answer)) as stand:
        shown = rows(run("status", "cli-f", "--url", stand.url))
    assert shown[-2:] == [
        ["b", "r", "int8", "350", "3.50x", "0.16", "93.8%", "too", "far", "off"],
        ["a", "r", "fp32", "100", "1.00x", "0", "chosen"],
    ]


def test_a_models_text_stays_text(run, server):
    nasty = "\x1b]0;title\x07[red]:smile:\u202e\x9b\nend"
    model = onnx.parser.parse_model(FAHRENHEIT.read_text())
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].name = nasty
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([1]), f"Accl___{nasty}"))
    onnx.save(model, "nasty.onnx")
    spelled = r"\x1b]0;title\x07[red]:smile:\u202e\x9b\nend"

    # Once on a real terminal, where the progress bar and the colours are on.
    ours, theirs = pty.openpty()
    terminal = {"TERM": "xterm", "COLUMNS": "200", "TENSORKILN_URL": server.url}
    command = [*COMMAND, "upload", "cli-nasty", "nasty.onnx"]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | terminal):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert b"uploading" in shown
    assert spelled.encode() in shown
    assert b"\x07" not in shown

    answer = json.dumps({"error": nasty, "code": nasty}).encode()
    with Stand(lambda _: (400, {}, answer)) as stand:
        refused = run("list", "--url", stand.url, code=1)
    for text in (run("graph", "cli-nasty"), run("optimizer", "cli-nasty"), refused):
        assert spelled in text
        assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_command_has_help(run, command):
    assert run(command, "--help").startswith(f"usage: tensorkiln {command} ")


def test_help_loads_no_library():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in loaded
    assert not loaded & {"numpy", "pydantic", "httpx", "rich"}


def test_doctor_tells_absent_from_broken(run, monkeypatch, tmp_path):
    (tmp_path / "broken.py").write_text("raise ImportError('libbroken.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    extras = {name: ("tests", name) for name in ("numpy", "broken", "nowhere")}
    monkeypatch.setattr(doctor, "_EXTRAS", extras)
    checks = {check["name"]: check for check in run("doctor", "--json", code=1)["checks"]}
    states = [checks[name]["state"] for name in ("providers", *extras)]
    assert states == ["ok", "ok", "failed", "absent"]
    assert "libbroken.so" in checks["broken"]["detail"]
    assert {"gpu", "gpu libraries", "landlock", "seccomp"} <= checks.keys()
    assert all(bool(check["remedy"]) == (check["state"] != "ok") for check in checks.values())
