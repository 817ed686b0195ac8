"""`./run bench [NAME...]` prints Markdown tables. KEYVM_RUNTIME chooses the runtime."""

import os
import platform
import sys
import tempfile
from pathlib import Path

import uvloop

from bench import (
    beside_microsandbox,
    builds,
    calls,
    cluster,
    copies,
    density,
    desktop,
    e2b_sdk,
    lifecycle,
    memory,
    ports,
    projects,
    scale,
    shell,
    teams,
    templates,
    workloads,
)
from tests.harness import Daemon
from tests.lab import open_lab

USUAL = {
    "builds": builds.run,
    "calls": calls.run,
    "copies": copies.run,
    "density": density.run,
    "desktop": desktop.run,
    "e2b": e2b_sdk.run,
    "lifecycle": lifecycle.run,
    "memory": memory.run,
    "ports": ports.run,
    "projects": projects.run,
    "scale": scale.run,
    "shell": shell.run,
    "teams": teams.run,
    "templates": templates.run,
    "workloads": workloads.run,
}
BENCHMARKS = USUAL | {"cluster": cluster.run, "microsandbox": beside_microsandbox.run}

if sys.argv[1:] == ["lab"]:
    with open_lab() as lab:
        sys.exit(lab.run("python -m bench microsandbox", KEYVM_RUNTIME="qemu", PYTHONPATH="tests"))
if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
    sys.exit(f"No benchmark is named {', '.join(unknown)}. Choose lab, or from: {', '.join(BENCHMARKS)}.")

# Not /tmp, which is often memory and would hide the cost of disk writes.
with tempfile.TemporaryDirectory(prefix="keyvm-bench-", dir="/var/tmp") as scratch:
    daemon = Daemon(
        Path(scratch, "home"),
        KEYVM_FREEZE_AFTER_SECONDS=0.5,
        KEYVM_HIBERNATE_AFTER_SECONDS=3600,
        # Forks share most of what they are promised.
        KEYVM_HOST_MEMORY_MIB=32768,
        KEYVM_EGRESS_PERMIT="127.0.0.1",
    )
    try:
        daemon.start().open()
        status = daemon.api.get("/v1/daemon").json()
        print(f"{status['runtime']} with {status['accelerator']}, {os.cpu_count()} {platform.machine()} CPUs")
        print(f"Load average at the start: {os.getloadavg()[0]:.1f}")
        for name in sys.argv[1:] or USUAL:
            daemon.delete_workspaces()
            uvloop.run(BENCHMARKS[name](daemon, Path(scratch)))
    finally:
        daemon.tear_down()
