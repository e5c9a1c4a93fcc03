"""Each suite is a function from a `Plan` to the table that it measures."""

from dataclasses import dataclass

from benchmarks.server import Server


@dataclass(frozen=True)
class Plan:
    seconds: int
    rounds: int
    rivals: list[str]
    remotes: list[Server]
