"""Takes rights away from the calling process, for good.

Call it while there is one thread: a thread that already runs would escape Landlock.
"""

import ctypes
import errno
import os
import resource
import socket
import sys
from contextlib import suppress
from pathlib import Path

if sys.platform == "linux":
    import landlock

    # The import fails where the system has no libseccomp.
    with suppress(RuntimeError):
        import pyseccomp

_SYSTEM_READS = (
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/locale"),
    *("/etc/ld.so.cache", "/dev/null", "/dev/urandom"),
    *("/proc/self", "/proc/cpuinfo", "/proc/meminfo", "/sys/devices/system"),
)
_GPU_READS = (
    *("/sys", "/proc/devices", "/proc/modules", "/proc/sys/vm"),
    *("/usr/local/cuda", "/usr/local/nvidia"),
)

_DENIED_CALLS = (
    # Other processes.
    *("fork", "vfork", "execve", "execveat", "ptrace", "process_vm_readv", "process_vm_writev"),
    *("tkill", "pidfd_open", "pidfd_getfd", "pidfd_send_signal", "setsid", "setpgid"),
    *("shmget", "shmat", "msgget", "msgsnd", "msgrcv", "semget", "mq_open"),
    *("shmctl", "msgctl", "semctl", "semop", "semtimedop", "mq_unlink"),
    *("ioprio_set", "migrate_pages", "kcmp", "process_madvise"),
    # These tell the names of files in folders that Landlock has closed.
    *("inotify_add_watch", "fanotify_init"),
    # Changes to files that Landlock does not cover.
    *("truncate", "chown", "fchown", "lchown", "fchownat"),
    *("setxattr", "lsetxattr", "fsetxattr", "removexattr", "lremovexattr", "fremovexattr"),
    *("setxattrat", "removexattrat", "file_setattr"),
    # Ways round this filter, and what is left of root's powers.
    *("io_uring_setup", "bpf", "perf_event_open", "userfaultfd", "open_by_handle_at", "setrlimit"),
    *("unshare", "setns", "mount", "umount2", "fsopen", "open_tree", "pivot_root", "chroot"),
    *("keyctl", "add_key", "request_key", "init_module", "finit_module", "delete_module"),
    *("reboot", "kexec_load", "kexec_file_load", "swapon", "swapoff", "syslog", "iopl", "ioperm"),
    *("settimeofday", "clock_settime", "clock_adjtime", "adjtimex", "sethostname"),
)
# Landlock does not cover these either. Libraries that copy files expect them to succeed.
_IGNORED_CALLS = (
    *("chmod", "fchmod", "fchmodat", "fchmodat2"),
    *("utime", "utimes", "futimesat", "utimensat"),
)
_SIGNAL_CALLS = ("kill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
# Their first argument names a process or a thread, and 0 the caller.
_SCHEDULING_CALLS = ("sched_setscheduler", "sched_setparam", "sched_setattr")
# The owner of a descriptor is sent a signal, of the caller's choice, when it becomes ready.
_OWNER_COMMANDS = {"fcntl": (8, 15), "ioctl": (0x8901, 0x8902)}
_CLONE_THREAD = 0x10000
_CAPABILITY_VERSION, _CAP_DAC_OVERRIDE = 0x20080522, 1 << 1
PR_SET_PDEATHSIG = 1
# The kernel drops the upper half of an `int` argument, so a rule must not look at it.
_INT = 0xFFFFFFFF


def confine(readable: Path, writable: Path, *, memory: int, gpu: bool) -> list[str]:
    """Return the mechanisms that this system could apply."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform != "linux":
        return []
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    applied = ["rlimit"]
    _drop_capabilities()
    if _limit_files(readable, writable, gpu):
        applied.append("landlock")
    if "pyseccomp" in sys.modules:
        _limit_calls(gpu)
        applied.append("seccomp")
    return applied


def is_complete(confinement: list[str]) -> bool:
    return {"landlock", "seccomp"} <= set(confinement)


def _drop_capabilities() -> None:
    """Root keeps only its way past file modes: the libraries may be another user's."""
    libc, header = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0)
    sets = (ctypes.c_uint32 * 6)()
    libc.capget(header, sets)
    sets[:] = [sets[0] & _CAP_DAC_OVERRIDE, sets[1] & _CAP_DAC_OVERRIDE, 0, 0, 0, 0]
    libc.capset(header, sets)


def _limit_files(readable: Path, writable: Path, gpu: bool) -> bool:
    try:
        rules = landlock.Ruleset()
    except landlock.LandlockError:
        return False
    access = landlock.FSAccess

    def allow(rights: int, *paths: str | Path) -> None:
        for path in map(Path, paths):
            if path.exists():
                rules.allow(path, rules=rights if path.is_dir() else rights & access.all_file())

    read = access.READ_FILE | access.READ_DIR
    libraries = [
        path for path in os.environ.get("LD_LIBRARY_PATH", "").split(":") if path[:1] == "/"
    ]
    allow(read, readable, *sys.path, Path(sys.base_prefix, "lib"), *libraries, *_SYSTEM_READS)
    write = access.WRITE_FILE | access.MAKE_REG | access.MAKE_DIR | access.TRUNCATE | access.REFER
    allow((read | write | access.REMOVE_FILE | access.REMOVE_DIR) & access.all(), writable)
    if gpu:
        allow(read, *_GPU_READS, *Path("/proc/driver").glob("nvidia*"))
        devices = (*Path("/dev").glob("nvidia*"), Path("/dev/dxg"), Path("/proc/self/task"))
        allow((access.all_file() & ~access.EXECUTE) | access.READ_DIR, *devices)
    rules.apply()
    return True


def _limit_calls(gpu: bool) -> None:
    calls = pyseccomp.SyscallFilter(pyseccomp.ALLOW)

    def deny(name: str, *when: object, error: int = errno.EPERM) -> None:
        # A call that this libseccomp has never heard of has no number to match.
        if pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name) != -1:
            calls.add_rule(pyseccomp.ERRNO(error), name, *when)

    for name in _DENIED_CALLS:
        deny(name)
    for name in _IGNORED_CALLS:
        deny(name, error=0)
    for name in _SIGNAL_CALLS:
        deny(name, pyseccomp.Arg(0, pyseccomp.NE, os.getpid()))
    for name, commands in _OWNER_COMMANDS.items():
        for command in commands:
            deny(name, pyseccomp.Arg(1, pyseccomp.MASKED_EQ, _INT, command))
    for name in _SCHEDULING_CALLS:
        deny(name, pyseccomp.Arg(0, pyseccomp.NE, 0))
    deny("setpriority", pyseccomp.Arg(0, pyseccomp.NE, os.PRIO_PROCESS))
    deny("setpriority", pyseccomp.Arg(1, pyseccomp.NE, 0))
    # Runtimes pin their own threads by number, and a thread's number looks like any other.
    deny("sched_setaffinity", pyseccomp.Arg(0, pyseccomp.NE, 0), error=0)
    deny("prlimit64", pyseccomp.Arg(2, pyseccomp.NE, 0))
    deny("prctl", pyseccomp.Arg(0, pyseccomp.MASKED_EQ, _INT, PR_SET_PDEATHSIG))
    # Threads yes, processes no. The flags of clone3 are out of reach, so libc is sent to clone.
    deny("clone", pyseccomp.Arg(0, pyseccomp.MASKED_EQ, _CLONE_THREAD, 0))
    deny("clone3", error=errno.ENOSYS)
    if gpu:
        # The CUDA driver must open a Unix socket, but gets by without connecting it.
        deny("socket", pyseccomp.Arg(0, pyseccomp.NE, socket.AF_UNIX))
        for name in ("connect", "sendto", "sendmsg", "sendmmsg"):
            deny(name, error=errno.ENOENT)
    else:
        for name in ("socket", "socketpair", "memfd_create"):
            deny(name)
    calls.load()
