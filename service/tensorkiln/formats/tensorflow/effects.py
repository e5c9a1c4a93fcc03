"""What a graph does besides computing its outputs, in function bodies too."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tensorkiln.formats import refusals
from tensorkiln.formats.reach import reachable
from tensorkiln.formats.tensorflow import walk
from tensorkiln.formats.tensorflow.read import lite
from tensorkiln.formats.tensorflow.walk import describe, operands

_DANGERS = {
    "runs Python code": r"(Eager)?PyFunc.*",
    "touches files": r"(Read|Write|Matching)File.*|Save.*|Restore.*|MergeV2Checkpoints|.*Reader.*"
    r"|InitializeTableFromTextFile.*|LoadAndRemapMatrix|GenerateVocabRemapping|ImmutableConst"
    r"|FileSystemSetConfiguration|RecordInput|DistributedSave|.*Summary.*Writer|Write.*Summary"
    r"|ImportEvent|Debug(Identity|NanCount|NumericSummary).*|.*Snapshot.*|.*DatasetToTFRecord"
    r"|.*(TextLine|Record|CSV|Sql|LMDB|Cache|Load|MatchingFiles)Dataset.*",
    "uses the network": r".*Rpc.*|RemoteCall|_?(Host)?(Send|Recv)|Collective.*|WorkerHeartbeat"
    r"|(DataService|Register)Dataset.*",
    "ends the process": r"Abort",
}
# Attributes that name a file, unless they start in one of these ways.
_PLACES = {
    "output_stream": (b"stdout", b"stderr", b"log:"),
    "descriptor_source": (b"local:", b"bytes:"),
}
# Ops that may read the model's own files, and the operand that has the file's name.
_READERS = {
    **dict.fromkeys(("ReadFile", "Restore", "RestoreSlice", "RestoreV2"), 0),
    **dict.fromkeys(("InitializeTableFromTextFile", "InitializeTableFromTextFileV2"), 1),
}
# Each changes what its first operand stands for.
_WRITERS = re.compile(
    r"Assign.*|(Resource)?(Sparse)?Apply.*|(Resource)?(CountUpTo|StridedSliceAssign)"
    r"|(Resource)?Scatter(Nd)?(Add|Sub|Mul|Div|Min|Max|Update)|DestroyResourceOp"
    r"|LookupTable(Insert|Remove|Import).*|InitializeTable.*|Rng(ReadAnd)?Skip"
    r"|Stateful(Uniform|Standard|Truncated|Random).*|Queue(Enqueue|Dequeue|Close).*"
    r"|(Ordered)?(Map)?(Stage|Unstage.*)|Barrier(Insert|Take)Many|.*Accumulator(Apply|Take).*"
)
_RANDOM = re.compile(
    r"Random(?!.*Grad$|IndexShuffle).*|(Parameterized)?TruncatedNormal|Multinomial|Timestamp"
    r"|.*CandidateSampler|SampleDistortedBoundingBox.*|NonDeterministicInts"
)
_LITE_RANDOM = ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")
# The options by which an op runs other subgraphs. CALL_ONCE, which only sets up, is left out.
_LITE_CALLS = ("thenSubgraphIndex", "elseSubgraphIndex", "condSubgraphIndex", "bodySubgraphIndex")


@dataclass(frozen=True)
class _Step:
    node: Any
    origins: list[str]
    """For each operand, the node that it comes from, however it was handed on."""


def _danger_of(op: str) -> str | None:
    return next((what for what, ops in _DANGERS.items() if re.fullmatch(ops, op)), None)


def refuse_unsafe(graph: Any, own_files: Collection[str] = ()) -> None:
    """`own_files` are the nodes that the loader feeds with names of the model's own files."""
    steps = list(_steps(graph, graph.node))
    # An asset's name is often kept in a variable.
    stores = [step.origins for step in steps if step.node.op in ("Assign", "AssignVariableOp")]
    own = {*own_files, *(pair[0] for pair in stores if pair and pair[-1] in own_files)}
    for step in steps:
        node = step.node
        if node.op in _READERS and own.intersection(step.origins[_READERS[node.op] :][:1]):
            continue
        names_file = any(
            name in node.attr and not node.attr[name].s.startswith(harmless)
            for name, harmless in _PLACES.items()
        )
        if danger := "touches files" if names_file else _danger_of(node.op):
            raise refusals.unsafe(describe(node), danger, [node.name])


def refuse_state(graph: Any, outputs: Iterable[str]) -> None:
    temporary = {node.name for node in graph.node if node.op == "TemporaryVariable"}
    writers = {
        (step.origins or [step.node.name])[0]: step.node
        for step in _steps(graph, walk.needed_by(outputs, graph.node))
        if _WRITERS.fullmatch(step.node.op)
    }
    if state := sorted(writers.keys() - temporary):
        raise refusals.stateful(state, describe(writers[state[0]]))


def random_node(graph: Any, outputs: Iterable[str]) -> str | None:
    steps = _steps(graph, walk.needed_by(outputs, graph.node))
    return next((describe(step.node) for step in steps if _RANDOM.fullmatch(step.node.op)), None)


def check_lite(model: Any, start: int) -> str | None:
    """Refuse an unsafe or stateful Lite model, and return the op that makes it random."""
    ops = [lite.op_of(code) for code in model.operatorCodes or ()]
    for op in ops:
        if op.startswith("Flex") and (danger := _danger_of(op.removeprefix("Flex"))):
            raise refusals.unsafe(f"the op {op}", danger)

    def callees(index: int) -> Iterator[int]:
        for step in model.subgraphs[index].operators or ():
            yield from (getattr(step.builtinOptions, option, index) for option in _LITE_CALLS)

    random = None
    for graph in (model.subgraphs[index] for index in sorted(reachable([start], callees))):
        for step in graph.operators or ():
            op, operands = ops[step.opcodeIndex], [graph.tensors[i] for i in step.inputs if i >= 0]
            kept = [each for each in operands if each.isVariable and "SEQUENCE" not in op]
            if state := operands[:1] if op == "ASSIGN_VARIABLE" else kept:
                raise refusals.stateful([lite.text(each.name) for each in state], f"the op {op}")
            random = f"the op {op}" if op in _LITE_RANDOM else random
    return random


def _steps(graph: Any, start: Iterable[Any]) -> Iterator[_Step]:
    """The nodes of `start`, and those of a function for each way in which it is called."""
    functions = walk.functions_of(graph)
    seen: set[tuple[str, ...]] = set()
    waiting: list[tuple[str, Iterable[Any], dict[str, str]]] = [("", start, {})]
    while waiting:
        scope, body, origins = waiting.pop()
        named = walk.by_name(body)
        for node in named.values():
            sources = (walk.source_of(reference, named) for reference in operands(node))
            step = _Step(node, [origins.get(source, scope + source) for source in sources])
            yield step
            for name in walk.callees(node, functions):
                if (call := (name, *step.origins)) not in seen:
                    seen.add(call)
                    # If and Case take their condition first, so operands line up from the end.
                    arguments = [each.name for each in functions[name].signature.input_arg]
                    bound = dict(zip(arguments[::-1], step.origins[::-1], strict=False))
                    waiting.append((f"{name}: ", functions[name].node_def, bound))
