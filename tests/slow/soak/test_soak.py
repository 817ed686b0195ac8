"""Half an hour of ordinary use, after which the daemon holds no more than it did after five minutes."""

import contextlib
import itertools
import os
import statistics
import time

import psutil
import pytest
from client.support import client_of, sh

MINUTES = float(os.environ.get("KEYVM_SOAK_MINUTES", 30))
ROUND_SECONDS = 6
# The store and the log keep a record of every operation, and of every workspace that was deleted.
HISTORY_BYTES_A_ROUND = 24 << 10
# gVisor's kernel keeps about 5 KiB of each ended command and 75 KiB of each terminal, in every saved copy.
GUEST_BYTES_A_ROUND = 320 << 10
MEMORY_FILES = ("image/*", "memory", "base", "changes", "thinned", "state")
pytestmark = pytest.mark.timeout(MINUTES * 60 + 600)


def use(client, number):
    # A guest keeps output in a sixteenth of its memory, which at this size is full within the first minutes.
    workspace = client.open(f"kept/{number % 3}", template="minimal", memory_mib=512)
    workspace.files.write("file", os.urandom(1 << 20))
    assert sh(workspace, "head -c 4M /dev/zero | tr '\\0' x; wc -c <file").endswith("1048576")
    assert len(workspace.files.read("file").data) == 1 << 20
    terminal = workspace.terminals.open("cat")
    workspace.terminals.send(terminal.session_id, "keys\n")
    workspace.terminals.close(terminal.session_id)
    if number % 4 == 0:
        workspace.suspend()
    elif number % 4 == 1:
        workspace.fork("copy").delete()
    elif number % 4 == 2:
        workspace.checkpoint("slot")
    else:
        client.open("passing", template="minimal").delete()


def measure(daemon):
    process, history, files = psutil.Process(daemon.pid), 0, 0
    for path in daemon.home.rglob("*"):
        with contextlib.suppress(OSError):
            if path.name in ("keyvm.db", "daemon.log"):
                history += path.stat().st_size
            elif path.relative_to(daemon.home).parts[0] not in ("images", "machines", "checkpoints"):
                files += path.stat().st_size
    kinds = daemon.api.get("/v1/storage").json()["used"]
    machines = sum(one["bytes"] for one in kinds if one["kind"] in ("workspaces", "checkpoints"))
    found = (
        path.stat()
        for kind in ("machines", "checkpoints")
        for name in MEMORY_FILES
        for path in daemon.home.glob(f"{kind}/*/{name}")
    )
    guests = sum({one.st_ino: one.st_blocks * 512 for one in found}.values())
    counts = {"guests' memory": guests, "descriptors": process.num_fds(), "threads": process.num_threads()}
    return {
        "memory": process.memory_info().rss,
        "disk": machines - guests + files,
        "history": history,
        **counts,
    }


def test_memory_descriptors_and_disk_stay_flat(new_daemon):
    daemon, samples = new_daemon(KEYVM_FREEZE_AFTER_SECONDS=1, KEYVM_HIBERNATE_AFTER_SECONDS=8), []
    started = time.monotonic()
    with client_of(daemon) as client:
        for number in itertools.takewhile(
            lambda _: time.monotonic() < started + MINUTES * 60, itertools.count()
        ):
            use(client, number)
            if number % 12 == 11:
                # So that no file changes while it is measured.
                for kept in range(3):
                    client.get(f"kept/{kept}").suspend(durable=True)
                samples.append(measure(daemon))
                print(number + 1, samples[-1], flush=True)
            # Its pace leaves the workspaces time to park.
            time.sleep(max(0, started + (number + 1) * ROUND_SECONDS - time.monotonic()))
    part = len(samples) // 6
    early, late = (
        {name: statistics.median(one[name] for one in some) for name in samples[0]}
        for some in (samples[part : 2 * part], samples[-part:])
    )
    assert late["memory"] < early["memory"] * 1.05
    assert late["disk"] < early["disk"] + (4 << 20)
    assert late["guests' memory"] - early["guests' memory"] < number * GUEST_BYTES_A_ROUND
    assert late["descriptors"] <= early["descriptors"] + 8
    assert late["threads"] <= early["threads"] + 2
    assert late["history"] - early["history"] < number * HISTORY_BYTES_A_ROUND
