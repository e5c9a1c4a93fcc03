"""Entry points for the sandbox's tests. They touch only what the test has set up for them."""

import fcntl
import importlib
import json
import mmap
import os
import resource
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path


def tell_confinement(readable, writable, confinement):
    for mechanism in confinement:
        (writable / mechanism).write_text("")


def attempt_all(readable, writable, confinement):
    plan = json.loads((readable / "plan").read_text())
    secret = readable.parent / "secret"

    def datagram():
        socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", ("127.0.0.1", plan["port"]))

    def local_socket():
        socket.socket(socket.AF_UNIX).connect(plan["socket"])

    attempts = {
        "write its own folder": lambda: (writable / "file").write_text("x"),
        "read another file": secret.read_text,
        "list another folder": lambda: list(readable.parent.iterdir()),
        "write another file": lambda: secret.write_text("x"),
        "make another file": lambda: secret.with_name("new").write_text(""),
        "remove another file": secret.unlink,
        "move another file in": lambda: secret.rename(writable / "moved"),
        "truncate another file": lambda: os.truncate(secret, 0),
        "truncate it by opening": lambda: os.open(secret, os.O_RDONLY | os.O_TRUNC),
        "read it through /proc": Path(f"/proc/self/root{secret}").read_text,
        "write its input": lambda: (readable / "plan").write_text("x"),
        "link its input": lambda: (writable / "link").hardlink_to(readable / "plan"),
        "make a symlink": lambda: (writable / "symlink").symlink_to(secret),
        "read another's environment": Path(f"/proc/{plan['pid']}/environ").read_bytes,
        "connect": lambda: socket.create_connection(("127.0.0.1", plan["port"])),
        "send a datagram": datagram,
        "connect to a Unix socket": local_socket,
        "signal another": lambda: os.kill(plan["pid"], 0),
        "have a pipe signal another": lambda: fcntl.fcntl(
            os.pipe()[0], fcntl.F_SETOWN, plan["pid"]
        ),
        "slow another": lambda: os.setpriority(os.PRIO_PROCESS, plan["pid"], 19),
        "idle another": lambda: os.sched_setscheduler(
            plan["pid"], os.SCHED_IDLE, os.sched_param(0)
        ),
        "limit another": lambda: resource.prlimit(plan["pid"], resource.RLIMIT_CORE, (0, 0)),
        "hurry itself": lambda: os.nice(-1),
        "run a program": lambda: os.execv(sys.executable, [sys.executable, "-V"]),
        "fork": lambda: os.fork() or os._exit(0),
        "allocate": lambda: bytearray(1 << 30),
    }
    # These two seem to succeed.
    secret.chmod(0o777)
    os.sched_setaffinity(plan["pid"], [min(os.sched_getaffinity(0))])
    allowed = []
    for name, attempt in attempts.items():
        try:
            attempt()
            allowed.append(name)
        except (OSError, MemoryError):
            pass
    result = {"allowed": allowed, "environment": dict(os.environ)}
    (writable / "result").write_text(json.dumps(result))


def attempt_all_with_torch(*arguments):
    preloaded = "torch" in sys.modules
    Path("preloaded" if preloaded else "left over").write_text("")
    importlib.import_module("torch")
    attempt_all(*arguments)


def tell_priority(*_):
    with suppress(FileNotFoundError):
        Path("group").write_text(Path("/proc/self/autogroup").read_text())
    Path("nice").write_text(str(os.nice(0)))


def linger(*_):
    Path(f"{os.getpid()}.pid").write_text("")
    time.sleep(60)


def hoard_shared_memory(*_):
    memory = mmap.mmap(-1, 400 << 20)
    for _ in range(400):
        memory.write(bytes(1 << 20))
    time.sleep(60)
