"""The confined child that draws. Graphviz is C, and what it reads comes from an upload."""

import os
from importlib.resources import files
from pathlib import Path
from xml.sax.saxutils import escape

import msgspec

from tensorkiln.errors import NotFound
from tensorkiln.graph.document import Graph
from tensorkiln.graph.painter import GRAPH_FILE, PICTURE_FILE, REFUSAL_FILE, VIEW_FILE
from tensorkiln.graph.view import View

# In inches. Cairo's images end at 32,767 pixels a side, and PDF readers at 200 inches.
_LARGEST = {"png": "60,320", "pdf": "199,199"}
# Graphviz's wheel links to these, which a minimal system lacks.
_INSTALL = "on Debian, install libexpat1 libglib2.0-0 libx11-6 libxext6 libxrender1"


def main(readable: Path, writable: Path, confinement: list[str]) -> None:
    # Inference comes first.
    os.nice(5)
    _use_own_font(writable)
    view = msgspec.json.decode((readable / VIEW_FILE).read_bytes(), type=View)
    try:
        picture = _draw(Graph.read(readable / GRAPH_FILE), view)
    except NotFound as error:
        (writable / REFUSAL_FILE).write_text(str(error))
    else:
        (writable / PICTURE_FILE).write_bytes(picture)


def _use_own_font(folder: Path) -> None:
    """The system may have no fonts. This one is wide, so a browser's fits the boxes as well."""
    fonts, cache = escape(str(files("ttf_opensans"))), escape(str(folder / "font-cache"))
    config = folder / "fonts.conf"
    config.write_text(f"<fontconfig><dir>{fonts}</dir><cachedir>{cache}</cachedir></fontconfig>")
    os.environ["FONTCONFIG_FILE"] = str(config)


def _draw(graph: Graph, view: View) -> bytes:
    if view.format == "json":
        return msgspec.json.encode(view.part(graph))
    dot = view.dot(graph)
    if view.format == "dot":
        return dot.encode()
    try:
        import pygraphviz
    except ImportError as error:
        raise NotFound(f"this server cannot draw ({error}); {_INSTALL}") from None
    layout = pygraphviz.AGraph(string=dot)
    if view.format in _LARGEST:
        layout.graph_attr["size"] = _LARGEST[view.format]
    picture: bytes = layout.draw(format=view.format, prog="dot")
    return picture
