"""A stencil gives what its codec gives, to the bit, or gives up."""

import json
from contextlib import ExitStack, suppress
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tensorkiln.protocols.codec import Contract
from tensorkiln.protocols.oip.http import OipCodec
from tensorkiln.protocols.stencils import BinaryStencil, JsonStencil, Misfit, ReplyStencil
from tensorkiln.protocols.tfserving.predict import PredictCodec
from tensorkiln.tensors import DTYPES, Signature, TensorSpec
from tests.networks import model
from tests.server import encode_request
from tests.sockets import Wire, request_bytes

NUMERIC = [name for name, dtype in DTYPES.items() if dtype.kind in "fiu"]
ALPHABET = b'0019-+.eE ,[]"\\:{}\n\0'
ODD = [
    *("0", "-0", "-0.0", "1.0", "1e2", "1E-400", "1e39", "1e400", "65520", "16777217", "-1", "256"),
    *(str(2**63), str(2**64), str(-(2**63) - 1), "0.1", "01", "+1", "1.", ".5", "1 2", "", " 7 "),
    *("NaN", "null", "true", '"1"', "[1]", "1,2", "1]", "[1", "1],[2", "\0", "\f1"),
]


def codec_for(kind, datatype, rank=2):
    a, b = (TensorSpec(name=name, datatype=datatype, shape=(-1,) * rank) for name in "ab")
    signature = Signature(inputs=[a, b], outputs=[a, b])
    return kind(Contract("m%s", "1", signature, "serving_default", "onnxruntime", True, 10**6))


def body_for(kind, datatype, values):
    a, b = ",".join(values[:2]), ",".join(values[2:])
    if kind is PredictCodec:
        return f'{{"instances": [{{"b": [{b}], "a": [{a}]}}]}}'.encode()
    described = f'"datatype": "{datatype}", "shape": [1, 2]'
    return (
        f'{{"id": "[1,2]", "inputs": [{{"data": [[{a}]], "name": "a", {described}}},'
        f'{{"name": "b", {described}, "data": [{b}]}}]}}'
    ).encode()


def bits(tensors):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in tensors.items()}


def joined(many):
    return {name: np.concatenate([each[name] for each in many]) for name in many[0]}


@pytest.mark.parametrize("kind", [OipCodec, PredictCodec])
@pytest.mark.parametrize("datatype", NUMERIC)
def test_odd_values_are_read_as_by_the_codec_or_not_at_all(kind, datatype):
    codec, plain = codec_for(kind, datatype), body_for(kind, datatype, "1212")
    stencil = JsonStencil(codec, plain, codec.decode((plain, None)))
    taken = set()
    for value in ODD:
        for place in range(4):
            values = ["3", "4", "5", "6"]
            values[place] = value
            bodies = [plain, body_for(kind, datatype, values), plain]
            try:
                inputs, _ = stencil.read(bodies)
            except Misfit:
                continue
            taken.add(value)
            expected = joined([codec.decode((body, None)).inputs for body in bodies])
            assert bits(inputs) == bits(expected), value
    assert {"0", " 7 "} <= taken


@pytest.mark.parametrize("first", [True, False])
def test_each_reply_gets_the_id_of_its_request(first):
    def body(text):
        inputs = json.loads(body_for(OipCodec, "FP32", "1234"))["inputs"]
        members = [f'"id":"{text}"', f'"inputs":{json.dumps(inputs)}']
        return ("{" + ",".join(members if first else members[::-1]) + "}").encode()

    codec = codec_for(OipCodec, "FP32")
    request = codec.decode((body("1"), None))
    reader = JsonStencil(codec, body("1"), request)
    writer = ReplyStencil(codec, request.inputs, request.form, reader.tag)
    bodies = [body(text) for text in ("", "a b/%s", "[1],{}", "x" * 500)]
    inputs, tags = reader.read(bodies)
    decoded = [codec.decode((each, None)) for each in bodies]
    assert writer.write(inputs, 4, tags) == [codec.encode(d.inputs, d.form) for d in decoded]
    for text in ("é", "\\u0041", "\t", 'a","outputs":[{"name":"a"}],"z":"'):
        with pytest.raises(Misfit):
            reader.read([body("1"), body(text)])


@pytest.mark.parametrize("kind", [OipCodec, PredictCodec])
@pytest.mark.parametrize("datatype", ["FP32", "INT8"])
def test_a_batch_of_altered_requests_is_answered_as_by_the_codec_or_not_at_all(kind, datatype):
    codec, plain = codec_for(kind, datatype), body_for(kind, datatype, ["1", "20", "-3", "4"])
    request = codec.decode((plain, None))
    reader = JsonStencil(codec, plain, request)
    writer = ReplyStencil(codec, request.inputs, request.form, reader.tag)
    random, taken = Random(0), 0

    def altered():
        at, other = (random.randrange(len(reader.prefix), len(plain)) for _ in range(2))
        piece = random.choice([b"", plain[other : other + 9], bytes([random.choice(ALPHABET)])])
        body = plain[:at] + piece + plain[at + random.randrange(3) :]
        return body if body.endswith(reader.suffix) else plain

    for _ in range(10_000):
        bodies = [altered(), altered()]
        with suppress(Misfit):
            inputs, tags = reader.read(bodies)
            replies = writer.write(inputs, 2, tags)
            decoded = [codec.decode((body, None)) for body in bodies]
            assert replies == [codec.encode(each.inputs, each.form) for each in decoded], bodies
            taken += bodies != [plain, plain]
    assert taken > 50


def test_two_broken_requests_do_not_make_two_whole_ones():
    spec = TensorSpec(name="x", datatype="FP32", shape=(-1, 2))
    signature = Signature(inputs=[spec], outputs=[spec])
    codec = PredictCodec(Contract("m", "1", signature, "serving_default", "onnxruntime", True, 99))
    plain = b'{"inputs":[[1,2]]}'
    stencil = JsonStencil(codec, plain, codec.decode((plain, None)))
    for halves in (b"[[1,2]],[[3", b"4]]"), (b"[[1,2]]\0[[3,4]]", b""), (b"[[1,2,3]]", b"[[4]]"):
        with pytest.raises(Misfit):
            stencil.read([b'{"inputs":%s}' % half for half in halves])


@st.composite
def batches(draw):
    datatype = draw(st.sampled_from(NUMERIC))
    shape = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    one = st.fixed_dictionaries(dict.fromkeys("ab", arrays(DTYPES[datatype], tuple(shape))))
    return datatype, len(shape), draw(st.lists(one, min_size=1, max_size=3))


@settings(max_examples=150)
@given(batches(), st.sampled_from(["binary", "JSON", "instances", "inputs"]))
def test_replies_are_written_as_by_the_codec(batch, form):
    datatype, rank, many = batch
    many = [dict(sorted(each.items())) for each in many]
    ones = {name: np.ones_like(array) for name, array in many[0].items()}
    if form in ("binary", "JSON"):
        codec = codec_for(OipCodec, datatype, rank)
        body, headers = encode_request(ones, form == "binary")
        message = body, next(map(int, headers.values()), None)
    else:
        codec = codec_for(PredictCodec, datatype, rank)
        columns = {name: array.tolist() for name, array in ones.items()}
        rows = [dict(zip("ab", row, strict=True)) for row in zip(*columns.values(), strict=True)]
        message = json.dumps({form: rows if form == "instances" else columns}).encode(), None
    request = codec.decode(message)
    try:
        if form == "binary":
            bodies = [encode_request(each, True)[0] for each in many]
            assert bits(BinaryStencil(codec, message, request).read(bodies)[0]) == bits(
                joined(many)
            )
        replies = ReplyStencil(codec, ones, request.form).write(joined(many), len(many), [])
    except Misfit:
        finite = all(np.isfinite(array).all() for array in joined(many).values())
        # The rows of two outputs alternate, and one byte is soon found twice.
        excused = (form == "instances" and len(ones["a"]) > 1) or ones["a"].nbytes == 1
        assert excused or (form != "binary" and not finite)
    else:
        assert replies == [codec.encode(each, request.form) for each in many]


def test_the_express_answers_each_request_as_the_general_lane_does(server):
    graph = "(float[N, 2] a, float[N, 2] b) => (float[N, 2] y) { y = Div(a, b) }"
    served = server.serve(model(graph))
    paths = {OipCodec: f"{served.path}/infer", PredictCodec: f"/v1/models/{served.name}:predict"}
    with ExitStack() as stack:
        wires = [stack.enter_context(Wire(server)) for _ in range(3)]
        for kind, path in paths.items():
            for turn, value in enumerate(["1"] * 30 + ODD):
                values = [(str(turn), "1", "2", "3"), ("1", "2", "3", value), ("7", "8", "9", "5")]
                bodies = [body_for(kind, "FP32", each) for each in values]
                for wire, body in zip(wires, bodies, strict=True):
                    wire.send(request_bytes(path, body))
                for wire, body in zip(wires, bodies, strict=True):
                    status, _, answer = wire.reply()
                    general = server.http.post(f"{path}?general", content=body)
                    assert (status, answer) == (general.status_code, general.content)
