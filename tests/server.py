"""A real `tensorkiln` process, and an httpx client that speaks NumPy to it."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import numpy as np
import psutil

from tensorkiln.tensors import DATATYPES, DTYPES

_serial = itertools.count()


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class Command:
    def __init__(self, command, folder, *flags, env=None, cpus=None, wrapper=()):
        folder.mkdir(parents=True, exist_ok=True)
        self.data_dir = folder / "data"
        self._log = folder / f"{command}-{next(_serial)}.log"
        own = {k: v for k, v in os.environ.items() if not k.startswith("TENSORKILN_")}
        # At its usual priority a compile would wait for every other test on the machine.
        own["TENSORKILN_COMPILE_NICE"] = "0"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [
                    *wrapper,
                    sys.executable,
                    "-m",
                    "tensorkiln",
                    command,
                    "--data-dir",
                    self.data_dir,
                    *flags,
                ],
                env=own | (env or {}),
                stdout=log,
                stderr=log,
                preexec_fn=cpus and (lambda: os.sched_setaffinity(0, cpus)),
            )

    @property
    def log(self):
        return self._log.read_text()

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stop(self):
        self.process.terminate()
        self.process.wait(40)

    def kill(self):
        """As a power cut would: every process, with no warning."""
        family = self.family()
        self.process.kill()
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGKILL)
        self.process.wait()


class Server(Command):
    def __init__(self, folder, *flags, until="ready", **options):
        super().__init__("serve", folder, "--port", "0", *flags, **options)

        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"serving on http://.*:(\d+)", self.log)

        self.port = int(wait_for(announced)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        wait_for(lambda: self.http.get(f"/v2/health/{until}").is_success)

    def stop(self):
        self.http.close()
        super().stop()

    def api_process(self):
        return next(
            member
            for member in self.family()
            if any(link.laddr.port == self.port for link in member.net_connections())
        )

    def confined_children(self):
        """Those that run models. Each is a fork of a zygote, whose command line it keeps."""
        found = []
        for member in self.family():
            with suppress(psutil.NoSuchProcess):
                if all(
                    "tensorkiln.runtimes.hosted:serve" in p.cmdline()
                    for p in (member, member.parent())
                ):
                    found.append(member)
        return found

    def upload(self, model=None, name=None, *, files=None, **options):
        """Post a model (a proto, text or bytes) and, unless told otherwise, wait for it."""
        content = model.SerializeToString() if hasattr(model, "SerializeToString") else model
        url = f"/v2/models/{name or f'model-{next(_serial)}'}"
        return self.http.post(url, content=content, files=files, params={"wait": True} | options)

    def serve(self, model=None, name=None, **options):
        response = self.upload(model, name, **options)
        assert response.status_code == 201, response.text
        return Served(self.http, response.json())

    def refusal(self, model=None, **options):
        response = self.upload(model, **options)
        assert response.status_code == 422, response.text
        return response.json()["code"], response.json()["error"]

    def model(self, name):
        return Served(self.http, self.http.get(f"/v2/models/{name}/status").json())


class Served:
    def __init__(self, http, status):
        self.http, self.status = http, status
        self.name, self.engine, self.report = status["name"], status["engine"], status["report"]
        self.path = f"/v2/models/{self.name}"

    def metadata(self):
        return self.http.get(self.path).raise_for_status().json()

    def post(self, inputs, *, binary=True, version=None):
        body, headers = encode_request(inputs, binary)
        path = f"{self.path}/versions/{version}" if version else self.path
        return self.http.post(f"{path}/infer", content=body, headers=headers)

    def infer(self, inputs, **options):
        response = self.post(inputs, **options)
        assert response.status_code == 200, response.text
        return decode_reply(response.content, response.headers)


# These two are written from the protocol's text, and share nothing with the server's codec.
def encode_request(inputs, binary):
    tensors, blocks = [], []
    for name, array in inputs.items():
        array = np.asarray(array)
        array = array.astype(object) if array.dtype.kind == "U" else array
        tensor = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        if not binary:
            tensor["data"] = array.ravel().tolist()
        else:
            if array.dtype == object:
                texts = [text if isinstance(text, bytes) else text.encode() for text in array.flat]
                blocks.append(b"".join(len(text).to_bytes(4, "little") + text for text in texts))
            else:
                blocks.append(array.tobytes())
            tensor["parameters"] = {"binary_data_size": len(blocks[-1])}
        tensors.append(tensor)
    text = json.dumps({"inputs": tensors, "parameters": {"binary_data_output": binary}}).encode()
    headers = {"Inference-Header-Content-Length": str(len(text))} if binary else {}
    return b"".join([text, *blocks]), headers


def decode_reply(body, headers):
    start = int(headers.get("inference-header-content-length", len(body)))
    outputs = {}
    for tensor in json.loads(body[:start])["outputs"]:
        dtype = DTYPES[tensor["datatype"]]
        if "data" in tensor:
            array = np.array(tensor["data"], dtype)
        else:
            block = body[start : start + tensor["parameters"]["binary_data_size"]]
            start += len(block)
            array = _texts(block) if tensor["datatype"] == "BYTES" else np.frombuffer(block, dtype)
        outputs[tensor["name"]] = array.reshape(tensor["shape"])
    return outputs


def _texts(block):
    texts = []
    while block:
        end = 4 + int.from_bytes(block[:4], "little")
        texts.append(block[4:end].decode())
        block = block[end:]
    return np.array(texts, object)
