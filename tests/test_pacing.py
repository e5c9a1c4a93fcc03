"""The pace of one connection's refusals."""

import pytest

from tensorkiln.api import pacing
from tensorkiln.errors import InvalidRequest, Overloaded


def test_refusals_past_the_tenth_wait_side_by_side_until_the_client_has_rested(monkeypatch):
    pace = pacing.RefusalPace()
    for now in (100, 102):
        monkeypatch.setattr(pacing, "monotonic", lambda now=now: now)
        delays = [pace.delay(Overloaded()) for _ in range(256)]
        assert delays == pytest.approx([0] * 10 + [0.1] * 246, abs=1e-9)
        assert pace.delay(InvalidRequest()) == 0
