from argparse import ArgumentParser, Namespace

from tensorkiln.cli import UsageError, output, results
from tensorkiln.cli.remote import add_model, connect
from tensorkiln.client import Optimizer


def add_flags(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--tensor", metavar="NAME", help="print this tensor's values")
    parser.add_argument("-o", "--save", metavar="FILE", help="write that tensor as .npy")


def run(flags: Namespace) -> None:
    name, version = flags.model
    with connect(flags) as client:
        if flags.tensor is not None:
            array = client.optimizer_tensor(name, flags.tensor, version)
            results.deliver({flags.tensor: array}, flags, {})
        elif flags.save:
            raise UsageError("--save needs --tensor")
        elif flags.json:
            output.dump(client.optimizer(name, version))
        else:
            _show(client.optimizer(name, version))


def _show(found: Optimizer) -> None:
    output.say(output.styled(f"{found['name']}:{found['version']}", "bold"))
    if not (found["hyperparameters"] or found["state"] or found["accumulators"]):
        output.say("The upload holds no optimizer state.")
    output.facts(
        optimizer=found["optimizer"],
        step=None if found["step"] is None else str(found["step"]),
        state=found["state_bytes"] and output.size(found["state_bytes"]),
    )
    output.table(
        ("NAME", "KIND", "PARAMETER", "VALUE"),
        [
            (each["name"], each["kind"], each["parameter"], _exactly(each["value"]))
            for each in found["hyperparameters"]
        ],
        "Hyperparameters",
    )
    keys = ("name", "kind", "datatype", "shape", "min", "max", "mean", "norm", "non_finite")
    for title, tensors in (("State", found["state"]), ("Accumulators", found["accumulators"])):
        columns = [key.upper().replace("_", "-") for key in keys]
        output.table(columns, [[each.get(key) for key in keys] for each in tensors], title)
    output.notes(found["notes"])


def _exactly(value: object) -> str:
    """To the digits of a float32, so that 0.9999 does not read as 1."""
    return "" if value is None else f"{value:.7g}" if isinstance(value, float) else str(value)
