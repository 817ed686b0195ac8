"""keyvm on qemu with KVM, through MCP, beside the microsandbox SDK used directly. Both have the same size."""

import os
import time

from microsandbox import Image, Sandbox, Snapshot

from bench.lifecycle import has_spare
from bench.rig import Samples, mcp_server, other_daemon, timing_table
from keyvm.runtimes.contract import Shape
from keyvm.runtimes.microsandbox import sdk
from tests.harness import HELD, wait_until

ROUNDS = 3
MEMORY_MIB = 512
TARGETS = {"create": 0.5, "true": 1, "resume": 0.5, "fork": 0.5}
STEPS = {
    "create": "Create with no spare machine, to the answer of `true`",
    "true": "`true`",
    "suspend": "Suspend, with memory",
    "durable": "Suspend, until it is on disk",
    "resume": "Resume, to the answer of `true`",
    "fork": "Fork, to the copy's answer of `true`",
}


async def _create(call, key):
    fields = {"template": "minimal", "idle_policy": "never", "memory_mib": MEMORY_MIB}
    await call("workspace_open", workspace_key=key, **fields)
    await call("exec", workspace_key=key, command="true")


async def _from_a_spare(daemon, call, key, samples):
    """The next spare is made before anything else is timed, since the lab has one processor."""
    with samples.timing("our spare"):
        await _create(call, key)
    daemon.open(key).request("DELETE", headers=HELD)
    wait_until(lambda: time.sleep(1) or has_spare(daemon), "a spare", seconds=600)


async def _ours(daemon, call, key, samples):
    async def true(name):
        await call("exec", workspace_key=name, command="true")

    with samples.timing("our create"):
        await _create(call, key)
    workspace = daemon.open(key)
    for _ in range(10):
        with samples.timing("our true"):
            await true(key)
    with samples.timing("our durable"):
        with samples.timing("our suspend"):
            await call("workspace_suspend", workspace_key=key, wait=True)
        workspace.suspend(durable=True)
    with samples.timing("our resume"):
        await true(key)
    with samples.timing("our fork"):
        await call("workspace_fork", workspace_key=key, new_key=f"{key}/copy", wait=True)
        await true(f"{key}/copy")
    for name in (key, f"{key}/copy"):
        daemon.open(name).request("DELETE", headers=HELD)


async def _theirs(name, samples):
    async def true(sandbox):
        assert (await sandbox.exec("bash", ["-lc", "true"])).success

    async def start(step, make):
        """An attempt that the SDK gives up, as it may in the lab, does not count against it."""

        async def attempt():
            with samples.timing(step):
                await true(made := await make())
            return made

        return await sdk.started(name, attempt)

    sandbox = await start(
        "create", lambda: Sandbox.create(name, image="bench", cpus=Shape.cpus, memory=MEMORY_MIB)
    )
    for _ in range(10):
        with samples.timing("true"):
            await true(sandbox)
    with samples.timing("suspend"), samples.timing("durable"):
        snapshot = await Snapshot.create("saved", from_sandbox=name, full=True)
    await sandbox.destroy(force=True)
    sandbox = await start("resume", lambda: Sandbox.restore(snapshot, name=name, cow_memory=True))
    with samples.timing("fork"):
        copy = await sandbox.fork(f"{name}-copy")
        await true(copy)
    for one in (copy, sandbox):
        await one.destroy(force=True)


async def run(daemon, scratch):
    assert daemon.api.get("/v1/daemon").json()["accelerator"] == "kvm", "It needs KVM: use `./run bench lab`."
    sdk.use_home(scratch / "microsandbox")
    await Image.load(os.environ["KEYVM_BASE_IMAGE"].removeprefix("docker-archive:"), tag="bench")
    samples = Samples()
    with other_daemon(daemon, scratch / "warm", KEYVM_WARM_POOL="") as warm:
        async with mcp_server(daemon, "mcp") as call, mcp_server(warm, "mcp") as call_warm:
            for number in range(ROUNDS + 1):
                # Each makes its images, and keyvm its template's snapshot, in a round that does not count.
                kept = samples if number else Samples()
                await _ours(daemon, call, f"bench/{number}", kept)
                await _from_a_spare(warm, call_warm, f"bench/{number}", kept)
                await _theirs(f"bench-{number}", kept)
    timing_table()
    samples.report("Create on default settings", "our spare", "create", times=0.5, beside="microsandbox")
    for step, work in STEPS.items():
        samples.report(work, f"our {step}", step, times=TARGETS.get(step), beside="microsandbox")
