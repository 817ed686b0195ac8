"""Namespaces in which the agent is process 1, with no network device and no sight of microsandbox's init."""

import contextlib
import os
import re
from pathlib import Path

from keyvm.guest import libc
from keyvm.guest.linux.boot import bring_up_loopback
from keyvm.guest.mounts import SHARES
from keyvm.guest.process_groups import ROOT
from keyvm.guest.system import AGENT_ROOT

# This folder on the root disk holds the agent's files, and the host's folders are mounted in it.
_GIVEN = "/.keyvm"


def enter_namespaces() -> None:
    """Return in the new process 1. The caller's own process ends, so that the host's call does."""
    if os.fork():
        os._exit(0)
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    for stream in (1, 2):
        os.dup2(os.open("/dev/kmsg", os.O_WRONLY), stream)
    libc.unshare(libc.CLONE_NEWPID | libc.CLONE_NEWNS | libc.CLONE_NEWNET)
    if agent := os.fork():
        os.waitpid(agent, 0)
        # End the machine, as a kernel would when its process 1 dies.
        os.sync()
        libc.restart()


def prepare_system() -> list[str]:
    """Mount the file systems, and return where each host folder is."""
    libc.mount("", "/", flags=libc.MS_REC | libc.MS_PRIVATE)
    libc.mount(_GIVEN, _GIVEN, flags=libc.MS_BIND | libc.MS_REC)
    libc.mount("", _GIVEN, flags=libc.MS_REMOUNT | libc.MS_BIND | libc.MS_RDONLY)
    libc.mount("proc", "/proc", "proc")
    libc.mount("devpts", "/dev/pts", "devpts", options="gid=5,mode=620,ptmxmode=666")
    libc.mount("tmpfs", "/dev/shm", "tmpfs")
    libc.mount("tmpfs", "/run", "tmpfs", options="mode=755")
    libc.unmount(ROOT)
    os.mkdir("/run/lock")
    os.chmod("/run/lock", 0o1777)
    numbers = os.listdir(f"{_GIVEN}/shares") if os.path.isdir(f"{_GIVEN}/shares") else []
    shares = {f"{SHARES}/{number}": f"{_GIVEN}/shares/{number}" for number in numbers}
    for target, source in (shares | {AGENT_ROOT: f"{_GIVEN}/agent"}).items():
        os.makedirs(target)
        libc.mount(source, target, flags=libc.MS_BIND)
    bring_up_loopback()
    with contextlib.suppress(OSError):
        _leave_path_alone()
    return list(shares)


def _leave_path_alone() -> None:
    """Keep microsandbox from adding a folder to every login's PATH, by leaving only its markers."""
    profile = Path("/etc/profile")
    profile.write_bytes(
        re.sub(
            rb"(?s)(microsandbox scripts path >>>\n).*?(# <<< microsandbox)", rb"\1\2", profile.read_bytes()
        )
    )
