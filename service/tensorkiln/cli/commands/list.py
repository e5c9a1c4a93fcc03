from argparse import ArgumentParser, Namespace

from tensorkiln.cli import output
from tensorkiln.cli.remote import add_server, connect
from tensorkiln.cli.versions import engine_of, shares_of, state_of
from tensorkiln.client import Model, Status


def add_flags(parser: ArgumentParser) -> None:
    add_server(parser)


def run(flags: Namespace) -> None:
    with connect(flags) as client:
        models = client.models()
    if flags.json:
        output.dump({"models": models})
    elif not models:
        output.say("There are no models; add one with `tensorkiln upload`.")
    else:
        output.table(
            ("NAME", "VERSION", "STATE", "FORMAT", "ENGINE", "SIZE", "ALIASES", "UPLOADED"),
            [_row(model, version) for model in models for version in model["versions"]],
        )
        for model in models:
            for note in model["notes"]:
                output.say(f"{model['name']}: {note}")


def _row(model: Model, version: Status) -> list[object]:
    shares = {name: shares_of(alias["weights"]) for name, alias in model["aliases"].items()}
    aliases = [
        name if len(own) == 1 else f"{name} {own[version['version']]}"
        for name, own in shares.items()
        if version["version"] in own
    ]
    return [
        model["name"],
        version["version"],
        "unloaded" if model["unloaded"] and version["state"] == "ready" else state_of(version),
        version["format"],
        engine_of(version),
        output.size(version["size"]),
        ", ".join(aliases),
        output.moment(version["created_at"]),
    ]
