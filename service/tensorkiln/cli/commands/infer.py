from argparse import ArgumentParser, Namespace

from tensorkiln.cli import results
from tensorkiln.cli.inputs import add_inputs, read_inputs
from tensorkiln.cli.remote import add_model, connect


def add_flags(parser: ArgumentParser) -> None:
    add_model(parser)
    add_inputs(parser)
    add = parser.add_argument
    add("--output", action="append", default=[], metavar="NAME", help="only this one; repeatable")
    add("--signature", help="another of a SavedModel's signatures")
    add("-o", "--save", metavar="FILE", help="write the outputs as .npz, or a lone one as .npy")


def run(flags: Namespace) -> None:
    name, version = flags.model
    with connect(flags) as client:
        inputs = read_inputs(client, flags)
        outputs = client.infer(
            name, inputs, version, outputs=flags.output, signature=flags.signature
        )
    results.deliver(outputs, flags, {"model_name": name, "model_version": outputs.version})
