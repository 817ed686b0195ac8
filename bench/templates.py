"""Rebuilds, initialized services, file-first executions and volumes."""

import asyncio
import uuid

from bench.rig import Samples, timing_table
from keyvm import Client

ROUNDS = 7
STEPS = [
    {"name": "copy", "run": "cp -r /usr/lib/python3.13 /opt"},
    {"name": "list", "run": "ls -R /opt >/list"},
]
SLOW_SERVICE = {
    "run": "sleep 10; touch /tmp/ready; exec sleep infinity",
    "user": "user",
    "ready": {"command": "test -e /tmp/ready"},
    "initialized_cpu": {"compatibility": "cpu-service-v1", "reset": "true", "timeout_seconds": 30},
}
DISK_WORK = {
    "Write 200 MiB and sync": "dd if=/dev/zero of=large bs=1M count=200 conv=fsync",
    "Read it": "dd if=large of=/dev/null bs=1M",
    "Write 1,000 small files": "rm -rf small; mkdir small; for n in {1..1000}; do echo $n >small/$n; done",
    "Read them": "cat small/* >/dev/null",
}


def _build(client, slug, recipe):
    client.templates.wait(client.templates.build(slug, {"base": "minimal", **recipe}, publish=True).id)


def _rebuild(client, samples):
    for round_number in range(3):
        recipe = {"build": {"steps": STEPS}, "settings": {"env": {"ROUND": round_number}}}
        for name in ("first build", "rebuild"):
            with samples.timing(name):
                _build(client, "rebuilt", recipe)
    samples.report("Rebuild with nothing changed", "rebuild", "first build", times=0.05)


def _initialized(client, samples):
    _build(client, "warm", {"settings": {"services": {"slow": SLOW_SERVICE}}})
    for _ in range(ROUNDS):
        for template in ("warm", "minimal"):
            with samples.timing(template):
                workspace = client.open(uuid.uuid4().hex, template=template)
                workspace.commands.run("true")
            workspace.delete()
    samples.report(
        "Open with a service that needs 10 s, to the answer of `true`", "warm", "minimal", times=1.5
    )


def _executions(client, samples):
    trees = {
        count: client.open(f"tree-{count}", template="minimal", mode="file_first") for count in (10_000, 10)
    }
    for count, tree in trees.items():
        folders = min(count, 100)
        fill = (
            f"mkdir d{{0..{folders - 1}}}; for n in {{1..{count}}}; do echo $n >d$((n % {folders}))/$n; done"
        )
        assert tree.executions.run(fill, timeout=3600).exit_code == 0
    for number in range(ROUNDS):
        for count, tree in trees.items():
            with samples.timing(f"{count:,} files"):
                assert len(tree.executions.run(f"echo changed {number} >d1/1").changed) == 1
    samples.report("Execution that changes one of 10,000 files", "10,000 files", "10 files", times=2)


def _volume(client, samples):
    client.volumes.open("bench")
    workspace = client.open("volume", template="minimal", volumes={"/data": "bench"}, idle_policy="never")
    for name, script in DISK_WORK.items():
        for _ in range(3):
            for folder in ("/data", "/home/user"):
                with samples.timing(name + folder):
                    assert workspace.commands.run(script, cwd=folder).exit_code == 0
        samples.report(f"{name}, in a volume", f"{name}/data", f"{name}/home/user", beside="guest's disk")


async def run(daemon, _):
    timing_table()
    with Client(api_url=daemon.url, api_key=daemon.api_key) as client:
        for part in (_rebuild, _initialized, _executions, _volume):
            await asyncio.to_thread(part, client, Samples())
