"""How many workspaces of the default size stay awake in 4 GiB, and all of them growing at once."""

import collections
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from bench.rig import other_daemon, row, timing_table, verdict
from keyvm import Client

COUNT = 30
BUDGET_MIB = 4096
GROW = "python3 -c 'import time; held = b\"x\" * (500 << 20); time.sleep(1)'"
READ = "truncate -s 500M holes; " + GROW.replace('b"x" * (500 << 20)', 'open("holes", "rb").read()')


def unreclaimable_mib():
    """Return the host's memory that no file backs."""
    kib = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    names = "AnonPages", "Shmem", "PageTables", "KernelStack", "SUnreclaim"
    return sum(int(kib[f"{name}:"]) for name in names) >> 10


def grow_at_once(dense, workspaces, what, command):
    """Print how long the command takes in all of them, and return the host's memory at its peak."""
    peak = 0
    with Client(api_url=dense.url, api_key=dense.api_key) as client, ThreadPoolExecutor(COUNT) as pool:
        began = time.monotonic()
        runs = [pool.submit(client.get(one.key).commands.run, command) for one in workspaces]
        while wait(runs, timeout=0.02).not_done:
            peak = max(peak, unreclaimable_mib())
    ended = sum(one.result().exit_code == 0 for one in runs)
    took = round((time.monotonic() - began) * 1000)
    row(what, took, "", f"{ended} succeed", verdict(COUNT, ended == COUNT), 1)
    return peak


async def run(daemon, scratch):
    timing_table()
    settings = {"KEYVM_HOST_MEMORY_MIB": BUDGET_MIB, "KEYVM_FREEZE_AFTER_SECONDS": 3600}
    for verb, command in (("take", GROW), ("read", READ)):
        with other_daemon(daemon, scratch / verb, **settings) as dense:
            before = unreclaimable_mib()
            workspaces = [dense.open() for _ in range(COUNT)]
            states = collections.Counter(one.view()["residency"] for one in workspaces)
            found = ", ".join(f"{count} {state}" for state, count in states.items())
            result = found, verdict("30 awake", states["resident"] == COUNT)
            row("Idle workspaces in a budget of 4 GiB", f"{unreclaimable_mib() - before} MiB", "", *result, 1)
            peak = grow_at_once(dense, workspaces, f"All {verb} 500 MiB at once", command) - before
            result = f"{peak / BUDGET_MIB:.2f}x", verdict("1x", peak <= BUDGET_MIB)
            row("The host's memory meanwhile, at its peak", f"{peak} MiB", "the budget", *result, 1)
