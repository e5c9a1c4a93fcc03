"""Damaged uploads are served or refused with a reason, and never crash what opens them."""

import copy
import io
import random
import tarfile
import zipfile
from contextlib import suppress

import onnx
import pytest
from google.protobuf import json_format, text_format

from tensorkiln.documents import UploadLimits
from tensorkiln.errors import CompileError
from tensorkiln.formats.detect import detect
from tests.fuzz import assert_tells_no_path, mutated, seeds
from tests.networks import floats, model, npz

LIMITS = UploadLimits(unpacked=1 << 20, files=100, nodes=1000, nesting=10)
GRAPH = """(float[N, 2] x, bool c) => (float[N, 2] y) {
    h = MatMul(x, w)
    y = If(c) <then_branch = t () => (float[N, 2] a) { a = Softmax <axis = 1> (h) },
               else_branch = e () => (float[N, 2] b) { b = Neg(h) }>
}"""
PROTO = model(GRAPH, w=(2, 2))
NUMBERS = [-1, 0, 1, 2, 3, 7, 8, 16, 99, 2**31 - 1]
NAMES = ["", "x", "y", "w", "h", "Identity", "Loop", "Constant", "ZipMap", "ai.onnx.ml", "\0\n"]
ONNX = PROTO.SerializeToString()
GRAPH_DEF = b"""node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
node { name: "y" op: "Square" input: "x" attr { key: "T" value { type: DT_FLOAT } } }"""
IR = b"graph(%x : Float(2, 2)):\n  %y : Tensor = aten::relu(%x)\n  return (%y)\n"


def zipped(files, method=zipfile.ZIP_DEFLATED):
    """With no dates, so that a seed always means the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return buffer.getvalue()


def tarred(mode, form):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, format=form) as archive:
        member = tarfile.TarInfo("földer/" * 20 + "model.onnx")
        member.size = len(ONNX)
        archive.addfile(member, io.BytesIO(ONNX))
    content = buffer.getvalue()
    return content[:4] + bytes(4) + content[8:] if mode == "w:gz" else content[:3072]


MODELS = {
    "onnx": ONNX,
    "onnxtxt": onnx.printer.to_text(PROTO).encode(),
    "textproto": text_format.MessageToBytes(PROTO),
    "json": json_format.MessageToJson(PROTO).encode(),
    "zip": zipped({"m/model.onnx": ONNX, "m/notes.txt": b"notes"}),
    "tar.gz": tarred("w:gz", tarfile.GNU_FORMAT),
    "graphdef": GRAPH_DEF,
    "ir": IR,
}
LOOKALIKES = {
    "bzip2 zip": zipped({"model.onnx": ONNX}, zipfile.ZIP_BZIP2),
    "lzma zip": zipped({"model.onnx": ONNX}, zipfile.ZIP_LZMA),
    "tar": tarred("w", tarfile.PAX_FORMAT),
    "torchscript": zipped({"m/constants.pkl": b"", "m/code/m.py": b"", "m/data.pkl": b"\x80\x02"}),
    "checkpoint": zipped({"m/data.pkl": b"\x80\x02}q\x00."}),
    "keras": zipped({"config.json": b'{"class_name": "Sequential"}', "model.weights.h5": b""}),
    "savedmodel": zipped({"1/saved_model.pb": b"\x08\x01\x12\x02\x12\x00"}),
    "tflite": b"\x1c\0\0\0TFL3" + bytes(40),
    "hdf5": b"\x89HDF\r\n\x1a\n" + bytes(88),
}
EVERY = MODELS | LOOKALIKES


@pytest.mark.parametrize("kind", EVERY)
# Protobuf warns of a wrong escape in text and reads on, but pytest would raise the warning.
@pytest.mark.filterwarnings("ignore:invalid (octal )?escape sequence:DeprecationWarning")
def test_detection_names_a_format_or_a_fault(kind, tmp_path):
    path = tmp_path / "upload"
    for seed in seeds(100):
        path.write_bytes(mutated(EVERY[kind], random.Random(seed)))
        try:
            assert detect({"model": path}, tmp_path / str(seed), LIMITS).path.is_file()
        except CompileError as refusal:
            assert_tells_no_path(str(refusal))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


def assert_settled(replies):
    for reply in replies.values():
        assert_tells_no_path(reply.text)
    # A fault in a runtime's native code is named by its signal, and is what the sandbox is for.
    faults = {
        seed: reply.text[:300]
        for seed, reply in replies.items()
        if reply.status_code not in (201, 400, 422) or "server's log" in reply.text
    }
    assert not faults


@pytest.mark.parametrize("kind", EVERY)
def test_a_compile_ends_in_a_model_or_a_reason(server, kind):
    count = 2 if kind in MODELS else 1
    uploads = {seed: mutated(EVERY[kind], random.Random(seed)) for seed in seeds(count)}
    assert_settled({seed: server.upload(content) for seed, content in uploads.items()})


def altered(proto, rng):
    """A file that parses, with a few of its fields cleared or changed."""
    proto = copy.deepcopy(proto)
    for _ in range(rng.randint(1, 4)):
        alter_a_field(proto, rng)
    return proto


def alter_a_field(proto, rng):
    def places(message):
        for field, value in message.ListFields():
            yield message, field
            if field.message_type:
                for child in value if field.is_repeated else [value]:
                    yield from places(child)

    message, field = rng.choice(list(places(proto)))
    value = getattr(message, field.name)
    old = value[0] if field.is_repeated else value
    choices = {int: NUMBERS, str: NAMES, bytes: [b"", b"\xff" * 3]}.get(type(old))
    if field.is_repeated and rng.random() < 0.3:
        value.append(old)
    elif not choices or rng.random() < 0.3:
        message.ClearField(field.name)
    elif field.is_repeated:
        value[rng.randrange(len(value))] = rng.choice(choices)
    else:
        # An enum takes only its own numbers.
        with suppress(ValueError):
            setattr(message, field.name, rng.choice(choices))


def test_graphs_that_make_no_sense(server):
    uploads = {seed: altered(PROTO, random.Random(seed)) for seed in seeds(12)}
    assert_settled({seed: server.upload(proto) for seed, proto in uploads.items()})


def test_damaged_samples(server):
    samples = npz(x=floats(2, 2), c=True)
    parts = {seed: mutated(samples, random.Random(seed)) for seed in seeds(6)}
    assert_settled(
        {seed: server.upload(files={"model": ONNX, "samples": parts[seed]}) for seed in parts}
    )
