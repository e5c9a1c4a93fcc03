"""The `tensorkiln` command."""

import argparse
import sys
from contextlib import suppress

from pydantic import ByteSize, ValidationError

from tensorkiln import __version__
from tensorkiln.errors import KilnError
from tensorkiln.settings import Settings, WorkerSettings

_COMMANDS: dict[str, tuple[type[WorkerSettings], str]] = {
    "serve": (Settings, "run the API and a compile worker"),
    "worker": (WorkerSettings, "run a compile worker alone, on a server's data folder"),
}


def main() -> None:
    parser = _parser()
    flags = vars(parser.parse_args())
    try:
        settings = _COMMANDS[flags.pop("command")][0](**flags)
    except ValidationError as error:
        parser.error("; ".join(f"{_flag(str(e['loc'][0]))}: {e['msg']}" for e in error.errors()))
    try:
        with suppress(KeyboardInterrupt):
            _run(settings)
    except (KilnError, OSError) as error:
        sys.exit(f"tensorkiln: {error}")


def _run(settings: WorkerSettings) -> None:
    # Imported late, which keeps --help quick.
    from tensorkiln import logs, supervisor

    logs.configure(settings)
    if isinstance(settings, Settings):
        supervisor.serve(settings)
    else:
        from tensorkiln.store.migrate import migrate
        from tensorkiln.worker import run_worker

        migrate(settings)
        run_worker(settings)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tensorkiln", description="Compile and serve models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (settings, summary) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            argument_default=argparse.SUPPRESS,
            epilog="Each flag is also the variable TENSORKILN_<FLAG>. Sizes read like 512MiB.",
        )
        for key, field in settings.model_fields.items():
            default = field.default
            shown = default.human_readable() if isinstance(default, ByteSize) else default
            note = f" (default: {shown})" if default and not field.default_factory else ""
            action = "store_true" if field.annotation is bool else "store"
            command.add_argument(_flag(key), action=action, help=f"{field.description}{note}")
    return parser


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")
