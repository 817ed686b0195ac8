"""Transitions through MCP, each beside the floor: with no spare machine, then with a warm pool."""

import asyncio

from bench.floor import bare_machine
from bench.rig import Samples, mcp_server, other_daemon, timing_table
from tests.harness import HELD, wait_until

ROUNDS = 15
# What keyvm prepares in the background has time to end, as between an agent's turns.
PAUSE_SECONDS = 2


async def run(daemon, scratch):
    timing_table()
    async with bare_machine(scratch) as bare:
        samples = await _transitions(daemon, bare)
        samples.report("Suspend, before `durable`", "suspend", "bare suspend")
        samples.report("Resume, to the answer of `true`", "resume", "floor", times=1.2)
        samples.report("New key, to the answer of `true`", "open", "resume", times=1.2, beside="a resume")
        with other_daemon(daemon, scratch / "warm", KEYVM_WARM_POOL=1) as warm:
            samples = await _transitions(warm, bare, has_pool=True)
        if bare.runtime.name == "qemu":
            samples.report("Resume with a waiting QEMU", "resume", "floor", times=1)
        samples.report("New key from a warm pool", "open", "awake", times=2.5, beside="an awake call")


def has_spare(daemon):
    return 'keyvm_workspaces{state="frozen"} 1.0' in daemon.api.get("/metrics").text


async def _transitions(daemon, bare, has_pool=False):
    workspace, samples = daemon.open(idle_policy="never"), Samples()
    key = workspace.key
    async with mcp_server(daemon, "mcp") as call:

        def true(key):
            return call("exec", workspace_key=key, command="true")

        for number in range(ROUNDS):
            await true(key)
            with samples.timing("awake"):
                await true(key)
            with samples.timing("suspend"):
                await call("workspace_suspend", workspace_key=key, wait=True)
            workspace.suspend(durable=True)
            with samples.timing("bare suspend"):
                await bare.suspend()
            await bare.runtime.make_durable(bare.folder)
            await asyncio.sleep(PAUSE_SECONDS)
            if has_pool:
                wait_until(lambda: has_spare(daemon), "the pool")
            with samples.timing("resume"):
                await true(key)
            with samples.timing("floor"):
                await bare.resume()
                await bare.true()
            with samples.timing("open"):
                await call("workspace_open", workspace_key=f"new/{number}", template="minimal")
                await true(f"new/{number}")
            daemon.open(f"new/{number}").request("DELETE", headers=HELD)
    return samples
