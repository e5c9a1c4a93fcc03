"""TensorFlow's arrays and errors, in tensorkiln's terms."""

import re
from typing import Any

import numpy as np

from tensorkiln.errors import InferenceFailed
from tensorkiln.tensors import Array, as_string, map_strings


def to_array(value: Any) -> Array:
    if isinstance(value, bytes):
        value = np.array(value, object)
    array = np.asarray(value)
    if array.dtype.kind not in "OS":
        return array
    return map_strings(as_string, array)


def first_cause(error: BaseException) -> BaseException:
    """TensorFlow and Keras wrap an error in general advice, or in a model's whole config."""
    while cause := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        error = cause
    return error


def explain(error: BaseException) -> str:
    """The message, without stack traces, markup and the folders of files."""
    text = str(getattr(error, "message", error))
    text = re.sub(r"(?s)Detected at node .*?\nNode: \S+|Original stack trace.*", "", text)
    text = re.sub(r"Graph execution error:|\x1b\[\d+m", "", text)
    text = re.sub(r"\{\{function_node \S+\}\}|(?<![\w.}/-])/(?:[^\s/'\"]+/)+", "", text)
    text = re.sub(r"(?:\[\[)?\{\{node (\S+)\}\}(?:\]\])?", r"(node '\1')", text)
    return " ".join(text.split())[:600] or type(error).__name__


def rejection(error: Exception) -> InferenceFailed:
    return InferenceFailed(f"the model rejected these inputs: {explain(error)}")
