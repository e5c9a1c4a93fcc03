"""Says what a file is when it is not a model that can be served."""

import posixpath
import re
from pathlib import Path

from tensorkiln.errors import UnknownFormat, listing
from tensorkiln.formats.archives import GZIP, TAR, ZIP, holds_tar
from tensorkiln.formats.unpack import Upload, head_of

_EXPORT = "save the whole model as ONNX, TorchScript, .pt2, SavedModel or .keras and upload that"
_WEIGHTS = f"which holds weights but no graph; {_EXPORT}"

_BY_CONTENT = {
    rb"version https://git-lfs": "a Git LFS pointer, not the file that it points to; run "
    "`git lfs pull`, or download from a /resolve/ URL instead of /raw/",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|!--)": "an HTML page; download the "
    "file itself (on Hugging Face, from a /resolve/ URL instead of /blob/)",
    rb"(Found|Temporary Redirect|Moved Permanently)\. Redirecting": "a redirect notice; download "
    "the model again with `curl -L`",
    rb'.{5}\0\0\0\{\s*"': f"a safetensors file, {_WEIGHTS}",
    rb"GGUF": f"a GGUF file, {_WEIGHTS}",
    rb"\x93NUMPY": f"a NumPy array, {_WEIGHTS}",
    rb"\x80[\x02-\x05][\x8a\x95c\]}(]": f"a Python pickle, such as PyTorch weights; {_EXPORT}",
    rb".{4}ORTM": "in ONNX Runtime's own .ort format; upload the .onnx file that it was made from",
    rb"\x1f\x8b": "gzipped, but not a whole tar archive; unpack it and upload the model",
    rb"7z\xbc\xaf|Rar!|\xfd7zXZ|BZh|\x28\xb5\x2f\xfd": "in a kind of archive that is not read; "
    "use zip, tar or tar.gz",
    rb"\xff\xfe[ -~\r\n]\0|\xfe\xff\0[ -~\r\n]": "UTF-16 text; save it as UTF-8",
}
_BY_MEMBER = {
    "constants.pkl": "an unpacked TorchScript archive; upload the file that torch.jit.save wrote",
    "data.pkl": f"a PyTorch checkpoint, {_WEIGHTS}",
    "saved_model.pb": "a TensorFlow SavedModel whose saved_model.pb is damaged or empty",
}


def identify(path: Path) -> str | None:
    head = head_of(path)
    return next((what for mark, what in _BY_CONTENT.items() if re.match(mark, head, re.S)), None)


def refusal(upload: Upload) -> UnknownFormat:
    members = {posixpath.basename(name) for name in upload}
    for member, what in _BY_MEMBER.items():
        if member in members:
            return UnknownFormat(f"the upload is {what}")
    for name, path in upload.items():
        if _is_archive(path):
            return UnknownFormat(
                f"{name!r} is an archive within the upload, and only a lone, outermost one is "
                "unpacked; upload it by itself"
            )
        if found := identify(path):
            return UnknownFormat(f"{repr(name) if len(upload) > 1 else 'the upload'} is {found}")
    if len(upload) != 1:
        return UnknownFormat(f"no file in the upload is a model; it holds {listing(upload)}")
    [path] = upload.values()
    return UnknownFormat(
        f"the upload is not a model of a known format; it starts with {head_of(path)[:48]!r}. "
        "If it is a bare weights file (external data), send it together with its graph, as a "
        "second 'model' part or in one archive"
    )


def _is_archive(path: Path) -> bool:
    head = head_of(path)
    return bool(re.match(ZIP + b"|" + TAR, head) or (re.match(GZIP, head) and holds_tar(path)))
