"""How many idle workspaces of the default size stay in a budget of 4 GiB, and all of them growing at once."""

import collections
import time
from concurrent.futures import ThreadPoolExecutor

from bench.rig import other_daemon, row, timing_table, verdict
from keyvm import Client

COUNT = 30
GROW = "python3 -c 'bytearray(b\"x\") * (500 << 20)'"


async def run(daemon, scratch):
    timing_table()
    with other_daemon(daemon, scratch / "dense", KEYVM_HOST_MEMORY_MIB=4096) as dense:
        workspaces = [dense.open() for _ in range(COUNT)]
        states = collections.Counter(one.view()["residency"] for one in workspaces)
        found = ", ".join(f"{count} {state}" for state, count in states.items())
        row(
            "Idle workspaces in a budget of 4 GiB",
            "",
            "",
            found,
            verdict("30 awake", states["resident"] == COUNT),
            1,
        )
        with Client(api_url=dense.url, api_key=dense.api_key) as client, ThreadPoolExecutor(COUNT) as pool:
            began = time.monotonic()
            runs = list(pool.map(lambda one: client.get(one.key).commands.run(GROW), workspaces))
        ended = sum(one.exit_code == 0 for one in runs)
        took = round((time.monotonic() - began) * 1000)
        row("All take 500 MiB at once", took, "", f"{ended} succeed", verdict(COUNT, ended == COUNT), 1)
