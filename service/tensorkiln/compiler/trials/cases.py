"""The inputs that the original was tried on, and its answers."""

from dataclasses import dataclass, field

from tensorkiln.report import Verification
from tensorkiln.tensors import Signature, Tensors


@dataclass(frozen=True)
class Case:
    label: str
    inputs: Tensors
    outputs: Tensors
    real: bool = False
    """It is one of the user's samples."""


@dataclass
class Trials:
    reference: str
    signature: Signature
    """The original's, corrected by what was seen."""
    cases: list[Case] = field(default_factory=list)
    """The first also serves to warm engines up."""
    refused: list[Tensors] = field(default_factory=list)
    """Well-formed inputs that the original does not answer, so a conversion must not either."""
    samples: int = 0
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

    def verification(self, error: float | None) -> Verification:
        cases = 0 if self.unverifiable else len(self.cases)
        sources = {"samples": cases and self.samples, "generated": cases > self.samples}
        return Verification(
            reference=self.reference,
            inputs="+".join(name for name, used in sources.items() if used) or "none",
            cases=cases,
            error=error,
            skipped=self.unverifiable,
        )
