"""All that the commands print goes through here, where it is made harmless to a terminal."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime

from pydantic import ByteSize
from rich.console import Console
from rich.text import Text

from tensorkiln.terminal import printable

_FIGURE = re.compile(r"(-?[0-9][-+0-9.,e]*(%|x| \w?i?B)?)?")


def styled(value: object, style: str) -> Text:
    return Text(printable(str(value)), style)


def say(*lines: object) -> None:
    console = Console()
    for text in map(_cell, lines):
        # Not through the console where it adds nothing: it is slow, and a graph has many rows.
        if console.is_terminal:
            console.print(text, soft_wrap=True)
        else:
            print(text.plain)


def dump(document: object) -> None:
    """As ASCII, which leaves no character for a terminal to act on."""
    print(json.dumps(document, indent=2 if sys.stdout.isatty() else None))


def done(text: str, document: object, as_json: bool) -> None:
    if as_json:
        dump(document)
    else:
        say(text)


def saved(path: str, as_json: bool) -> None:
    done(f"Saved {path}.", {"saved": path}, as_json)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """A column with nothing in it is left out, and so is a table with no rows."""
    cells = [[_cell(value) for value in row] for row in rows]
    used = [index for index in range(len(columns)) if any(row[index] for row in cells)]
    if not used:
        return
    lines = [[Text(name, "dim") for name in columns], *cells] if any(columns) else cells
    for index in used:
        width = max(line[index].cell_len for line in lines)
        numeric = any(columns) and all(_FIGURE.fullmatch(row[index].plain) for row in cells)
        for line in lines:
            line[index].align("right" if numeric else "left", width)
    if title:
        say("", styled(title, "bold"))
    # Not rich's Table, which folds long cells: a row is to be copied and searched whole.
    joined = [Text("  ").join(line[index] for index in used) for line in lines]
    for row_text in joined:
        row_text.rstrip()
    say(*joined)


def facts(**values: object) -> None:
    rows = [(styled(name.replace("_", " "), "dim"), v) for name, v in values.items() if v]
    table(("", ""), rows)


def notes(texts: Iterable[str]) -> None:
    table(("",), [(text,) for text in texts], "Notes")


def size(count: int) -> str:
    return ByteSize(count).human_readable(separator=" ")


def moment(text: str) -> str:
    return f"{datetime.fromisoformat(text).astimezone():%Y-%m-%d %H:%M}"


def number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def _cell(value: object) -> Text:
    if isinstance(value, Text):
        return value
    if isinstance(value, float):
        return Text(number(value))
    return styled("" if value is None else value, "")
