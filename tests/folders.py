"""Folders of models, for `--models`."""


def write(root, files):
    """By path: text, bytes or an ONNX model."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = content.SerializeToString() if hasattr(content, "graph") else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
