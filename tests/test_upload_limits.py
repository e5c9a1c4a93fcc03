"""An upload past a limit gets a quick refusal that names the flag, however it is built."""

import gzip
import io
import tarfile

import numpy as np
import onnx
import pytest

from tests.networks import model, scale, text, zipped
from tests.server import Server

MIB = 1 << 20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A refusal that came only after the work would run into the caps on time and memory."""
    caps = ("--compile-timeout", "10", "--compile-memory", "1GiB")
    limits = ("--max-files", "20", "--max-unpacked", "1MiB", "--max-nodes", "100")
    strict = Server(tmp_path_factory.mktemp("strict"), *caps, *limits, "--max-nesting", "6")
    yield strict
    strict.stop()
    assert "Traceback" not in strict.log, strict.log


def tarred(files, **headers):
    """None stands for a folder."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.pax_headers, member.size = headers, len(content or b"")
            member.type = tarfile.DIRTYPE if content is None else tarfile.REGTYPE
            archive.addfile(member, io.BytesIO(content or b""))
    return buffer.getvalue()


def with_model(files):
    return {"model.onnx": scale(2).SerializeToString()} | files


def chain(count):
    nodes = "\n".join(f"t{i + 1} = Neg(t{i})" for i in range(count))
    return model(f"(float[N] t0) => (float[N] t{count}) {{ {nodes} }}")


def calls(depth, width):
    """Functions that each call the next one `width` times."""
    header = '<domain: "f", opset_import: ["" : 21, "f" : 1]>'
    functions = [f"{header} f0 (t0) => (t1) {{ t1 = Neg(t0) }}"]
    for level in range(1, depth):
        nodes = "\n".join(f"t{i + 1} = f.f{level - 1}(t{i})" for i in range(width))
        functions.append(f"{header} f{level} (t0) => (t{width}) {{ {nodes} }}")
    graph = f"(float[N] x) => (float[N] y) {{ y = f.f{depth - 1}(x) }}"
    proto = model("\n".join([graph, *functions]))
    proto.opset_import.add(domain="f", version=1)
    return proto


def branches(depth):
    body = "y0 = Neg(x)"
    for i in range(depth):
        other = f"else_branch = e () => (float[N] e{i}) {{ e{i} = Abs(x) }}"
        body = f"y{i + 1} = If(c) <{other}, then_branch = t () => (float[N] y{i}) {{ {body} }}>"
    return text(f"(float[N] x, bool c) => (float[N] y{depth}) {{ {body} }}")


def graph_def(count):
    return "".join(f'node {{ name: "n{i}" op: "NoOp" }}\n' for i in range(count))


def empty(count, content=b""):
    return dict.fromkeys(map(str, range(count)), content)


TORCHSCRIPT = {"m/constants.pkl": b"", "m/code/m.py": b""}
PAST = {
    "zip entries": (lambda: zipped(with_model(empty(20))), "--max-files"),
    "tar entries": (lambda: tarred(with_model(empty(20))), "--max-files"),
    "tar folders": (lambda: tarred(empty(21, None)), "--max-files"),
    "zip size": (lambda: zipped(with_model({"zeros": bytes(MIB)})), "--max-unpacked"),
    "tar size": (lambda: tarred(with_model({"zeros": bytes(MIB)})), "--max-unpacked"),
    "tar headers": (lambda: tarred(empty(9), comment="x" * (MIB // 8)), "--max-unpacked"),
    "TorchScript size": (lambda: zipped(TORCHSCRIPT | {"m/data/0": bytes(2 * MIB)}), "--max-unp"),
    "nodes": (lambda: chain(101), "--max-nodes"),
    "nodes by calls": (lambda: calls(depth=6, width=50), "--max-nodes"),
    "GraphDef nodes": (lambda: graph_def(101), "--max-nodes"),
    "nested calls": (lambda: calls(depth=2000, width=1), "--max-nesting"),
    "nested branches": (lambda: branches(7), "--max-nesting"),
}


@pytest.mark.parametrize("case", PAST)
def test_past_a_limit(server, case):
    if "GraphDef" in case:
        pytest.importorskip("tensorflow")
    make, flag = PAST[case]
    code, message = server.refusal(make())
    assert (code, flag in message) == ("compile_limit", True), message


def test_at_the_limits(server):
    x = np.float32([3])
    assert server.serve(zipped(with_model(empty(19)))).infer({"x": x})["y"] == 6
    assert server.serve(tarred(with_model({"zeros": bytes(MIB - 4096)}))).infer({"x": x})["y"] == 6
    assert server.serve(chain(100)).infer({"t0": x})["t100"] == 3
    assert server.serve(calls(depth=6, width=1)).infer({"x": x})["y"] == -3
    assert server.serve(branches(6)).infer({"x": x, "c": np.True_})["y6"] == -3


def test_a_tar_header_is_not_read_whatever_its_size(server):
    header = tarfile.TarInfo("header")
    header.type, header.size = tarfile.XHDTYPE, 4 << 30
    first = tarfile.TarInfo("first").tobuf()
    code, message = server.refusal(gzip.compress(first + header.tobuf()))
    assert (code, "a header of 4,294,967,296 bytes" in message) == ("invalid_model", True)


@pytest.mark.parametrize("encoding", ["text", "protobuf"])
def test_nesting_that_no_parser_would_survive(server, encoding):
    def field(tag, content):
        size = onnx.TensorProto(raw_data=content).SerializeToString()[1:]
        return bytes([tag]) + size

    content = b""
    for _ in range(1000):  # A graph's node's attribute's graph.
        content = field(0x0A, field(0x2A, field(0x32, content)))
    upload = branches(5000) if encoding == "text" else b"\x08\x0a" + field(0x3A, content)
    code, message = server.refusal(upload)
    assert (code, "crashed" in message) == ("invalid_model", False), message
