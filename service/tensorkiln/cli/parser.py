"""The commands and their flags."""

import argparse
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from tensorkiln import __version__

Add: TypeAlias = Callable[..., Any]

_INPUTS = (
    "NAME=FILE.npy or NAME=JSON; a .npy, .npz or .json file; or - for JSON on standard input "
    "(default: the model's own example)"
)


class Reference(NamedTuple):
    name: str
    version: str | None


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tensorkiln", description="Compile and serve models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in (
        ("serve", "run the API and a compile worker"),
        ("worker", "run a compile worker alone"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        if arguments[:1] == [name]:
            from tensorkiln.cli.serve import add_settings

            add_settings(command, name)

    for name, run, summary, add_flags in (
        ("upload", "models:upload", "upload a model and wait until it is ready", _upload),
        ("list", "models:list_models", "list the models and their versions", lambda add: None),
        ("status", "models:status", "show a version's state and compile report", _status),
        ("infer", "infer:infer", "run a model", _infer),
        ("graph", "contents:graph", "list or draw a model's graph", _graph),
        ("optimizer", "contents:optimizer", "show the optimizer state in an upload", _optimizer),
        ("alias", "models:alias", "show, set or remove aliases", _alias),
        ("delete", "models:delete", "delete a version, or a whole model", _delete),
        ("bench", "bench:bench", "measure a model's throughput and latency", _bench),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run, refuse=command.error)
        add_flags(command.add_argument)
        add = command.add_argument_group("for every client command").add_argument
        add("--url", help="the server (default: TENSORKILN_URL, or http://127.0.0.1:8000)")
        add("--key", help="its key (default: TENSORKILN_KEY, which other users cannot see)")
        add("--timeout", type=_seconds, default=300, help="seconds that it may stay silent (300)")
        add("--json", action="store_true", help="print JSON, errors included")

    summary = "check what this machine can run, and say how to mend the rest"
    command = commands.add_parser("doctor", help=summary, description=summary)
    command.set_defaults(run="doctor:doctor")
    command.add_argument("--json", action="store_true", help="print JSON")

    flags, extra = parser.parse_known_args(arguments)
    # argparse gives up on a list of positionals at the first flag.
    if hasattr(flags, "items") and not any(word.startswith("--") for word in extra):
        flags.items += extra
    elif extra:
        commands.choices[flags.command].error(f"unrecognized arguments: {' '.join(extra)}")
    return flags


def _model(add: Add) -> None:
    add("model", type=_reference, metavar="NAME[:VERSION]", help="VERSION is a number or an alias")


def _upload(add: Add) -> None:
    add(
        "items", nargs="+", metavar="[NAME] PATH", help="a file or folder; NAME defaults to its own"
    )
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
    add(
        "--no-promote",
        dest="promote",
        action="store_const",
        const=False,
        help="answer only when asked for by number or alias",
    )
    add("--device", help="auto (default), cpu, cuda or cuda:N")
    add("--optimize", choices=("none", "basic", "all"), help="default: all")
    add("--tolerance", type=float, help="the error accepted in exchange for speed; needs --samples")
    add("--batching", choices=("auto", "off"), help="default: auto")
    add("--input", action="append", metavar="SPEC", help="NAME:FP32:-1x3x224x224; repeatable")
    add("--output", action="append", metavar="NAME", help="serve this tensor; repeatable")
    add("--signature", help="the SavedModel signature or TorchScript method")
    add(
        "--by-position",
        action="store_const",
        const=True,
        help="match --input to PyTorch inputs by order",
    )


def _status(add: Add) -> None:
    _model(add)
    add("--wait", action="store_true", help="wait until the compile has ended")


def _infer(add: Add) -> None:
    _model(add)
    add("items", nargs="*", metavar="INPUT", help=_INPUTS)
    add("--output", action="append", default=[], metavar="NAME", help="only this one; repeatable")
    add("--signature", help="another of a SavedModel's signatures")
    add("-o", "--save", metavar="FILE", help="write the outputs as .npz, or a lone one as .npy")


def _graph(add: Add) -> None:
    _model(add)
    add("--stage", choices=("source", "imported", "optimized"), help="default: optimized")
    add("--first", type=int, help="the first op, counted in execution order")
    add("--last", type=int, help="the first op to leave out")
    add("--names", action="store_true", help="write names in a drawing")
    add("-o", "--save", metavar="FILE", help="draw it into a .svg, .png, .pdf or .dot file")


def _optimizer(add: Add) -> None:
    _model(add)
    add("--tensor", metavar="NAME", help="print this tensor's values")
    add("-o", "--save", metavar="FILE", help="write that tensor as .npy")


def _alias(add: Add) -> None:
    add("name", metavar="NAME", help="the model")
    add(
        "items",
        nargs="*",
        metavar="ALIAS [VERSION[=WEIGHT] ...]",
        help="as in `default 1=90 2=10`; the alias `default` answers when no version is named",
    )
    add("--delete", action="store_true", help="remove the alias")


def _delete(add: Add) -> None:
    _model(add)
    add("-y", "--yes", action="store_true", help="do not ask before deleting every version")


def _bench(add: Add) -> None:
    _model(add)
    add("items", nargs="*", metavar="INPUT", help=_INPUTS)
    add("-c", "--connections", type=_connections, default=16, help="requests at a time (16)")
    add("-s", "--seconds", type=_seconds, default=5, help="how long to measure (5)")


def _reference(text: str) -> Reference:
    name, colon, version = text.partition(":")
    # An unset shell variable must not turn `delete NAME:$OLD` into `delete NAME`.
    if not name or (colon and not version):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME or NAME:VERSION")
    return Reference(name, version or None)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0 to 1000000")
    return seconds


def _connections(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1000:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 1000")
    return int(text)
