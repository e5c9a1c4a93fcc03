"""The `tensorkiln` command. Only the subcommand that runs is imported, which keeps --help quick."""

import argparse
import importlib
import json
import os
import sys

from tensorkiln import __version__
from tensorkiln.errors import KilnError
from tensorkiln.terminal import printable

FAILED, UNREACHABLE, INTERRUPTED, PIPE_CLOSED = 1, 3, 130, 141

COMMANDS = {
    "serve": "run the API and a compile worker",
    "worker": "run a compile worker alone",
    "upload": "upload a model and wait until it is ready",
    "list": "list the models and their versions",
    "status": "show a version's state and compile report",
    "infer": "run a model",
    "graph": "list or draw a model's graph",
    "optimizer": "show the optimizer state in an upload",
    "alias": "show, set or remove aliases",
    "delete": "delete a version, or a whole model",
    "bench": "measure a model's throughput and latency",
    "doctor": "check what this machine can run, and say how to mend the rest",
}


class UsageError(Exception):
    """Arguments that parse, but make no sense."""


class FileProblem(KilnError):
    code = "file_error"


def main() -> None:
    name = _command_of(sys.argv[1:2])
    command = importlib.import_module(f"{__name__}.commands.{name}")
    parser = argparse.ArgumentParser(f"tensorkiln {name}", description=COMMANDS[name])
    parser.set_defaults(json=False)
    command.add_flags(parser)
    flags = parser.parse_intermixed_args(sys.argv[2:])
    try:
        code = command.run(flags)
        sys.stdout.flush()
    except UsageError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        code = INTERRUPTED
    except BrokenPipeError:
        # Or Python would try again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = PIPE_CLOSED
    except KilnError as error:
        code = _report(error, flags.json)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        code = _report(FileProblem(cause), flags.json)
    sys.exit(code)


def _command_of(arguments: list[str]) -> str:
    parser = argparse.ArgumentParser("tensorkiln", description="Compile and serve models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return str(parser.parse_args(arguments).command)


def _report(error: KilnError, as_json: bool) -> int:
    if as_json:
        extras = {"version": error.version, "request_id": error.request_id}
        print(json.dumps(error.document() | {n: value for n, value in extras.items() if value}))
    notes = [] if error.code == KilnError.code else [error.code]
    if error.status >= 500 and error.request_id:
        notes.append(f"request {error.request_id}")
    line = f"tensorkiln: {error}" + (f" [{', '.join(notes)}]" if notes else "")
    print(printable(line), file=sys.stderr)
    return FAILED if error.status else UNREACHABLE
