"""`infer`."""

from argparse import Namespace

from tensorkiln.cli import arrays
from tensorkiln.cli.models import connect


def infer(flags: Namespace) -> None:
    name, version = flags.model
    with connect(flags) as client:
        inputs = arrays.gather(client, flags)
        outputs = client.infer(
            name, inputs, version, outputs=flags.output, signature=flags.signature
        )
    arrays.deliver(outputs, flags, {"model_name": name, "model_version": outputs.version})
