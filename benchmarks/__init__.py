"""Measures tensorkiln against other model servers and against bare ONNX Runtime."""

import os

# Set on import, so that it precedes ONNX Runtime's own import and reaches every child process.
os.environ.update(
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    BENTOML_DO_NOT_TRACK="true",
    DO_NOT_TRACK="1",
)
