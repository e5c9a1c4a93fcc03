"""What the three families of formats have in common."""

import sys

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
