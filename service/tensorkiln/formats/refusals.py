"""Reasons to refuse an upload that read the same whatever its format."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from tensorkiln.errors import (
    CompileError,
    InvalidModel,
    StatefulModel,
    UnsafeModel,
    UnsupportedOp,
    listing,
)


def several_models(names: Iterable[str]) -> InvalidModel:
    return InvalidModel(f"the upload holds several models, {listing(names)}; send one at a time")


def unsafe(
    what: str,
    danger: str,
    culprits: Iterable[str] = (),
    remedy: str = "export the model without it",
) -> UnsafeModel:
    return UnsafeModel(f"{what} {danger}, which an uploaded model may not do; {remedy}", culprits)


def stateful(state: Sequence[str], writer: str | None = None) -> StatefulModel:
    where = f", in {writer}" if writer else ""
    return StatefulModel(
        f"the model changes its own {listing(state)} when it is called{where}, so one caller "
        "would affect the next; export it with that state as inputs and outputs",
        state,
    )


def cannot_carry(what: str, kind: str, remedy: str) -> UnsupportedOp:
    return UnsupportedOp(f"{what} is of a kind that the protocol cannot carry ({kind}); {remedy}")


@contextmanager
def diagnosed(diagnose: Callable[[Exception], Exception]) -> Iterator[None]:
    """A library reports a bad file with whatever exception its code runs into."""
    try:
        yield
    except (CompileError, MemoryError):
        raise
    except Exception as error:
        raise diagnose(error) from None
