"""Variables that can be listed without reading their values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import tensorflow as tf

from tensorkiln.errors import InvalidModel
from tensorkiln.formats.original import Context, Found
from tensorkiln.formats.tensorflow.read import CHECKPOINT, lay_out
from tensorkiln.tensors import Array, Shape
from tensorkiln.training.findings import Setting, Slot


@dataclass(frozen=True)
class Variable:
    name: str
    shape: Shape | None
    read: Callable[[], Array] | None
    datatype: str | None = None

    def as_slot(self, kind: str, weight: str | None = None) -> Slot:
        return Slot(self.name, kind, weight, self.read, self.datatype, self.shape)

    def as_setting(self, kind: str, weight: str | None = None) -> Setting:
        return Setting(self.name, kind, self.read() if self.read else None, weight)


def checkpoint_of(found: Found, context: Context) -> dict[str, Variable]:
    """The variables of a SavedModel, by their keys."""
    prefix = lay_out(found, context.folder) / CHECKPOINT
    if not prefix.with_suffix(".index").exists():
        return {}

    def read(key: str) -> Array:
        try:
            value = reader.get_tensor(key)
        except (tf.errors.OpError, IndexError, RuntimeError):
            raise InvalidModel("the SavedModel's variables are missing or damaged") from None
        # NumPy's own string type would cut off trailing zeros.
        return np.asarray(value, object if isinstance(value, bytes) else None)

    reader = tf.train.load_checkpoint(str(prefix))
    shapes = sorted(reader.get_variable_to_shape_map().items())
    return {key: Variable(key, tuple(shape), partial(read, key)) for key, shape in shapes}
