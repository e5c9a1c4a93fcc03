"""`make conformance`: ONNX's own node cases, through HTTP.

Every case on plain tensors that bare ONNX Runtime passes must pass here too.
"""

import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases

from tensorkiln.tensors import DATATYPES
from tests.server import Served, Server


def plain_tensors(values):
    arrays = [
        onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values
    ]
    if not all(isinstance(array, np.ndarray | np.generic) for array in arrays):
        return None
    arrays = [np.asarray(a, object if a.dtype.kind == "U" else None) for a in arrays]
    return arrays if all(array.dtype in DATATYPES for array in arrays) else None


def fault_of(run, case, expected):
    try:
        for actual, wanted in zip(run(), expected, strict=True):
            assert actual.shape == wanted.shape, f"shape {actual.shape}, not {wanted.shape}"
            assert actual.dtype == wanted.dtype, f"type {actual.dtype}, not {wanted.dtype}"
            if wanted.dtype.kind in "fV":
                np.testing.assert_allclose(
                    actual.astype(float), wanted.astype(float), case.rtol, case.atol
                )
            else:
                np.testing.assert_array_equal(actual, wanted)
    except Exception as error:
        return " ".join(str(error).split())[:400] or repr(error)
    return None


def judge(server, case):
    inputs, expected = map(plain_tensors, case.data_sets[0])
    ends = [*case.model.graph.input, *case.model.graph.output]
    if inputs is None or expected is None or not all(e.type.HasField("tensor_type") for e in ends):
        return "not on plain tensors"
    feed = {value.name: array for value, array in zip(case.model.graph.input, inputs, strict=True)}

    def bare():
        source = case.model.SerializeToString()
        return onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"]).run(
            None, feed
        )

    bare_fault = fault_of(bare, case, expected)
    response = server.upload(case.model, "case")
    if response.is_success:
        served = Served(server.http, response.json())
        fault = fault_of(lambda: served.infer(feed).values(), case, expected) or fault_of(
            lambda: served.infer(feed, binary=False).values(), case, expected
        )
    else:
        fault = response.text
    server.http.delete("/v2/models/case")
    if fault and not bare_fault:
        print(f"FAILED {case.name}: {fault}", flush=True)
        return "FAILED, though bare ONNX Runtime passes"
    if fault and response.is_success:
        print(f"{case.name} is served, and like bare ONNX Runtime does not pass: {fault}")
        return "served, and passing on neither"
    return "refused" if fault else "pass here only" if bare_fault else "pass on both"


def main():
    onnxruntime.set_default_logger_severity(4)
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases() if all(w in case.name for w in sys.argv[1:])]
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder))
        try:
            verdicts = Counter(judge(server, case) for case in cases)
        finally:
            server.stop()
    print(f"{len(cases)} cases of onnx {onnx.__version__}, ONNX Runtime {onnxruntime.__version__}")
    for verdict, count in verdicts.most_common():
        print(f"{count:6}  {verdict}")
    sys.exit(any(verdict.startswith("FAILED") for verdict in verdicts))


if __name__ == "__main__":
    main()
