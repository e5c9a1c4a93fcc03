"""Turns off the dropout of a graph that was saved as it trained.

TensorFlow has no op for it. Each version of `tf.nn.dropout` scales its input, and then multiplies
by a random mask or selects by one.
"""

from collections.abc import Sequence
from typing import Any

from tensorkiln.formats.tensorflow.walk import by_name, needed_by, operands, producer


def set_for_graph(graph: Any) -> None:
    _bypass(graph.node)
    for function in graph.library.function:
        if bypassed := _bypass(function.node_def):
            # Within a function, a reference names the output, and Identity calls it otherwise.
            renamed = {f"{name}:z:0": f"{name}:output:0" for name in bypassed}
            for node in function.node_def:
                node.input[:] = [renamed.get(each, each) for each in node.input]
            function.ret.update(
                {key: renamed.get(each, each) for key, each in function.ret.items()}
            )
            results = [*function.ret.values(), *function.control_ret.values()]
            live = by_name(needed_by(results, function.node_def))
            for index in reversed(range(len(function.node_def))):
                if function.node_def[index].name not in live:
                    del function.node_def[index]


def _bypass(body: Sequence[Any]) -> list[str]:
    named = by_name(body)

    def sources(node: Any) -> list[Any]:
        return [named.get(producer(reference)) for reference in operands(node)]

    def is_noise(node: Any, depth: int = 4) -> bool:
        if node is None or node.op not in ("RandomUniform", "Add", "AddV2", "Mul") or not depth:
            return False
        return node.op == "RandomUniform" or any(is_noise(s, depth - 1) for s in sources(node))

    def is_mask(node: Any) -> bool:
        if node is not None and node.op == "Cast":
            node = next(iter(sources(node)), None)
        cuts = node is not None and node.op in ("GreaterEqual", "Floor")
        return cuts and any(map(is_noise, sources(node)))

    bypassed = []
    for node in body:
        # The shape alone might be noise that the author wants, so the name must say so too.
        if "dropout" not in node.name.lower():
            continue
        match node.op, sources(node):
            case ("Mul", [scaled, mask]) | ("SelectV2", [mask, scaled, _]) if (
                is_mask(mask) and scaled is not None and scaled.op in ("Mul", "RealDiv", "Div")
            ):
                node.op = "Identity"
                node.input[:] = scaled.input[:1]
                bypassed.append(node.name)
    return bypassed
