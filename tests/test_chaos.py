"""A few of the kills of `make chaos`."""

import sys

import pytest

from tests.chaos import PHASES, Chaos


@pytest.mark.skipif(sys.platform != "linux", reason="finds the child through /proc")
def test_kills_in_every_phase_lose_nothing(tmp_path):
    chaos = Chaos(tmp_path)
    chaos.run(range(len(PHASES)))
    assert len(chaos.kills) == len(PHASES)
    assert chaos.rebuilt
