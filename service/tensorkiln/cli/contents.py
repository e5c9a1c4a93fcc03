"""The commands that look inside a model: `graph` and `optimizer`."""

from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import Any

from tensorkiln.cli import arrays, output
from tensorkiln.cli.models import connect, given
from tensorkiln.client import Optimizer
from tensorkiln.client.documents import Graph, GraphOptions

_DRAWINGS = ("svg", "png", "pdf", "dot")


def graph(flags: Namespace) -> None:
    options = given(flags, GraphOptions.__annotations__)
    form: Any = flags.save and Path(flags.save).suffix.lower()[1:]
    if flags.save and form not in _DRAWINGS:
        flags.refuse("--save takes a .svg, .png, .pdf or .dot file; for JSON use --json")
    with connect(flags) as client:
        if flags.save:
            Path(flags.save).write_bytes(client.drawing(*flags.model, format=form, **options))
            return output.saved(flags.save, flags.json)
        found = client.graph(*flags.model, **options)
    return output.dump(found) if flags.json else _show_graph(found)


def _show_graph(found: Graph) -> None:
    sources: dict[int, list[str]] = defaultdict(list)
    results: dict[int, dict[str, str]] = defaultdict(dict)
    for edge in found["edges"]:
        sources[edge["to"]].append(f"#{edge['from']}")
        shape = "" if edge["shape"] is None else edge["shape"]
        results[edge["from"]][edge["tensor"]] = f"{edge['datatype'] or '?'} {shape}".strip()
    title = f"{found['name']}:{found['version']}, {found['stage']}, {len(found['nodes'])} nodes"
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
            for node in found["nodes"]
        ],
    )


def optimizer(flags: Namespace) -> None:
    if flags.save and flags.tensor is None:
        flags.refuse("--save needs --tensor")
    with connect(flags) as client:
        if flags.tensor is not None:
            array = client.optimizer_tensor(flags.model.name, flags.tensor, flags.model.version)
            return arrays.deliver({flags.tensor: array}, flags, {})
        found = client.optimizer(*flags.model)
    return output.dump(found) if flags.json else _show_optimizer(found)


def _show_optimizer(found: Optimizer) -> None:
    output.say(output.styled(f"{found['name']}:{found['version']}", "bold"))
    if not (found["hyperparameters"] or found["state"] or found["accumulators"]):
        output.say("The upload holds no optimizer state.")
    output.facts(
        optimizer=found["optimizer"],
        step=None if found["step"] is None else str(found["step"]),
        state=found["state_bytes"] and output.size(found["state_bytes"]),
    )
    output.table(
        ("NAME", "KIND", "PARAMETER", "VALUE"),
        [
            (each["name"], each["kind"], each["parameter"], _exactly(each["value"]))
            for each in found["hyperparameters"]
        ],
        "Hyperparameters",
    )
    keys = ("name", "kind", "datatype", "shape", "min", "max", "mean", "norm", "non_finite")
    for title, tensors in (("State", found["state"]), ("Accumulators", found["accumulators"])):
        columns = [key.upper().replace("_", "-") for key in keys]
        output.table(columns, [[each.get(key) for key in keys] for each in tensors], title)
    output.table(("",), [(note,) for note in found["notes"]], "Notes")


def _exactly(value: object) -> str:
    """To the digits of a float32, so that 0.9999 does not read as 1."""
    return "" if value is None else f"{value:.7g}" if isinstance(value, float) else str(value)
