"""The short cuts that long JSON takes."""

import json

import msgspec
import numpy as np
import pytest

from tensorkiln.errors import KilnError
from tensorkiln.protocols.codec import Contract, Laborious
from tensorkiln.protocols.json_bulk import Bulk
from tensorkiln.protocols.json_text import has_negative_zero
from tensorkiln.protocols.oip.http import OipCodec
from tensorkiln.protocols.tfserving.predict import PredictCodec
from tensorkiln.tensors import Signature, TensorSpec
from tests.networks import model
from tests.test_stencils import body_for, codec_for


@pytest.mark.parametrize("kind", [OipCodec, PredictCodec])
def test_the_kept_parser_is_free_after_each_body_and_shares_nothing(kind, monkeypatch):
    codec = codec_for(kind, "FP64")

    def decode(values):
        # A bracket in a string is enough for the bulk parser to give up.
        body = body_for(kind, "FP64", values).replace(b'"[1,2]"', b'"a"')
        return codec.decode((body + b" " * 5000, None))

    first = decode("1234")
    with pytest.raises(KilnError):
        decode(["1", "2", "3", "true"])
    # Only what the bulk parser gives up on comes this far.
    monkeypatch.delattr("tensorkiln.protocols.json_body.has_negative_zero")
    for _ in range(2):
        second = decode("5678")
    assert [each.inputs["a"].tolist() for each in (first, second)] == [[[1, 2]], [[5, 6]]]


@pytest.mark.parametrize("length", [1, 2000])
def test_negative_zero_is_found_in_text_of_any_length(length):
    ends = ["-0]", "-0,1]", "-0 ]", "0]", "-0.0]", "-0e1]", "1e-05]", "-10]"]
    found = [has_negative_zero(f"[{'-0.5,' * length}{end}".encode()) for end in ends]
    assert found == [True] * 3 + [False] * 5


def contract_for(datatype):
    spec = TensorSpec(name="x", datatype=datatype, shape=None)
    signature = Signature(inputs=(spec,), outputs=(spec,))
    return Contract("m", "1", signature, "", "onnxruntime", False, 1 << 24, hurried=True)


@pytest.mark.parametrize(
    ("datatype", "row"), [("FP32", np.nan), ("FP32", [1]), ("FP32", {"x": 1}), ("BYTES", "a")]
)
def test_a_hurried_codec_leaves_slow_work_to_another(datatype, row):
    message = json.dumps({"instances": [row] * 250_000}).encode(), None
    hurried = contract_for(datatype)
    with pytest.raises(Laborious):
        PredictCodec(hurried).decode(message)
    calm = msgspec.structs.replace(hurried, hurried=False)
    assert PredictCodec(calm).decode(message).inputs["x"].size == 250_000


def test_a_hurried_codec_reads_an_image_itself():
    message = json.dumps({"instances": np.ones((1, 224, 224, 3)).tolist()}).encode(), 0
    codec = PredictCodec(contract_for("FP32"))
    assert codec.decode(message).inputs["x"].shape == (1, 224, 224, 3)
    # The header for binary tensors means nothing on this route.
    assert codec.text_size(message) == len(message[0])


def test_an_object_of_very_many_keys_is_not_read_in_bulk():
    bulk = Bulk(json.dumps(dict.fromkeys(range(2000))).encode(), contract_for("FP32"))
    with pytest.raises(ValueError, match="keys"):
        bulk.members(bulk.root)


def test_slow_work_is_still_done(server):
    graph = "(float[N] x) => (float[N] y, float[N] z) { y = Neg(x) z = Abs(x) }"
    url = f"/v1/models/{server.serve(model(graph)).name}:predict"
    reply = server.http.post(url, json={"instances": [{"x": 1}] * 20_000})
    assert reply.json() == {"predictions": [{"y": -1, "z": 1}] * 20_000}
