"""A SavedModel in a session, which is how TensorFlow Serving runs those of TF1 and TF2 alike."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions, ConfigProto

from tensorkiln.documents import Device
from tensorkiln.runtimes.tensorflow.values import rejection, to_array
from tensorkiln.tensors import Tensors

TAG, SIGNATURE = "serve", "serving_default"


class SessionEngine:
    def __init__(self, folder: Path, device: Device, threads: int) -> None:
        tf.config.experimental.enable_tensor_float_32_execution(False)
        config = ConfigProto(
            device_count={"GPU": int(device == "cuda")},
            gpu_options={"allow_growth": True},
            intra_op_parallelism_threads=threads,
            inter_op_parallelism_threads=threads,
        )
        graph = tf.Graph()
        with graph.as_default():
            self.session = tf.compat.v1.Session(config=config)
            loaded = tf.compat.v1.saved_model.load(self.session, [TAG], str(folder))
            ends, tensor = loaded.signature_def[SIGNATURE], graph.get_tensor_by_name
            self.feeds = {name: tensor(info.name) for name, info in ends.inputs.items()}
            # A tensor of its own for each, since one may be an input too, or have two names.
            self.fetches = {
                name: tf.identity(tensor(info.name), "output")
                for name, info in sorted(ends.outputs.items())
            }
        self._call = self._prepare()

    def limit_runs(self, seconds: int) -> None:
        self._call = self._prepare(timeout_in_ms=seconds * 1000)

    def run(self, inputs: Tensors, *, spread: bool = False) -> Tensors:
        try:
            values = self._call(*(np.asarray(inputs[name], order="C") for name in self.feeds))
        except (tf.errors.OpError, UnicodeDecodeError) as error:
            raise rejection(error) from None
        return {n: to_array(value) for n, value in zip(self.fetches, values, strict=True)}

    def _prepare(self, **run_options: int) -> Any:
        """Unlike `Session.run`, this makes the kernels now, so a missing one fails the load."""
        options = CallableOptions(
            feed=[tensor.name for tensor in self.feeds.values()],
            fetch=[tensor.name for tensor in self.fetches.values()],
            run_options=run_options,
        )
        return self.session._make_callable_from_options(options)
