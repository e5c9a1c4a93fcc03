"""Sketches an upload in each of PyTorch's formats."""

from tensorkiln.formats.original import Context, Found
from tensorkiln.formats.torch.sketch.program import sketch_program
from tensorkiln.formats.torch.sketch.script import sketch_script
from tensorkiln.graph.sketch import Sketch


def sketch_source(found: Found, context: Context) -> Sketch:
    return sketch_program(found) if found.parsed == "program" else sketch_script(found, context)
