"""ONNX, in each of its encodings."""
