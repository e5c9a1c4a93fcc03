"""An upload past a limit gets a quick refusal that names the flag, however it is built."""

import bz2
import gzip
import io
import struct
import tarfile
import zipfile

import numpy as np
import onnx
import pytest

from tests.networks import floats, model, scale, text, zipped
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
    """None stands for a folder, and a name for a hard link."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.pax_headers, data = headers, b""
            if content is None:
                member.type = tarfile.DIRTYPE
            elif isinstance(content, str):
                member.type, member.linkname = tarfile.LNKTYPE, content
            else:
                member.size, data = len(content), content
            archive.addfile(member, io.BytesIO(data))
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


def ir_chain(count):
    nodes = "".join(f"  %{i + 1} : Tensor = aten::neg(%{i})\n" for i in range(count))
    return f"graph(%0 : Tensor):\n{nodes}  return (%{count})"


def with_index_repeated(times):
    """A zip that says it has one entry."""
    archive = zipped({"a": b""})
    start = archive.index(b"PK\x01\x02")
    index, end = archive[start:-22] * times, bytearray(archive[-22:])
    struct.pack_into("<I", end, 12, len(index))
    return archive[:start] + index + end


def with_stated(archive, *, size=None, packed_size=None):
    """A zip whose last entry lies."""
    edited = bytearray(archive)
    for offset, value in ((20, packed_size), (24, size)):
        if value is not None:
            struct.pack_into("<I", edited, archive.rindex(b"PK\x01\x02") + offset, value)
    return bytes(edited)


def endless_bzip2():
    """A zip entry of one byte, it says, whose blocks are 45 MB of zeros each."""
    bits = "".join(f"{byte:08b}" for byte in bz2.compress(bytes(45_000_000)))
    block = bits[32 : bits.index(f"{0x177245385090:048b}")]
    stream = b"BZh9" + int(block * 400, 2).to_bytes(len(block) * 50)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("zeros", stream)
        archive.infolist()[0].compress_type = zipfile.ZIP_BZIP2
    return with_stated(buffer.getvalue(), size=1)


def nested(depth):
    archive = zipped(with_model({}))
    for level in range(depth):
        archive = (zipped if level % 2 else tarred)({"inner": archive})
    return archive


def pax_chain(count):
    header = tarfile.TarInfo("header")
    header.type, header.size = tarfile.XHDTYPE, MIB // 2
    return gzip.compress(header.tobuf() + bytes(header.size)) * count


TORCHSCRIPT = {"m/constants.pkl": b"", "m/code/m.py": b""}
PAST = {
    "zip entries": (lambda: zipped(with_model(empty(20))), "--max-files"),
    "tar entries": (lambda: tarred(with_model(empty(20))), "--max-files"),
    "tar folders": (lambda: tarred(empty(21, None)), "--max-files"),
    "zip size": (lambda: zipped(with_model({"zeros": bytes(MIB)})), "--max-unpacked"),
    "tar size": (lambda: tarred(with_model({"zeros": bytes(MIB)})), "--max-unpacked"),
    "tar links": (lambda: tarred({"zeros": bytes(MIB // 2), "twin": "zeros"}), "--max-unpacked"),
    "tar headers": (lambda: tarred(empty(9), comment="x" * (MIB // 8)), "--max-unpacked"),
    "TorchScript size": (lambda: zipped(TORCHSCRIPT | {"m/data/0": bytes(2 * MIB)}), "--max-unp"),
    "TorchScript in a zip": (
        lambda: zipped({"m.pt": zipped(TORCHSCRIPT | {"m/data/0": bytes(2 * MIB)})}),
        "--max-unpacked",
    ),
    "zip index": (lambda: with_index_repeated(2_000_000), "--max-files"),
    "IR nodes": (lambda: ir_chain(101), "--max-nodes"),
    "nodes": (lambda: chain(101), "--max-nodes"),
    "nodes by calls": (lambda: calls(depth=6, width=50), "--max-nodes"),
    "GraphDef nodes": (lambda: graph_def(101), "--max-nodes"),
    "nested calls": (lambda: calls(depth=2000, width=1), "--max-nesting"),
    "nested branches": (lambda: branches(7), "--max-nesting"),
}


@pytest.mark.parametrize("case", PAST)
def test_past_a_limit(server, case):
    if framework := {"GraphDef nodes": "tensorflow", "IR nodes": "torch"}.get(case):
        pytest.importorskip(framework)
    make, flag = PAST[case]
    code, message = server.refusal(make())
    assert (code, flag in message) == ("compile_limit", True), message


@pytest.mark.parametrize("part", ["samples", "checkpoint"])
def test_the_limits_hold_for_the_other_parts(server, part):
    files = {"model": scale(2).SerializeToString(), part: zipped({"x.npy": bytes(2 * MIB)})}
    code, message = server.refusal(files=files)
    assert (code, "--max-unpacked" in message) == ("compile_limit", True), message


FIRST, NOTHING = gzip.compress(tarfile.TarInfo("first").tobuf()), gzip.compress(b"")
HOSTILE = {
    "empty gzip streams": (lambda: NOTHING * 1_000_000, "tiny gzip streams"),
    "tiny gzip streams": (lambda: FIRST + gzip.compress(b"\0") * 1_000_000, "tiny gzip streams"),
    "padded gzip": (lambda: NOTHING + bytes(64 * MIB), "not a whole tar archive"),
    "padded tar": (lambda: FIRST + gzip.compress(bytes(MIB)) * 20_000, "padding"),
    "chained tar headers": (lambda: pax_chain(5000), "a header of"),
    "wrong checksum": (
        lambda: tarred(with_model({"w": floats(9999).tobytes()}))[:-8] + bytes(8),
        "incorrect data check",
    ),
    "nested archives": (lambda: nested(200), "an archive within the upload"),
    "understated size": (lambda: with_stated(zipped({"a": bytes(8 * MIB)}), size=1), "CRC"),
    "understated bzip2": (endless_bzip2, "CRC"),
    "overstated packed size": (lambda: with_stated(zipped({"a": b""}), packed_size=MIB), "overlap"),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_an_archive_made_to_waste_time_or_memory(server, case):
    make, cause = HOSTILE[case]
    code, message = server.refusal(make())
    assert (code in ("invalid_model", "unknown_format"), cause in message) == (True, True), message


def test_a_tar_from_a_parallel_compressor_padded_for_tape(server):
    tar = gzip.decompress(tarred(with_model({"._litter": bytes(99_999), "notes": b"notes"})))
    blocks = (gzip.compress(tar[start : start + 1000]) for start in range(0, len(tar), 1000))
    served = server.serve(b"".join(blocks) + bytes(10240))
    assert served.infer({"x": np.float32([3])})["y"] == 6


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
