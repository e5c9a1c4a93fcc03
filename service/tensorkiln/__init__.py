"""A model server that compiles what you upload and proves it against the original."""

import os

__version__ = "0.1.0"

# The runtimes read these as they are imported, and report home without them.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
