"""The `tensorkiln` command. Each subcommand is imported as it runs, which keeps --help quick."""

import json
import os
import pkgutil
import sys

from tensorkiln.cli.parser import parse
from tensorkiln.errors import KilnError
from tensorkiln.terminal import printable

FAILED, UNREACHABLE, INTERRUPTED, PIPE_CLOSED = 1, 3, 130, 141


def main() -> None:
    flags = parse(sys.argv[1:])
    try:
        code = pkgutil.resolve_name(f"{__name__}.{flags.run}")(flags)
        sys.stdout.flush()
    except KeyboardInterrupt:
        code = INTERRUPTED
    except BrokenPipeError:
        # Or Python would try again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = PIPE_CLOSED
    except KilnError as error:
        code = _report(error, getattr(flags, "json", False))
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        code = _report(FileProblem(cause), getattr(flags, "json", False))
    sys.exit(code)


class FileProblem(KilnError):
    code = "file_error"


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
