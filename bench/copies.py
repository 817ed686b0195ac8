"""Forks, checkpoints and deletions of workspaces that hold much, each beside an empty one."""

import json
import shutil
import subprocess
import time

from bench.lifecycle import PAUSE_SECONDS
from bench.rig import Samples, row, timing_table, verdict
from tests.harness import HELD

ROUNDS = 3
CONTENTS = {
    "nothing": "true",
    "1 GiB": "for n in $(seq 64); do head -c 16M /dev/urandom >$n; done",
    "100,000 files": "for n in $(seq 100); do mkdir $n; touch $n/{1..1000}; done",
}
# This prints the longest time in milliseconds for which it was not run.
WATCH = """
import os, time
longest, last = 0, time.time()
open("/tmp/watching", "w").close()
while os.path.exists("/tmp/watching"):
    time.sleep(0.005)
    longest, last = max(longest, time.time() - last), time.time()
print(max(longest, time.time() - last) * 1000)
"""


def _delete(workspace):
    workspace.daemon.finish(workspace.request("DELETE", headers=HELD))


def _fork(source, name, samples):
    watcher = source.start(f"python3 -c '{WATCH}'")
    source.sh("until [ -e /tmp/watching ]; do sleep .01; done")
    with samples.timing(f"fork {name}"):
        fork = source.fork()
        fork.sh("true")
    source.sh("rm /tmp/watching")
    samples.add(f"pause {name}", float(source.read_output(watcher, wait_ms=10_000)["stdout"]["data"]))
    with samples.timing(f"delete {name}"):
        _delete(fork)


def _copy_on_host(folder, name, samples):
    subprocess.run("sync", check=True)
    with samples.timing(f"cp and sync {name}"):
        with samples.timing(f"cp {name}"):
            subprocess.run(["cp", "-a", folder, copy := folder.with_suffix(".copy")], check=True)
        subprocess.run(["sync", "--file-system", copy], check=True)
    shutil.rmtree(copy)


def _further_checkpoint(workspace):
    """The files are 1 GiB, and what the disk loses includes the few megabytes of saved memory."""
    workspace.result("/snapshot", label="first")
    time.sleep(PAUSE_SECONDS)
    free = shutil.disk_usage(workspace.daemon.home).free
    workspace.result("/snapshot", label="second")
    time.sleep(PAUSE_SECONDS)
    taken = (free - shutil.disk_usage(workspace.daemon.home).free) >> 20
    result = f"{taken / 1024:.2f}x", verdict("0.05x", taken / 1024 <= 0.05)
    row("A further checkpoint, on disk", f"{taken} MiB", "1 GiB of files", *result, 1)


def _saved_memory(daemon):
    workspace, sizes = daemon.open(idle_policy="never"), []
    for commands in (200, 1800):
        for _ in range(commands):
            workspace.sh("", argv=["/bin/true"])
        workspace.suspend()
        names = json.loads((workspace.folder / "seal.json").read_text())["files"]
        sizes.append({name: (workspace.folder / name).stat().st_blocks / 2048 for name in names})
        workspace.resume()
    before, after = (sum(files.values()) for files in sizes)
    parts = ", ".join(f"{name} {sizes[0].get(name, 0):.1f} to {mib:.1f}" for name, mib in sizes[1].items())
    result = f"{after / before:.2f}x", verdict("1.2x", after / before <= 1.2)
    row("Saved memory after 2,000 commands", f"{after:.1f} MiB: {parts}", "after 200", *result, 1)


def _forks_of_a_new_source(daemon, name, samples):
    """The first fork has to deal with all that was written. Return the source."""
    source = daemon.open(idle_policy="never")
    source.sh(f"{CONTENTS[name]}; sync", timeout_ms=3_600_000)
    for label in (name, f"{name} again"):
        subprocess.run("sync", check=True)
        _fork(source, label, samples)
        time.sleep(PAUSE_SECONDS)
    return source


async def run(daemon, scratch):
    timing_table()
    samples, sources = Samples(), {}
    for name, fill in CONTENTS.items():
        (scratch / name).mkdir()
        subprocess.run(["bash", "-c", fill], cwd=scratch / name, check=True)
    for _ in range(ROUNDS):
        daemon.delete_workspaces()
        for name in CONTENTS:
            sources[name] = _forks_of_a_new_source(daemon, name, samples)
            _copy_on_host(scratch / name, name, samples)
    samples.report(
        "The pause in a further fork, with 1 GiB", "pause 1 GiB again", "pause nothing again", times=2
    )
    samples.report("The source's pause in a fork, with 1 GiB", "pause 1 GiB", "pause nothing", times=2)
    for name in ("1 GiB", "100,000 files"):
        if daemon.api.get("/v1/daemon").json()["runtime"] == "gvisor":
            samples.add_up(
                bound := "an empty fork and 1.2x `cp -a`", ("fork nothing", 1), (f"cp {name}", 1.2)
            )
            samples.report(f"Fork with {name}", f"fork {name}", bound, times=1)
            samples.add_up(bound := "the same with a sync", ("fork nothing", 1), (f"cp and sync {name}", 1.2))
            samples.report(f"Fork with {name}", f"fork {name}", bound)
        else:
            samples.report(f"Fork with {name}", f"fork {name}", "fork nothing", times=2)
    samples.report("Delete with 100,000 files", "delete 100,000 files", "delete nothing", times=2)
    _further_checkpoint(sources["1 GiB"])
    _saved_memory(daemon)
