"""Whether managing models costs more as there are more of them."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median

from benchmarks import kiln, networks
from benchmarks.machine import BenchmarkError
from benchmarks.oip import http
from benchmarks.report import Table, at_most, figure
from benchmarks.rounds import Sample
from benchmarks.suites import Plan

SIZES = (1_000, 10_000)
REPEATS = 9
# Each with the most that it may grow by from the first size to the second.
FIGURES = {
    "list_ms": ("list all models, ms", 15),
    "index_ms": ("repository index, ms", 15),
    "status_ms": ("one status, ms", 2),
    "upload_ms": ("upload to ready, ms", 2),
    "delete_ms": ("delete, with its files, ms", 2),
    "rss_mb": ("API process after all that, RSS, MB", 2),
}
# By table, the columns in which the copies of a model differ.
_KEYS = {
    "models": ("name",),
    "versions": ("name", "recipe"),
    "portables": ("recipe",),
    "builds": ("recipe",),
    "uses": ("recipe",),
}


def growth(_: Plan) -> Table:
    few, many = map(_measure, SIZES)
    rows = []
    for key, (label, goal) in FIGURES.items():
        ratio = many[key] / few[key]
        rows.append([label, *map(figure, (few[key], many[key], ratio)), at_most(ratio, goal)])
    columns = ["measure", *(f"{size:,} models" for size in SIZES), "ratio", "goal"]
    return Table("Catalog", columns, rows, {str(SIZES[0]): [few], str(SIZES[1]): [many]})


def _measure(size: int) -> Sample:
    with kiln.start() as ours:
        url = f"{ours.server.url}/v2"
        ours.upload("model", networks.mlp(0))
        _copy_rows(ours.data / "catalog.sqlite", size - 1)
        seeds = range(1, REPEATS + 1)
        return {
            "list_ms": _milliseconds(lambda _: _list_all(url, size), 3),
            "index_ms": _milliseconds(
                lambda _: http.post(f"{url}/repository/index").raise_for_status(), 3
            ),
            "status_ms": _milliseconds(
                lambda n: http.get(f"{url}/models/model-{n}/status").raise_for_status()
            ),
            "upload_ms": 1000 * median(ours.upload(f"new-{n}", networks.mlp(n)) for n in seeds),
            "delete_ms": _milliseconds(
                lambda n: http.delete(f"{url}/models/new-{n}").raise_for_status()
            ),
            "rss_mb": ours.api.memory_info().rss / 1e6,
        }


def _copy_rows(catalog: Path, copies: int) -> None:
    """Compiling so many models would take most of an hour."""
    with closing(sqlite3.connect(catalog, timeout=60)) as database, database:
        for table, keys in _KEYS.items():
            cursor = database.execute(f"SELECT * FROM {table}")
            names, rows = [column[0] for column in cursor.description], cursor.fetchall()
            database.executemany(
                f"INSERT INTO {table} VALUES ({', '.join('?' * len(names))})",
                (
                    [
                        f"{v}-{copy}" if name in keys else v
                        for name, v in zip(names, row, strict=True)
                    ]
                    for copy in range(1, copies + 1)
                    for row in rows
                ),
            )


def _list_all(url: str, expected: int) -> None:
    after, count = "", 0
    while after is not None:
        page = http.get(f"{url}/models", params={"after": after, "limit": 1000}).json()
        after, count = page["next"], count + len(page["models"])
    if count != expected:
        raise BenchmarkError(f"{count} models were listed, not {expected}")


def _milliseconds(call: Callable[[int], object], repeats: int = REPEATS) -> float:
    times = []
    for number in range(1, repeats + 1):
        start = time.perf_counter()
        call(number)
        times.append(1000 * (time.perf_counter() - start))
    return median(times)
