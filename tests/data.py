"""Public model files that are kept outside the project, in the folder that TEST_DATA_DIR names."""

import os
from pathlib import Path

import pytest

DATA = Path(os.environ.get("TEST_DATA_DIR", "unset"))
CORPUS = DATA / "corpus"

needs_data = pytest.mark.skipif(not CORPUS.is_dir(), reason="TEST_DATA_DIR is not set")
