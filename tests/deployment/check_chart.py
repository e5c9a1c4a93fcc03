"""`make chart-check`: installs the Helm chart on a real kube-apiserver. No pod is started."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack

import pytest

from tensorkiln.settings import Settings
from tests.deployment.programs import ROOT, free_port, run
from tests.server import wait_for

CHART = ROOT / "charts/tensorkiln"
REQUIRED = {"image": "registry.example/tensorkiln:full", "blobUrl": "s3://models"}
CHANGED = REQUIRED | {
    "gpus": 1,
    "env": {"TENSORKILN_MAX_QUEUE": 2000000, "TENSORKILN_ROOT_PATH": "/ml"},
    "imagePullSecrets": [{"name": "registry"}],
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "api": {"image": "slim", "replicas": 3, "grpcPort": 8001, "autoscaler": {"enabled": False}},
    "worker": {"networkPolicy": {"egress": [{"to": [{"ipBlock": {"cidr": "10.1.0.0/16"}}]}]}},
}


@pytest.fixture(scope="module", autouse=True)
def control_plane(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port = free_port()
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "accounts.key")
    commands = [
        f"""etcd --listen-client-urls={etcd} --advertise-client-urls={etcd}
            --listen-peer-urls={peers}""",
        f"""kube-apiserver --etcd-servers={etcd} --secure-port={port} --cert-dir=.
            --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
            --token-auth-file=tokens --authorization-mode=RBAC --service-account-issuer=check
            --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
            --service-cluster-ip-range=10.0.0.0/24""",
    ]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for command in commands:
            process = stack.enter_context(subprocess.Popen(command.split(), cwd=folder, stderr=log))
            stack.callback(process.kill)
        # A file of its own, so that no command can reach the cluster that the user works on.
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if name.startswith("HELM_")]:
            patch.delenv(name)
        patch.setenv("KUBECONFIG", str(folder / "config"))
        server, authority = f"https://127.0.0.1:{port}", folder / "apiserver.crt"
        kubectl(f"config set-cluster check --server={server} --certificate-authority={authority}")
        kubectl(f"config set-credentials check --token={token}")
        kubectl("config set-context check --cluster=check --user=check --namespace=models")
        kubectl("config use-context check")
        ready = ["kubectl", "get", "--raw", "/readyz"]
        wait_for(lambda: subprocess.run(ready, capture_output=True).returncode == 0, 120)
        kubectl("create namespace models")
        kubectl("label namespace models pod-security.kubernetes.io/enforce=restricted")
        kubectl("create serviceaccount default")
        yield


def kubectl(arguments, document=None):
    return run("kubectl", *arguments.split(), input=json.dumps(document))


def install(values):
    """Install or upgrade, and return what the server then holds, by kind and role."""
    flags = (CHART, "--values", "-")
    run("helm", "lint", "--strict", *flags, input=json.dumps(values))
    manifests = run("helm", "template", "kiln", *flags, input=json.dumps(values))
    strictly = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
    run("kubectl", "apply", "--server-side", "--force-conflicts", *strictly, "-f-", input=manifests)
    run("helm", "upgrade", "--install", "kiln", *flags, input=json.dumps(values))
    held = json.loads(kubectl("get deployment,service,hpa,pdb,networkpolicy -o json"))["items"]
    return {(o["kind"], o["metadata"]["name"].removeprefix("kiln-")): o["spec"] for o in held}


def container(objects, role):
    """As the server would admit it, under its strictest pod security standard."""
    pod = {"apiVersion": "v1", "kind": "Pod", **objects["Deployment", role]["template"]}
    pod["metadata"]["name"] = role
    admitted = json.loads(kubectl("create --dry-run=server -o json -f-", pod))
    return admitted["spec"]["containers"][0]


def test_defaults():
    objects = install(REQUIRED)
    labels = {role: objects["Deployment", role]["selector"] for role in ("api", "worker")}
    assert objects["Service", "api"]["selector"] == labels["api"]["matchLabels"]
    assert objects["PodDisruptionBudget", "api"]["selector"] == labels["api"]
    assert objects["HorizontalPodAutoscaler", "api"]["scaleTargetRef"]["name"] == "kiln-api"
    assert objects["NetworkPolicy", "worker"]["podSelector"] == labels["worker"]

    api, worker = ({each["name"] for each in container(objects, role)["env"]} for role in labels)
    assert api - worker == {"TENSORKILN_ADMIN_KEY", "TENSORKILN_API_KEY"}
    settings = {f"TENSORKILN_{name.upper()}" for name in Settings.model_fields}
    assert api - settings == {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"}


def test_every_value_changed():
    objects = install(CHANGED)
    api, worker = container(objects, "api"), container(objects, "worker")
    assert (api["image"], worker["image"]) == ("slim", REQUIRED["image"])
    assert api["resources"]["requests"]["nvidia.com/gpu"] == "1"
    assert worker["resources"]["requests"]["nvidia.com/gpu"] == "1"
    assert {"name": "TENSORKILN_MAX_QUEUE", "value": "2000000"} in api["env"]
    assert [port["port"] for port in objects["Service", "api"]["ports"]] == [8000, 8001]
    assert objects["Deployment", "api"]["replicas"] == 3
    assert ("HorizontalPodAutoscaler", "api") not in objects
    egress = objects["NetworkPolicy", "worker"]["egress"]
    assert egress[1:] == CHANGED["worker"]["networkPolicy"]["egress"]


@pytest.mark.parametrize("missing", REQUIRED)
def test_a_missing_value_is_named(missing):
    values = json.dumps(REQUIRED | {missing: ""})
    command = ["helm", "template", CHART, "--values", "-"]
    done = subprocess.run(command, input=values, capture_output=True, text=True)
    assert f"set {missing}" in done.stderr
