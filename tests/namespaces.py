"""Running a test as root of its own namespaces, with no network but loopback and a disk that it may fill."""

import fcntl
import functools
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from keyvm.runtimes.host.requirements import SUBORDINATE_IDS, first_subordinate_ids

SCRATCH = "KEYVM_TEST_SCRATCH"
DISK_MIB = 3072
_SET_FLAGS, _UP = 0x8914, 1


def unshare():
    command = ["unshare", "--map-root-user", "--mount", "--net"]
    for kind, first in zip(("users", "groups"), first_subordinate_ids(), strict=True):
        command.append(f"--map-{kind}={first},1,{SUBORDINATE_IDS}")
    return command


def settle_in(scratch):
    """Inside: gives root its subordinate ids, and loopback."""
    (ids := scratch / "ids").write_text(f"root:1:{SUBORDINATE_IDS}\n")
    for table in ("/etc/subuid", "/etc/subgid"):
        subprocess.run(["mount", "--bind", ids, table], check=True)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def in_namespaces(test):
    """The test takes `request`. Its `tmp_path` is then on a disk of DISK_MIB, in memory."""
    if SCRATCH in os.environ:
        return test

    @functools.wraps(test)
    def outside(request, **_):
        with tempfile.TemporaryDirectory() as scratch:
            command = [*unshare(), sys.executable, __file__, request.node.nodeid]
            ended = subprocess.run(command, env=os.environ | {SCRATCH: scratch}, cwd=request.config.rootpath)
        assert ended.returncode == 0

    return outside


def _enter(scratch, test):
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_MIB}m", "small", scratch], check=True)
    settle_in(scratch)
    os.execv(
        sys.executable,
        [sys.executable, "-m", "pytest", "-qs", "--tb=short", f"--basetemp={scratch}/test", test],
    )


if __name__ == "__main__":
    _enter(Path(os.environ[SCRATCH]), sys.argv[1])
