"""A real PostgreSQL and a real S3 server (SeaweedFS), each on loopback and with its own folder."""

import itertools
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import psutil
import psycopg
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.server import wait_for

HOST = "127.0.0.1"
_DEBIAN = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")))
_PATH = os.pathsep.join([os.environ["PATH"], *_DEBIAN])
_serial = itertools.count()


def missing():
    """The programs that are needed and not installed."""
    return [name for name in ("initdb", "postgres", "weed") if not shutil.which(name, path=_PATH)]


def _free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


class _Daemon:
    user = None
    stop_signal = signal.SIGKILL

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="tensorkiln-backend-"))
        self.process = None

    def launch(self):
        with (self.folder / "log").open("a") as log:
            self.process = self._run(*self.command, stdout=log, stderr=log)

    def start(self):
        if self.process is None or self.process.returncode is not None:
            self.launch()

        def is_up():
            assert self.process.poll() is None, (self.folder / "log").read_text()[-3000:]
            return self.answers()

        wait_for(is_up)
        links = psutil.Process(self.process.pid).net_connections()
        assert {link.laddr.ip for link in links if link.status == psutil.CONN_LISTEN} == {HOST}

    def stop(self):
        self.process.send_signal(self.stop_signal)
        self.process.wait()

    def close(self):
        if self.process:
            self.stop()
        shutil.rmtree(self.folder)

    @contextmanager
    def down(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def hung(self):
        """It takes connections and never answers, which is harder to notice than a refusal."""
        root = psutil.Process(self.process.pid)
        root.suspend()
        family = root.children()
        try:
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.suspend()
            yield
        finally:
            for member in (*family, root):
                with suppress(psutil.NoSuchProcess):
                    member.resume()

    def _run(self, program, *arguments, **options):
        command = [shutil.which(program, path=_PATH), *map(str, arguments)]
        # No settings of the person who runs the tests, and above all none of their keys.
        environment = {"HOME": str(self.folder), "LC_ALL": "C"}
        return subprocess.Popen(
            command, cwd=self.folder, env=environment, user=self.user, **options
        )


class Postgres(_Daemon):
    # It refuses to run as root.
    user = "nobody" if os.geteuid() == 0 else None
    # An immediate shutdown, from which it has to recover as from a crash.
    stop_signal = signal.SIGQUIT

    def __init__(self):
        super().__init__()
        [self.port], self.password = _free_ports(1), secrets.token_hex(12)
        (self.folder / "password").write_text(self.password)
        if self.user:
            shutil.chown(self.folder, self.user)
        flags = ("-U", "kiln", "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8", "-N")
        assert self._run("initdb", "-D", "data", *flags, stdout=subprocess.DEVNULL).wait() == 0
        # Without fsync, only a crash of the whole machine loses anything.
        self.command = ("postgres", "-D", "data", "-h", HOST, "-p", self.port, "-k", "", "-F")

    def url(self):
        return f"postgresql://kiln:{self.password}@{HOST}:{self.port}/postgres"

    def answers(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True

    def new_catalog(self):
        """The URL of an empty schema, which is far quicker to make than a database."""
        name = f"kiln{next(_serial)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{self.url()}?options=-csearch_path%3D{name}"


class _Weed(_Daemon):
    """Only the given ports are opened, and each would otherwise be a fixed one."""

    def __init__(self, *prefixes):
        super().__init__()
        names = [f"{prefix}port{kind}" for prefix in prefixes for kind in ("", ".grpc")]
        self.ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self.flags = (f"-ip.bind={HOST}", *(f"-{name}={port}" for name, port in self.ports.items()))

    def close(self):
        super().close()
        for port in self.ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()


class Storage(_Weed):
    """SeaweedFS behind its gateway. In 4.18 it holds up writes for 15 s after each start."""

    def __init__(self):
        super().__init__("master.", "volume.", "filer.")
        self.filer = f"{HOST}:{self.ports['filer.port']}.{self.ports['filer.port.grpc']}"
        self.command = (
            *("weed", "server", "-dir=.", f"-ip={HOST}", *self.flags, "-filer"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=1024"),
            "-volume.minFreeSpace=0",
        )

    def answers(self):
        with socket.socket() as link:
            return link.connect_ex((HOST, self.ports["filer.port.grpc"])) == 0


class Gateway(_Weed):
    """SeaweedFS's S3 server, as a process of its own, which is quick to restart."""

    def __init__(self, storage):
        super().__init__("")
        key = {"accessKey": "tests", "secretKey": secrets.token_hex(12)}
        identity = {"name": "tests", "credentials": [key], "actions": ["Admin"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.command = (
            *("weed", "s3", f"-filer={storage.filer}", *self.flags),
            *("-config=s3.json", "-port.iceberg=0"),
        )
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{HOST}:{self.ports['port']}",
            "AWS_ACCESS_KEY_ID": key["accessKey"],
            "AWS_SECRET_ACCESS_KEY": key["secretKey"],
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def client(self, url):
        return S3Store.from_url(
            url,
            endpoint=self.env["AWS_ENDPOINT_URL"],
            access_key_id=self.env["AWS_ACCESS_KEY_ID"],
            secret_access_key=self.env["AWS_SECRET_ACCESS_KEY"],
            client_options={"allow_http": True},
            retry_config={"max_retries": 0, "retry_timeout": timedelta(seconds=1)},
        )

    def answers(self):
        # SeaweedFS makes a bucket when an admin first writes to it.
        with suppress(BaseError, FileNotFoundError):
            return self.client("s3://kiln").put("probe", b"probe")

    def new_prefix(self):
        return f"s3://kiln/store{next(_serial)}"


class Backends:
    """Both servers, for the length of a `with` block."""

    def __init__(self, storage=None):
        """`storage` is one that was launched ahead, and that its caller closes."""
        self._storage = storage

    def __enter__(self):
        with ExitStack() as stack:

            def run(daemon):
                stack.callback(daemon.close)
                daemon.start()
                return daemon

            storage = self._storage or stack.enter_context(closing(Storage()))
            self.postgres = run(Postgres())
            storage.start()
            self.s3 = run(Gateway(storage))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def new_store(self):
        """The environment of a process on a store that is still empty."""
        return self.s3.env | {
            "TENSORKILN_DATABASE_URL": self.postgres.new_catalog(),
            "TENSORKILN_BLOB_URL": self.s3.new_prefix(),
        }
