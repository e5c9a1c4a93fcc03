# First, because it turns ONNX Runtime's telemetry off before any test imports that.
import tensorkiln  # noqa: F401
