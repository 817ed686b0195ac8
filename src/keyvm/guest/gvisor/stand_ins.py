"""Programs of the agent that take the names of ones that gVisor cannot run as they are."""

import contextlib
import os

from keyvm.guest.system import own_program


def install(name: str, module: str) -> None:
    path = f"/run/keyvm/{name}"
    python = " ".join(own_program("agent"))
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o755), "w") as script:
        script.write(f'#!/bin/sh\nexec {python} -I -S -m keyvm.guest.gvisor.{module} "$@"\n')
    if os.path.exists(f"/usr/bin/{name}"):
        with contextlib.suppress(OSError):
            os.symlink(path, f"/usr/local/bin/{name}")
