"""Entry points for the sandbox's tests. They touch only what the test has set up for them."""

import json
import mmap
import os
import socket
import time


def attempt_all(readable, writable, confinement):
    plan = json.loads((readable / "plan").read_text())
    secret = readable.parent / "secret"

    def datagram():
        socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", ("127.0.0.1", plan["port"]))

    attempts = {
        "write its own folder": lambda: (writable / "file").write_text("x"),
        "read another file": secret.read_text,
        "list another folder": lambda: list(readable.parent.iterdir()),
        "write another file": lambda: secret.write_text("x"),
        "write its input": lambda: (readable / "plan").write_text("x"),
        "link its input": lambda: (writable / "link").hardlink_to(readable / "plan"),
        "make a symlink": lambda: (writable / "symlink").symlink_to(secret),
        "read the test's environment": lambda: open(f"/proc/{plan['pid']}/environ").close(),  # noqa: PTH123
        "connect": lambda: socket.create_connection(("127.0.0.1", plan["port"])),
        "send a datagram": datagram,
        "signal the test": lambda: os.kill(plan["pid"], 0),
        "fork": lambda: os.fork() or os._exit(0),
        "allocate": lambda: bytearray(1 << 30),
    }
    secret.chmod(0o777)
    allowed = []
    for name, attempt in attempts.items():
        try:
            attempt()
            allowed.append(name)
        except (OSError, MemoryError):
            pass
    result = {"allowed": allowed, "environment": dict(os.environ), "confinement": confinement}
    (writable / "result").write_text(json.dumps(result))


def hoard_shared_memory(*_):
    memory = mmap.mmap(-1, 400 << 20)
    for _ in range(400):
        memory.write(bytes(1 << 20))
    time.sleep(60)
