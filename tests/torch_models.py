"""Saves PyTorch modules as a user would, and compares a served one with the module itself."""

import io
import zipfile

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

from tests.networks import assert_close

own_warnings = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.* is deprecated",
    "ignore:.*LeafSpec.* is deprecated",
    "ignore::torch.jit.TracerWarning",
)


def saved(content, save=torch.jit.save, **options):
    buffer = io.BytesIO()
    save(content, buffer, **options)
    return buffer.getvalue()


def scripted(module):
    return saved(torch.jit.script(module))


def traced(module, *example):
    return saved(torch.jit.trace(module, example, check_trace=False, strict=False))


def exported(module, *example, **options):
    return saved(torch.export.export(module, example, **options), torch.export.save)


def edited(archive, edit):
    """`edit` takes the name and the content of each member, and returns new content."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(buffer, "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(name, old.read(name)))
    return buffer.getvalue()


def assert_answers(served, module, **inputs):
    """`inputs` are arrays or Python values, under the names of the module's arguments."""
    arguments = [torch.tensor(a) if isinstance(a, np.ndarray) else a for a in inputs.values()]
    with torch.no_grad():
        expected = [np.asarray(leaf) for leaf in pytree.tree_leaves(module.eval()(*arguments))]
    outputs = served.infer(inputs)
    assert_close(outputs, dict(zip(outputs, expected, strict=True)))


def inputs_of(served):
    return {
        each["name"]: (each["datatype"], None if _any_rank(each) else each["shape"])
        for each in served.metadata()["inputs"]
    }


def _any_rank(tensor):
    return tensor.get("parameters", {}).get("any_rank")
