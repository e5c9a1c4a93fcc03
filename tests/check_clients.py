"""Other servers' clients and tools that are too large or too slow for `make test`."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks.rivals import install
from tests.data import CORPUS, needs_data
from tests.networks import mlp, scale
from tests.rpc import grpc_address
from tests.tensorflow_models import zipped


def test_kserves_clients(server):
    script = Path(__file__).with_name("kserve_client.py")
    name = server.serve(scale(2)).name
    command = [install("kserve"), "-P", script, name, server.url, grpc_address(server)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    answers = json.loads(run.stdout.splitlines()[-1])
    assert answers == {way: [2, 5] for way in ("typed", "raw", "JSON", "binary", "v1")}


@pytest.mark.skipif(not shutil.which("perf_analyzer"), reason="perf_analyzer is not installed")
@pytest.mark.parametrize("way", ["http", "grpc", "grpc --async --streaming"])
def test_perf_analyzer(server, way):
    address = f"127.0.0.1:{server.port}" if way == "http" else grpc_address(server)
    command = f"perf_analyzer -m {server.serve(mlp()).name} -u {address} -i {way} -b 2"
    command += " --concurrency-range 4 --measurement-interval 300 --stability-percentage 999"
    run = subprocess.run(command.split(), capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    # These two come from the server's statistics.
    rows, requests = (
        int(re.search(rf"{label} count: (\d+)", run.stdout)[1])
        for label in ("Inference", "Successful request")
    )
    assert requests > 0 and rows == pytest.approx(2 * requests, rel=0.1)


@needs_data
def test_the_call_of_tensorflow_servings_docker_guide_and_the_other_signatures(server):
    folder = CORPUS / "tf-serving/servables/tensorflow/testdata/saved_model_half_plus_two_cpu"
    server.serve(zipped(folder), "half_plus_two_cpu")

    def ask(verb, **body):
        return server.http.post(f"/v1/models/half_plus_two_cpu:{verb}", json=body).json()

    assert ask("predict", instances=[1.0, 2.0, 5.0]) == {"predictions": [2.5, 3.0, 4.5]}
    assert ask("predict", instances=[[2]], signature_name="regress_x2_to_y3") == {
        "predictions": [[4]]
    }
    answer = ask(
        "classify", signature_name="classify_x_to_y", examples=[{}, {}], context={"x": 4.0}
    )
    assert answer == {"results": [[["", 4]], [["", 4]]]}
    assert "does not take tf.Examples" in ask("regress", examples=[{"x": 1.0}])["error"]
    metadata = server.http.get("/v1/models/half_plus_two_cpu/metadata").json()["metadata"]
    assert len(metadata["signature_def"]["signature_def"]) == 5
