"""Results as Markdown for people; `dataclasses.asdict` gives the same for programs."""

from dataclasses import dataclass, field

from benchmarks.rounds import Sample, Samples, medians

LOAD_COLUMNS = ["requests/s", "range", "p50 ms", "p99 ms"]


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    samples: Samples = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [self.columns, ["---"] * len(self.columns), *self.rows]
        return f"### {self.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def load_cells(samples: list[Sample]) -> list[str]:
    middle, rates = medians(samples), [sample["rate"] for sample in samples]
    latencies = [figure(middle[key]) if key in middle else "" for key in ("p50_ms", "p99_ms")]
    return [figure(middle["rate"]), f"{figure(min(rates))} to {figure(max(rates))}", *latencies]


def at_least(value: float, goal: float | None) -> str:
    return "" if goal is None else f"≥ {goal:g}: {'met' if value >= goal else 'MISSED'}"


def at_most(value: float, goal: float | None) -> str:
    return "" if goal is None else f"≤ {goal:g}: {'met' if value <= goal else 'MISSED'}"
