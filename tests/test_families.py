"""What the three families of formats have in common."""

import io
import sys
import tarfile

import pytest

from tensorkiln.documents import UploadLimits
from tensorkiln.errors import FormatNotInstalled
from tensorkiln.formats import families
from tensorkiln.formats.detect import detect

LIMITS = UploadLimits(unpacked=1 << 20, files=10, nodes=10, nesting=2)
TEXTS = {
    "onnx": '<ir_version: 10, opset_import: ["" : 21]> g (float x) => (float y) { y = Neg(x) }',
    "tensorflow": 'node { name: "x" op: "NoOp" }',
    "torch": "graph(%x : Tensor):\n  return (%x)",
}


def detected(text, folder):
    (folder / "model").write_bytes(text.encode())
    return detect({"model": folder / "model"}, folder / "unpacked", LIMITS)


@pytest.mark.parametrize("family", TEXTS)
def test_text_is_recognized_below_a_licence(tmp_path, family):
    licence = "\ufeff" + "# Permission is granted to use this graph.\r\n" * 100
    assert detected(licence + TEXTS[family], tmp_path).family == family


@pytest.mark.parametrize(
    ("extra", "module"), [("tensorflow", "tensorflow"), ("torch", "onnxscript")]
)
def test_without_the_extra_the_install_command_is_given(tmp_path, monkeypatch, extra, module):
    monkeypatch.setitem(sys.modules, module, None)
    found = detected(TEXTS[extra], tmp_path)
    with pytest.raises(FormatNotInstalled, match=rf"needs {module}.*pip install .*\[{extra}\]"):
        families.check_size(found, LIMITS)


def test_a_hard_link_in_a_tar_is_a_file(tmp_path):
    """Or else the newest version would be passed over, where it shares a file with an older."""
    graph = b"saved_model_schema_version: 1"
    older, newer = tarfile.TarInfo("1/saved_model.pbtxt"), tarfile.TarInfo("2/saved_model.pbtxt")
    older.size, newer.type, newer.linkname = len(graph), tarfile.LNKTYPE, older.name
    with tarfile.open(tmp_path / "model", "w:gz") as archive:
        archive.addfile(older, io.BytesIO(graph))
        archive.addfile(newer)
    found = detect({"model": tmp_path / "model"}, tmp_path / "unpacked", LIMITS)
    assert (found.name, found.path.read_bytes()) == (newer.name, graph)
