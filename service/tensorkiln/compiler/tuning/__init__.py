"""Pits other designs against the first engine that was proven, and keeps the quickest."""

from tensorkiln.compiler.tuning.contest import Contest
from tensorkiln.compiler.tuning.cpu import challenge_on_cpu
from tensorkiln.compiler.tuning.gpu import challenge_on_gpu

CHALLENGES = {"cpu": challenge_on_cpu, "cuda": challenge_on_gpu}

__all__ = ["CHALLENGES", "Contest"]
