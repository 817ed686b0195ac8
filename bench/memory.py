"""What memory in use costs a suspend, a resume and a fork, and what workspaces cost the host."""

import asyncio
import contextlib
import os
import time
from pathlib import Path

import psutil

from bench.rig import Samples, mcp_server, other_daemon, row, table, timing_table, verdict
from tests.harness import HELD, jails_using, wait_until

ROUNDS = 3
SIZE = {"caps": {"memory_mib": 3072}, "idle_policy": "never"}
# Touches its memory again whenever it is asked, so that each save finds it mapped and dirty.
HOLD = """mkfifo ask answer; python3 -c "
memory = bytearray({mib} << 20)
while open('ask').read():
    memory[::4096] = b'x' * ({mib} << 8)
    open('answer', 'w').close()
" >/dev/null 2>&1 &"""
TOUCH = "echo >ask; cat answer"


def _holding(daemon, mib):
    workspace = daemon.open(**SIZE)
    workspace.sh(HOLD.format(mib=mib))
    workspace.sh(TOUCH)
    return workspace


async def run(daemon, scratch):
    async with mcp_server(daemon, "mcp") as call:
        timing_table()
        for benchmark in (_suspends, _forks):
            await benchmark(daemon, call)
            daemon.delete_workspaces()
    table("Cost", "MiB", "Beside", "Target")
    if daemon.api.get("/v1/daemon").json()["runtime"] == "qemu":
        for benchmark in (_sixteen_forks, _writes):
            benchmark(daemon)
            daemon.delete_workspaces()
    with other_daemon(daemon, scratch / "cold", KEYVM_COMPRESS_AFTER_SECONDS=4) as cooling:
        await asyncio.to_thread(_footprints, cooling)


async def _suspends(daemon, call):
    idle, full, samples = daemon.open(**SIZE), _holding(daemon, 2048), Samples()
    for _ in range(ROUNDS):
        for name, workspace, command in (("idle", idle, "true"), ("full", full, TOUCH)):
            workspace.sh(command)
            with samples.timing(f"{name} suspend"):
                await call("workspace_suspend", workspace_key=workspace.key, wait=True)
            workspace.suspend(durable=True)
            with samples.timing(f"{name} resume"):
                await call("exec", workspace_key=workspace.key, command="true")
    for step in ("suspend", "resume"):
        samples.report(
            f"{step.title()} with 2 GiB in use", f"full {step}", f"idle {step}", times=1.5, beside="idle"
        )


async def _forks(daemon, call):
    samples = Samples()

    async def fork(name, source):
        with samples.timing(name):
            await call("workspace_fork", workspace_key=source.key, new_key=f"{source.key}/{name}", wait=True)
            await call("exec", workspace_key=f"{source.key}/{name}", command="true")
        source.sh("true")
        return daemon.open(f"{source.key}/{name}")

    for _ in range(ROUNDS):
        await fork("idle", daemon.open(**SIZE))
        copy = await fork("full", full := _holding(daemon, 1024))
        with samples.timing("first suspend"):
            await call("workspace_suspend", workspace_key=copy.key, wait=True)
        copy.request("DELETE", headers=HELD)
        full.sh(TOUCH)
        copy = await fork("rewritten", full)
        copy.sh(TOUCH)
        with samples.timing("rewritten suspend"):
            await call("workspace_suspend", workspace_key=copy.key, wait=True)
        daemon.delete_workspaces()
    samples.report("Fork with 1 GiB in use, to the copy's answer", "full", "idle", times=2)
    samples.report("Fork again, after rewriting that GiB", "rewritten", "idle")
    samples.report("A fork's first suspend", "first suspend", "idle", beside="an idle fork")
    samples.report("The same, after rewriting 1 GiB", "rewritten suspend", "idle", beside="an idle fork")


def _guest_ram(workspace):
    """Its share of what is resident, counting what it maps of a file and what it has copied."""
    maps = psutil.Process(*workspace.pids).memory_maps()
    return sum(one.pss for one in maps if one.path.startswith("/machine/memory")) >> 20


def _sixteen_forks(daemon):
    parent = daemon.open(caps={"memory_mib": 1024}, idle_policy="never")
    parent.sh(HOLD.format(mib=512))
    parent.sh(TOUCH)
    before, copies = _guest_ram(parent), [parent.fork() for _ in range(16)]
    # Each maps all of the held memory, by reading it.
    read = "pid=$(pgrep python3); awk '!$6 {print $1}' /proc/$pid/maps | while IFS=- read a b; do "
    read += "dd if=/proc/$pid/mem bs=1M iflag=skip_bytes,count_bytes skip=$((0x$a)) count=$((0x$b-0x$a)) "
    for copy in copies:
        copy.sh(read + "of=/dev/null status=none; done; true", user="root")
    total = sum(map(_guest_ram, (parent, *copies)))
    row(
        "Guest RAM of a workspace and 16 forks",
        total,
        f"{before}, itself before",
        verdict("2x", total < 2 * before),
    )


def _written_mib(workspace):
    return psutil.Process(*workspace.pids).io_counters().write_bytes >> 20


def _writes(daemon):
    """With writeback forced every 5 s. Linux's default is 30."""
    for name, workspace in (("owned", _holding(daemon, 256)), ("borrowed", _holding(daemon, 256).fork())):
        session = workspace.start(f"while true; do {TOUCH}; done")
        os.sync()
        before = _written_mib(workspace)
        for _ in range(4):
            time.sleep(5)
            os.sync()
        row(
            f"Written in 20 s by a guest that keeps changing 256 MiB, {name}",
            _written_mib(workspace) - before,
            "",
            "",
        )
        workspace.json("POST", f"/exec/{session}/cancel")


def _own_disk_mib(folder):
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):
            status = path.lstat()
            total += status.st_blocks * 512 if status.st_nlink == 1 else 0
    return round(total / (1 << 20), 1)


def _footprints(daemon):
    workspace = daemon.open(idle_policy="never")
    workspace.sh("git --version; python3 -c 'import json'")
    memory = sum(one.pss for process in jails_using(workspace.folder) for one in process.memory_maps())
    row("Memory of an awake `minimal` workspace (PSS)", memory >> 20, "", "")
    workspace.suspend(durable=True)
    row("Its own disk use, hibernated", _own_disk_mib(workspace.folder), "", "")
    wait_until(lambda: ".zst" in Path(workspace.folder, "seal.json").read_text(), "compression")
    row("The same, cold", _own_disk_mib(workspace.folder), "", "")
