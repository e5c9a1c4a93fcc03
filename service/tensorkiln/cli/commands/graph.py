from argparse import ArgumentParser, Namespace
from collections import defaultdict
from pathlib import Path
from typing import Any

from tensorkiln.cli import UsageError, output
from tensorkiln.cli.remote import add_model, connect
from tensorkiln.client.documents import Graph

_DRAWINGS = ("svg", "png", "pdf", "dot")


def add_flags(parser: ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("--stage", choices=("source", "imported", "optimized"), help="default: optimized")
    add("--first", type=int, help="the first op, counted in execution order")
    add("--last", type=int, help="the first op to leave out")
    add("--names", action="store_true", help="write names in a drawing")
    add("-o", "--save", metavar="FILE", help="draw it into a .svg, .png, .pdf or .dot file")


def run(flags: Namespace) -> None:
    view = {"stage": flags.stage, "first": flags.first, "last": flags.last}
    with connect(flags) as client:
        if flags.save:
            form: Any = Path(flags.save).suffix.lower()[1:]
            if form not in _DRAWINGS:
                raise UsageError("--save takes .svg, .png, .pdf or .dot; for JSON use --json")
            drawing = client.drawing(*flags.model, format=form, names=flags.names, **view)
            Path(flags.save).write_bytes(drawing)
            output.saved(flags.save, flags.json)
        elif flags.json:
            output.dump(client.graph(*flags.model, **view))
        else:
            _show(client.graph(*flags.model, **view))


def _show(graph: Graph) -> None:
    sources: dict[int, list[str]] = defaultdict(list)
    results: dict[int, dict[str, str]] = defaultdict(dict)
    for edge in graph["edges"]:
        sources[edge["to"]].append(f"#{edge['from']}")
        shape = "" if edge["shape"] is None else edge["shape"]
        results[edge["from"]][edge["tensor"]] = f"{edge['datatype'] or '?'} {shape}".strip()
    title = f"{graph['name']}:{graph['version']}, {graph['stage']}, {len(graph['nodes'])} nodes"
    output.say(output.styled(title, "bold"))
    output.table(
        ("#", "OP", "NAME", "TAKES", "GIVES"),
        [
            (
                node["id"],
                output.styled(f"{node['op']} (at fault)", "red") if node["culprit"] else node["op"],
                node["name"],
                " ".join(sources[node["id"]]),
                ", ".join(results[node["id"]].values()),
            )
            for node in graph["nodes"]
        ],
    )
