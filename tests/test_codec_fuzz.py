"""Every codec, in this process, on requests that are nearly right."""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from tensorkiln.errors import KilnError
from tensorkiln.protocols.codec import Contract, OtherSignature
from tensorkiln.protocols.oip.grpc import GrpcCodec
from tensorkiln.protocols.oip.grpc_wire import read_request
from tensorkiln.protocols.oip.http import OipCodec
from tensorkiln.protocols.tfserving.examples import RegressCodec
from tensorkiln.protocols.tfserving.predict import PredictCodec
from tensorkiln.tensors import DTYPES, Signature, TensorSpec

datatypes = st.sampled_from(sorted(DTYPES))
small = st.integers(0, 3)
numbers = small | st.sampled_from([-1, 256, 2**63, 2**64, 10**400, 1.0, -0.0, 0.5, 1e39, np.nan])
words = st.sampled_from(["", "x", "[", "a,b", "aGk=", "\ud800", "NaN"])
leaves = numbers | words | st.booleans() | st.none() | st.fixed_dictionaries({"b64": words})
tensors = st.recursive(small, lambda inner: st.lists(inner, min_size=1, max_size=2), max_leaves=6)
values = tensors | st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=2),
    max_leaves=6,
)
shapes = st.lists(small, max_size=2) | st.lists(numbers, max_size=3)
KNOWN = ["classification", "binary_data", "binary_data_size", "binary_data_output", "timeout"]
parameters = st.dictionaries(st.sampled_from([*KNOWN, "priority"]), small | leaves, max_size=1)


def echo_codec(kind, datatype, runtime="onnxruntime"):
    spec = TensorSpec(name="x", datatype=datatype, shape=None)
    signature = Signature(inputs=(spec,), outputs=(spec,))
    return kind(Contract("echo", "1", signature, "serving_default", runtime, False, 1 << 16))


def outcome(codec, message):
    """The reply of a model that gives its input back, or the refusal. All else is a fault."""
    try:
        request = codec.decode(message)
        return codec.encode(request.inputs, request.form)
    except OtherSignature:
        return "another signature"
    except KilnError as error:
        assert error.status in (400, 413)
        return str(error)


def assert_same_at_any_size(codec, document):
    """A body's size picks its parser, and must not change its answer."""
    text = json.dumps(document).encode()
    assert outcome(codec, (text, None)) == outcome(codec, (text + b" " * 5000, None))


@settings(max_examples=200)
@given(datatypes, st.none() | shapes, values, parameters, parameters)
@example("FP32", [0, 2**16], [], {"classification": 2}, {})
def test_oip_json(datatype, shape, data, wanted, own):
    if shape is None:
        shape, first = [], data
        while isinstance(first, list) and first:
            shape, first = [*shape, len(first)], first[0]
    document = {
        "inputs": [{"name": "x", "datatype": datatype, "shape": shape, "data": data}],
        "outputs": [{"name": "x", "parameters": wanted}],
        "parameters": own,
    }
    assert_same_at_any_size(echo_codec(OipCodec, datatype), document)


@settings(max_examples=200)
@given(datatypes, st.sampled_from(["instances", "inputs"]), values, st.sampled_from([0, 1, 2]))
def test_predict(datatype, key, data, naming):
    named = [data, {"x": data}, [{"x": data}, {"x": data}]][naming]
    assert_same_at_any_size(echo_codec(PredictCodec, datatype), {key: named})


@pytest.mark.parametrize("padding", [0, 5000])
@pytest.mark.parametrize(
    ("members", "words"),
    [
        ('"inputs": [1], "inputs": [2]', "the key 'inputs' is given twice"),
        ('"inputs": [NaN], "\\u0069nputs": [2]', "the key 'inputs' is given twice"),
        ('"instances": [{"x": [1]}, {"x": [1], "x": [2]}]', "the key 'x' is given twice"),
        ('"inputs": [1], "other": [{"a": {"a": 1}, "a" : 2}]', "the key 'a' is given twice"),
        ('"inputs": [1], "other": ' + "[" * 64 + "]" * 64, "--max-json-depth"),
        ('"inputs": [1], "other": ' + "[" * 63 + "]" * 63, '{"outputs":[1.0]}'),
        ('"inputs": [1], "a1": {"a1": "a1"}, "a2": "\\"a2\\": {"', '{"outputs":[1.0]}'),
        ('"inputs": [1], "a1": 0, "a2": 0', '{"outputs":[1.0]}'),
    ],
    ids=lambda value: value[:30],
)
def test_repeated_keys_and_depth_by_every_parser(members, words, padding):
    text = f"{{{members}}}{' ' * padding}".encode()
    assert words in str(outcome(echo_codec(PredictCodec, "FP32"), (text, None)))


@settings(max_examples=100)
@given(st.lists(st.dictionaries(words, values, max_size=2), max_size=2))
def test_examples(examples):
    specs = [TensorSpec(name=name, datatype="BYTES", shape=None) for name in ("x", "outputs")]
    signature = Signature(inputs=specs[:1], outputs=specs[1:])
    codec = RegressCodec(Contract("m", "1", signature, "serving_default", "tensorflow", False, 999))
    with suppress(KilnError):
        request = codec.decode((json.dumps({"examples": examples}).encode(), None))
        assert request.inputs["x"].shape == (len(examples),)


@settings(max_examples=300)
@given(datatypes, st.lists(small, max_size=2), st.binary(max_size=12), st.booleans())
@example("BYTES", [1], b"\1\0\0\0\xff", True)
@example("BYTES", [1], b"\1\0\0\0\xff", False)
def test_binary_is_refused_or_comes_back_whole(datatype, shape, data, tensorflow):
    runtime = "tensorflow" if tensorflow else "onnxruntime"
    tensor = {"name": "x", "datatype": datatype, "shape": shape}
    head = json.dumps(
        {
            "inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}],
            "parameters": {"binary_data_output": True},
        }
    ).encode()
    over_http = outcome(echo_codec(OipCodec, datatype, runtime), (head + data, len(head)))
    request = service_pb2.ModelInferRequest(inputs=[tensor], raw_input_contents=[data])
    message = read_request(memoryview(request.SerializeToString()))
    over_grpc = outcome(echo_codec(GrpcCodec, datatype, runtime), message)
    if isinstance(over_http, str):
        assert over_grpc == over_http
    else:
        assert over_http[0][over_http[1] :] == data
        assert service_pb2.ModelInferResponse.FromString(over_grpc).raw_output_contents == [data]


@settings(max_examples=300)
@given(st.sampled_from([2, 5000]), st.lists(st.tuples(st.integers(0, 60), st.integers(0, 255))))
def test_a_damaged_message_is_read_as_protobuf_reads_it(count, damage):
    request = service_pb2.ModelInferRequest(
        id="7",
        inputs=[{"name": "x", "datatype": "FP32", "shape": [count]}],
        outputs=[{"name": "x", "parameters": {"classification": {"int64_param": 1}}}],
        raw_input_contents=[bytes(4 * count)],
    )
    data = bytearray(request.SerializeToString())
    for index, byte in damage[:3]:
        data[index % len(data)] = byte
    with suppress(KilnError):
        message = read_request(memoryview(data))
        message.fields()
        theirs = service_pb2.ModelInferRequest.FromString(bytes(data))
        assert [*map(bytes, message.raw)] == theirs.raw_input_contents
        outcome(echo_codec(GrpcCodec, "FP32"), message)
