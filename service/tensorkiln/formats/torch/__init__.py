"""PyTorch: TorchScript archives, TorchScript IR text and `torch.export` programs.

Only this module and `kinds` can be imported without torch.
"""

from tensorkiln.errors import InvalidModel, listing
from tensorkiln.formats.original import Context, Found, Original, require
from tensorkiln.formats.torch import kinds
from tensorkiln.formats.unpack import Upload


def recognize(upload: Upload) -> Found | None:
    """`Found.parsed` is the `Kind` of the file."""
    every = {name: kind for name, path in upload.items() if (kind := kinds.kind_of(path))}
    models = {name: kind for name, kind in every.items() if kind in kinds.FORMATS}
    if len(models) > 1:
        raise InvalidModel(f"the upload holds several models, {listing(models)}; send one")
    for name, kind in models.items():
        return Found(kinds.FORMATS[kind], upload, name, kind)
    for name, kind in every.items():
        raise kinds.refusal(repr(name) if len(upload) > 1 else "the upload", kind)
    return None


def open_original(found: Found, context: Context) -> Original:
    require("torch", "torch", "onnxscript")
    from tensorkiln.formats.torch.opening import open_model

    return open_model(found, context)
