"""Has a picture drawn by a confined child, which lives only as long as that takes."""

from contextlib import closing
from pathlib import Path

import msgspec

from tensorkiln.errors import NotFound, TooLarge
from tensorkiln.graph.view import View
from tensorkiln.sandbox.child import Order
from tensorkiln.sandbox.launcher import Sandbox

GRAPH_FILE, VIEW_FILE = "graph.json", "view.json"
PICTURE_FILE, REFUSAL_FILE = "picture", "refusal.txt"

_SECONDS = 10
_MEMORY = 1 << 30
_FEW_BOXES = 40


def paint(view: View, source: Path, scratch: Path) -> bytes:
    """Draw the graph that the folder `source` holds."""
    order = Order(str(source), str(scratch), _MEMORY, gpu=False)
    with closing(Sandbox("tensorkiln.graph.render:main")) as sandbox:
        # The time of a layout depends on how tangled the edges are, which only trying shows.
        for attempt in (view, msgspec.structs.replace(view, boxes=_FEW_BOXES)):
            (source / VIEW_FILE).write_bytes(msgspec.json.encode(attempt))
            if sandbox.run(order, _SECONDS).code == 0:
                if (scratch / REFUSAL_FILE).exists():
                    raise NotFound((scratch / REFUSAL_FILE).read_text())
                return (scratch / PICTURE_FILE).read_bytes()
    raise TooLarge(
        f"Graphviz could not lay this graph out within {_SECONDS} s; draw a part of it with "
        "first= and last=, or ask for format=json"
    )
