"""Finds out by running a model which types, ranks and sizes it takes."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from tensorkiln.errors import InferenceFailed
from tensorkiln.formats.torch.interface import guesses
from tensorkiln.formats.torch.interface.ports import Port, resized
from tensorkiln.runtimes.torch import Raised
from tensorkiln.tensors import FREE, Tensors, TensorSpec, copied

Axis: TypeAlias = tuple[str, int]

_SEARCH_SECONDS = 10
_MOST_TIES = 48


class Survey:
    def __init__(self, run: Callable[[Tensors], Tensors], ports: list[Port], layered: bool) -> None:
        self.examples: list[Tensors] = []
        self.results: list[Tensors] = []
        self.dim_names: dict[str, list[str]] = {}
        self._run = run
        self._layered = layered
        self._free: set[Axis] = set()
        self._ties: list[Sequence[Axis]] = []
        """The free axes, in the groups in which they change."""
        self._any_rank: set[str] = set()
        required = [port for port in ports if not port.optional]
        known = any(map(self._keep, guesses.known_inputs(required)))
        if known or self._guess(required):
            self._vary_ranks([port.name for port in required if port.shape is None])
            self._vary_sizes(required, trade=not known)
            self._add_optional([port for port in ports if port.optional])
        self.inputs = tuple(map(self._spec, ports))

    def refusals(self, bounds: set[int]) -> Iterator[Tensors]:
        """Inputs that trip an assert, with a free size next to its own or just past a bound.

        A size within a bound would pass, and the model run in full on its largest input.
        """
        deadline = time.monotonic() + _SEARCH_SECONDS
        # Rows come last, since they are seldom what is bounded.
        for group in sorted(self._ties, key=lambda group: group[0][1] == 0):
            base, (name, axis) = self.examples[0], group[0]
            own, elements = base[name].shape[axis], sum(array.size for array in base.values())
            past = (bound + 1 if own <= bound else bound for bound in bounds)
            for size in sorted({own - 1, own + 1, *past}):
                fits = 0 < elements * size <= guesses.MOST_ELEMENTS * own
                if fits and time.monotonic() < deadline:
                    inputs = _with_sizes(base, dict.fromkeys(group, size))
                    if self._raises(inputs):
                        yield inputs

    def _raises(self, inputs: Tensors) -> bool:
        try:
            self._run(copied(inputs))
        except InferenceFailed as error:
            return isinstance(error, Raised)
        return False

    def _guess(self, ports: Sequence[Port]) -> bool:
        deadline, doubtful = time.monotonic() + _SEARCH_SECONDS, None
        for inputs in guesses.guessed_inputs(ports, self._layered):
            results = self._try(inputs)
            # `view(-1, n)` lets an image of the wrong size through, with the wrong number of rows.
            if results is not None and (not self._layered or _has_rows(results, guesses.ROWS)):
                return self._keep(inputs)
            doubtful = inputs if doubtful is None and results is not None else doubtful
            if time.monotonic() > deadline:
                break
        return doubtful is not None and self._keep(doubtful)

    def _vary_ranks(self, names: list[str]) -> None:
        base = self.examples[0]
        variants = {name: guesses.other_ranks(base[name]) for name in names}
        seen = {tuple(array.ndim for array in base.values())}
        # Broadcasting would hide that a layer has lost its batch axis, if one input changed alone.
        alone = () if self._layered else ((name,) for name in names)
        for group in dict.fromkeys((tuple(names), *alone)):
            for arrays in zip(*(variants[name] for name in group), strict=False):
                inputs = base | dict(zip(group, arrays, strict=True))
                ranks = tuple(array.ndim for array in inputs.values())
                if ranks not in seen and self._keep(inputs, unless=self._lost_batch_axis):
                    seen.add(ranks)
                    self._any_rank.update(n for n in group if inputs[n].ndim != base[n].ndim)

    def _lost_batch_axis(self, results: Tensors) -> bool:
        """PyTorch's layers also take one item with no batch axis. ONNX's do not."""
        pairs = zip(results.values(), self.results[0].values(), strict=False)
        return self._layered and any(new.ndim < old.ndim for new, old in pairs)

    def _vary_sizes(self, ports: Sequence[Port], *, trade: bool) -> None:
        base = self.examples[0]
        sizes = {
            (port.name, axis): size
            for port in ports
            for axis, size in enumerate(base[port.name].shape)
            if port.shape is None or port.shape[axis] == FREE
        }
        traced = {port.name for port in ports if port.traced and port.sample is None}
        for axis, size in sizes.items():
            equal = [other for other in sizes if sizes[other] == size]
            # Pooling lets a 28-pixel model take 29. Fixing the size allows batching.
            far_only = axis[1] > 0 and axis[0] in traced
            others = (size // 2, size * 2) if far_only else (size + 1, size - 1, size * 2)
            tries = itertools.product(_groups(axis, equal), others)
            for group, new in () if axis in self._free else tries:
                if new > 0 and self._resize(dict.fromkeys(group, new)):
                    self._ties.append(group)
                    self._name_tie(group)
                    break
        # A guess may be one way of many to reach a sum or a product of sizes.
        fixed = [axis for axis in sizes if trade and axis not in self._free and sizes[axis] > 1]
        for one, other in itertools.combinations(fixed, 2):
            if not self._resize({one: sizes[one] + 1, other: sizes[other] - 1}):
                self._resize({one: sizes[one] * 2, other: sizes[other] // 2})

    def _resize(self, sizes: dict[Axis, int]) -> bool:
        base = self.examples[0]
        inputs = _with_sizes(base, sizes)
        (name, axis), size = next(iter(sizes.items()))
        small, large = sorted((size, base[name].shape[axis]))
        keeps_rows = axis > 0 and large >= 2 * small and _has_rows(self.results[0], len(base[name]))

        def spills_into_rows(results: Tensors) -> bool:
            return keeps_rows and not _has_rows(results, len(inputs[name]))

        if kept := self._keep(inputs, unless=spills_into_rows):
            self._free.update(sizes)
        return kept

    def _name_tie(self, group: Sequence[Axis]) -> None:
        """Axes at one position are given one size anyway."""
        if len({axis for _, axis in group}) > 1:
            tie = f"tie{len(self.examples)}"
            for name, axis in group:
                self.dim_names.setdefault(name, [""] * self.examples[0][name].ndim)[axis] = tie

    def _add_optional(self, ports: Sequence[Port]) -> None:
        """Each alone, then all together."""
        base, together = self.examples[0], {}
        for port in ports:
            for array in guesses.optional_values(port, base):
                if self._keep(base | {port.name: array}):
                    together[port.name] = array
                    break
        if len(together) > 1:
            self._keep(base | together)

    def _spec(self, port: Port) -> TensorSpec:
        array = next((each[port.name] for each in self.examples if port.name in each), None)
        spec = port.spec(array)
        if array is None or port.optional or port.name in self._any_rank:
            return spec
        sizes = (FREE if (port.name, i) in self._free else n for i, n in enumerate(array.shape))
        return spec.model_copy(update={"shape": tuple(sizes)})

    def _keep(self, inputs: Tensors, unless: Callable[[Tensors], bool] | None = None) -> bool:
        results = self._try(inputs)
        if results is None or (unless and unless(results)):
            return False
        self.examples.append(inputs)
        self.results.append(results)
        return True

    def _try(self, inputs: Tensors) -> Tensors | None:
        try:
            return self._run(copied(inputs))
        except InferenceFailed:
            return None


def _with_sizes(inputs: Tensors, sizes: dict[Axis, int]) -> Tensors:
    return {
        name: resized(array, {axis: n for (own, axis), n in sizes.items() if own == name})
        for name, array in inputs.items()
    }


def _has_rows(results: Tensors, rows: int) -> bool:
    return any(array.shape[:1] == (rows,) for array in results.values())


def _groups(axis: Axis, equal: list[Axis]) -> Iterator[tuple[Axis, ...]]:
    """The axes that may have to change with `axis`: its like in each input, none, all, any."""
    others = [other for other in equal if other != axis]
    alike = tuple(other for other in others if other[1] == axis[1])
    subsets = (s for n in range(1, len(others)) for s in itertools.combinations(others, n))
    partners = (alike, (), *itertools.islice(subsets, _MOST_TIES), tuple(others))
    return ((axis, *each) for each in dict.fromkeys(partners))
