"""Programs of the agent that take the names of ones that gVisor cannot run as they are."""

import contextlib
import os

from keyvm.guest.system import own_program


def install(name: str, module: str) -> None:
    _install(name, f'exec {" ".join(own_program("agent"))} -I -S -m keyvm.guest.gvisor.{module} "$@"')


def install_ss() -> None:
    """Have ss read /proc at once. It would first complain that gVisor has no netlink for sockets."""
    _install("ss", 'PROC_ROOT=/proc exec /usr/bin/ss "$@"')


def _install(name: str, command: str) -> None:
    path = f"/run/keyvm/{name}"
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o755), "w") as script:
        script.write(f"#!/bin/sh\n{command}\n")
    if os.path.exists(f"/usr/bin/{name}"):
        with contextlib.suppress(OSError):
            os.symlink(path, f"/usr/local/bin/{name}")
