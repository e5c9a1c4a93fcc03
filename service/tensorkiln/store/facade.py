"""How a Triton configuration shows a model's tensors to clients.

It lies outside the recipe: the engine is the same under any names, so an edit needs no compile.
"""

from pydantic import BaseModel

from tensorkiln.tensors import Shape


class Port(BaseModel, frozen=True):
    name: str
    datatype: str | None = None
    shape: Shape | None = None
    """As clients see it, with the batch axis."""
    reshape: Shape | None = None
    """As the model sees it, where that differs."""
    labels: tuple[str, ...] | None = None


class Facade(BaseModel, frozen=True):
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    max_batch_size: int = 0
