"""E2B's SDK beside keyvm's own client."""

import asyncio

from e2b import AsyncSandbox

from bench.rig import Samples, timing_table
from keyvm import AsyncClient


async def run(daemon, scratch):
    timing_table()
    samples = Samples()
    where = {
        "api_url": daemon.url,
        "sandbox_url": daemon.url,
        "domain": "localhost",
        "api_key": daemon.api_key,
    }
    async with AsyncClient(api_url=daemon.url, api_key=daemon.api_key) as client:
        for number in range(22):
            kept = samples if number > 1 else Samples()
            with kept.timing("create"):
                sandbox = await AsyncSandbox.create("minimal", **where)
            with kept.timing("keyvm's client's open"):
                workspace = await client.open(f"own/{number}", template="minimal")
            for turn in range(12):
                with (kept if turn > 1 else Samples()).timing("command"):
                    await sandbox.commands.run("true")
                with (kept if turn > 1 else Samples()).timing("keyvm's client"):
                    await workspace.commands.run("true")
            await asyncio.gather(sandbox.kill(), workspace.delete())
    samples.report("`true` through E2B's SDK", "command", "keyvm's client", times=1.2)
    samples.report("Create through E2B's SDK", "create", "keyvm's client's open", times=1.2)
