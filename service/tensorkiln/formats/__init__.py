"""Readers that turn an upload into portable ONNX. They run in the confined child."""
