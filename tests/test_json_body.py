"""The short cuts that long JSON takes."""

import pytest

from tensorkiln.errors import KilnError
from tensorkiln.protocols.json_body import has_negative_zero
from tensorkiln.protocols.oip.http import OipCodec
from tensorkiln.protocols.tfserving.predict import PredictCodec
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
