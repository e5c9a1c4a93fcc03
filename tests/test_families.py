"""What the three families of formats have in common."""

import sys

import pytest

from tensorkiln.documents import UploadLimits
from tensorkiln.errors import FormatNotInstalled
from tensorkiln.formats import families
from tensorkiln.formats.detect import detect

LIMITS = UploadLimits(unpacked=1 << 20, files=10, nodes=10, nesting=2)


@pytest.mark.parametrize(
    ("text", "module", "extra"),
    [
        ('node { name: "x" op: "NoOp" }', "tensorflow", "tensorflow"),
        ("graph(%x : Tensor):\n  return (%x)", "onnxscript", "torch"),
    ],
)
def test_without_the_extra_the_install_command_is_given(tmp_path, monkeypatch, text, module, extra):
    (tmp_path / "model").write_text(text)
    monkeypatch.setitem(sys.modules, module, None)
    found = detect({"model": tmp_path / "model"}, tmp_path / "unpacked", LIMITS)
    with pytest.raises(FormatNotInstalled, match=rf"needs {module}.*pip install .*\[{extra}\]"):
        families.check_size(found, LIMITS)
