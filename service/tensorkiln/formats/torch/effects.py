"""What a model does besides computing its outputs: keeping state, being random, touching files."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from tensorkiln.formats import refusals
from tensorkiln.formats.torch.walk import arguments_of

_RANDOM = re.compile(
    r"aten::(rand(n|int|perm|om)?|bernoulli|multinomial|normal|uniform|exponential|poisson|cauchy"
    r"|geometric|log_normal|binomial|_standard_gamma|_sample_dirichlet)(_|_like)?"
)
_OUTSIDE = re.compile(r"aten::(save|from_file)|prim::(PythonOp|rpc_\w+)|_?c10d\w*::\w+")
_PASSES_ON = {"prim::unchecked_cast", "prim::data", "prim::ListUnpack", "prim::TupleUnpack"}
_PASSES_ON |= {"prim::TupleIndex", "prim::Loop"}


def random_node(ops: Iterable[str]) -> str | None:
    return min(filter(_RANDOM.fullmatch, ops), default=None)


def refuse_unsafe(ops: Iterable[str]) -> None:
    if op := next(filter(_OUTSIDE.fullmatch, ops), None):
        raise refusals.unsafe(f"the op {op}", "reaches outside the model")


def refuse_script_state(graph: Any) -> None:
    """State is an attribute that one call writes, and that the next can read before setting it."""
    finder = _StateFinder(graph)
    finder.visit(graph, set())
    if state := sorted(finder.written & finder.inherited):
        raise refusals.stateful(state)


def refuse_program_state(program: Any) -> None:
    signature = program.graph_signature
    stored = {spec.arg.name: spec.target for spec in signature.input_specs if spec.target}
    results = list(zip(signature.output_specs, program.graph.output_node().args[0], strict=True))
    written = {
        spec.target
        for spec, node in results
        # With its training flag off, batch normalization gives back the statistics that it got.
        if spec.target and not any("batch_norm" in each.name for each in node.all_input_nodes)
    }
    origins: dict[Any, set[str]] = {}
    for node in program.graph.nodes:
        origins[node] = {stored[node.name]} if node.name in stored else set()
        if isinstance(node.target, torch._ops.OpOverload):
            for argument, value in zip(node.target._schema.arguments, node.args, strict=False):
                if argument.alias_info and isinstance(value, torch.fx.Node):
                    origins[node] |= origins[value]
                    written |= origins[value] if argument.alias_info.is_write else set()
        elif node.op == "call_function" and "wrap_with" in node.name:
            written |= {stored[name] for name in _written_within(node, program) if name in stored}
    written &= {name for name in stored.values() if not name.endswith("batches_tracked")}
    if written:
        raise refusals.stateful(sorted(written))


def _written_within(node: Any, program: Any) -> set[str]:
    """The operands that a `no_grad` or `autocast` block writes into."""
    body, *operands = node.all_input_nodes
    graph = getattr(program.graph_module, body.target).graph
    origins = dict(zip(graph.find_nodes(op="placeholder"), operands, strict=False))
    return {
        operand.name
        for each, operand in origins.items()
        if any(user.is_impure() and user.args[0] is each for user in each.users)
    }


class _StateFinder:
    def __init__(self, graph: Any) -> None:
        self.written: set[str] = set()
        self.inherited: set[str] = set()
        # For each value, the attributes whose memory it may share. The module itself is "".
        self._origins: dict[int, set[str]] = {next(graph.inputs()).unique(): {""}}

    def visit(self, block: Any, fresh: set[str]) -> None:
        """`fresh` holds the attributes that this call has certainly set by now."""
        for node in block.nodes():
            shared: set[str] = set()
            if node.kind() == "prim::GetAttr":
                shared = self._attributes(node)
                self.inherited |= shared - fresh
            elif node.kind() == "prim::SetAttr":
                self.written |= self._attributes(node)
                fresh = fresh | self._attributes(node)
            elif node.kind() in _PASSES_ON:
                shared = self._origins_of(node.inputs())
            for argument, value in zip(arguments_of(node), node.inputs(), strict=False):
                if argument.alias_info or node.kind() == "aten::__getitem__":
                    shared |= self._origins_of([value])
                if argument.alias_info and argument.alias_info.is_write:
                    self.written |= self._origins_of([value])
            for inner in node.blocks():
                for given, outer in zip([*inner.inputs()][1:], [*node.inputs()][2:], strict=False):
                    self._origins[given.unique()] = self._origins_of([outer])
                self.visit(inner, fresh)
            for position, output in enumerate(node.outputs()):
                ends = [[*each.outputs()][position - node.outputsSize()] for each in node.blocks()]
                self._origins[output.unique()] = shared | self._origins_of(ends)

    def _attributes(self, node: Any) -> set[str]:
        owners = self._origins_of([node.inputsAt(0)])
        return {f"{owner}.{node.s('name')}".removeprefix(".") for owner in owners}

    def _origins_of(self, values: Iterable[Any]) -> set[str]:
        return {name for value in values for name in self._origins.get(value.unique(), ())}
