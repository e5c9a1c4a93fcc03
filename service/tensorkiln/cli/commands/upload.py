import re
from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path

from tensorkiln.cli import UsageError
from tensorkiln.cli.fields import add_fields, read_fields
from tensorkiln.cli.remote import add_server, connect
from tensorkiln.cli.versions import show_status
from tensorkiln.documents import Options


def add_flags(parser: ArgumentParser) -> None:
    add_server(parser)
    add = parser.add_argument
    add("name", nargs="?", metavar="NAME", help="the model (default: the name of PATH)")
    add("path", metavar="PATH", help="a file or a folder")
    add("surplus", nargs="*", help=SUPPRESS)
    add(
        "--external-data",
        action="append",
        default=[],
        metavar="FILE",
        help="ONNX weights; repeatable (default: PATH_data or PATH.data)",
    )
    add("--samples", metavar="FILE", help="an .npz of real inputs to verify with")
    add("--checkpoint", metavar="FILE", help="a PyTorch checkpoint with optimizer state")
    add("--no-wait", action="store_true", help="return once the upload is stored")
    add_fields(parser, Options)


def run(flags: Namespace) -> None:
    if flags.surplus:
        raise UsageError("give one file or folder, and any more files with --external-data")
    if flags.name and Path(flags.name).is_file() and Path(flags.name).suffix:
        raise UsageError(f"{flags.name!r} is a file: the name comes first, and then one path")
    name = _name_of(Path(flags.path)) if flags.name is None else flags.name
    options = read_fields(flags, Options)
    with connect(flags) as client:
        status = client.upload(
            name,
            flags.path,
            external_data=flags.external_data,
            samples=flags.samples,
            checkpoint=flags.checkpoint,
            wait=not flags.no_wait,
            progress=True,
            **options.model_dump(exclude_unset=True),
        )
        show_status(client, status, flags.json)


def _name_of(path: Path) -> str:
    path = path.absolute()
    stem = path.resolve().name if path.is_dir() else path.stem.removesuffix(".tar")
    return re.sub(r"[^A-Za-z0-9._-]+", "-", stem).strip("._-") or stem
