"""The inputs that the original was tried on, and its answers."""

from dataclasses import dataclass, field, replace

from tensorkiln.report import Verification
from tensorkiln.tensors import FREE, Shape, Signature, Tensors


@dataclass(frozen=True)
class Case:
    label: str
    inputs: Tensors
    outputs: Tensors
    real: bool = False
    """It is one of the user's samples."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.inputs.values(), *self.outputs.values()))


@dataclass
class Trials:
    reference: str
    signature: Signature
    """The original's, corrected by what was seen."""
    cases: list[Case] = field(default_factory=list)
    """The first also serves to warm engines up."""
    refused: list[Tensors] = field(default_factory=list)
    """Well-formed inputs that the original does not answer, so a conversion must not either."""
    slowest: float = 0
    failure: str = "no shape was small enough to try"
    unverifiable: str | None = None
    """Why no engine can be compared with these cases."""

    @property
    def real(self) -> list[Case]:
        return [case for case in self.cases if case.real]

    @property
    def generated(self) -> list[Case]:
        return [case for case in self.cases if not case.real]

    def fitted_to(self, signature: Signature) -> "Trials":
        """For a converted model, which may have done away with some inputs."""
        unused = {spec.name for spec in signature.inputs if spec.unused}

        def used(inputs: Tensors) -> Tensors:
            return {name: array for name, array in inputs.items() if name not in unused}

        cases = [replace(case, inputs=used(case.inputs)) for case in self.cases]
        return replace(self, signature=signature, cases=cases, refused=[*map(used, self.refused)])

    def verification(self, error: float | None) -> Verification:
        cases = 0 if self.unverifiable else len(self.cases)
        sources = {"samples": self.real, "generated": self.generated} if cases else {}
        return Verification(
            reference=self.reference,
            inputs="+".join(name for name, used in sources.items() if used) or "none",
            cases=cases,
            error=error,
            skipped=self.unverifiable,
        )


def common_shape(one: Shape | None, other: Shape | None) -> Shape | None:
    """The narrowest that admits both."""
    if one is None or other is None or len(one) != len(other):
        return None
    return tuple(a if a == b else FREE for a, b in zip(one, other, strict=True))


def shapes_of(inputs: Tensors) -> str:
    return ", ".join(str(list(array.shape)) for array in list(inputs.values())[:4])
