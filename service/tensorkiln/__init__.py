"""A model server that compiles what you upload and proves it against the original."""

import os

__version__ = "0.1.0"

# ONNX Runtime reads this as it is imported, and reports home without it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
