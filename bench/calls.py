"""Calls to an awake or frozen workspace, and the start of keyvm's programs."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys

import psutil

from bench.floor import bare_machine
from bench.rig import Samples, mcp_server, peak_growth, row, timing_table, verdict
from keyvm import Client
from tests.harness import Daemon

SMALL = "x" * 4096
LARGE_MIB = 256
# This prints the median milliseconds of the command that the agent runs for `true`.
SPAWN = """
import os, statistics, time
times = []
for _ in range(11):
    started = time.perf_counter()
    os.waitpid(os.posix_spawn("/bin/bash", ["bash", "-lc", "true"], os.environ), 0)
    times.append(time.perf_counter() - started)
print(statistics.median(times) * 1000)
"""


async def run(daemon, scratch):
    timing_table()
    async with (
        bare_machine(scratch) as bare,
        mcp_server(daemon, "mcp") as call,
        mcp_server(daemon, module="bench.bare_server") as no_op,
    ):
        await _awake(daemon, call, no_op, bare)
        await _cell(daemon, call)
        await _agent(bare)
        await _frozen(daemon, call, bare)
        await _large(daemon, bare, scratch)
    await _starts(daemon, scratch)


async def _awake(daemon, call, no_op, bare):
    key, samples = daemon.open(idle_policy="never").key, Samples()
    steps = {
        "no-op": lambda: no_op("nothing"),
        "floor": bare.true,
        "true": lambda: call("exec", workspace_key=key, command="true"),
        "bare write": lambda: bare.write("/home/user/small", [SMALL.encode()]),
        "write": lambda: call("write_file", workspace_key=key, path="small", content=SMALL),
        "bare read": lambda: bare.read("/home/user/small"),
        "read": lambda: call("read_file", workspace_key=key, path="small"),
    }
    for number in range(220):
        for name, step in steps.items():
            with (samples if number >= 20 else Samples()).timing(name):
                await step()
    samples.report("`true`", "true", "floor", plus=3)
    samples.report("A no-op call to a bare MCP server", "no-op", "floor")
    for name in ("read", "write"):
        samples.add_up(bound := f"3 no-op calls and a bare {name}", ("no-op", 3), (f"bare {name}", 1))
        samples.report(f"{name.title()} 4 KiB", name, bound, times=1)


async def _cell(daemon, call):
    # Asking for the desktop has the whole default template built, with its kernel.
    key, samples = daemon.open(template="default", computer_use=True, idle_policy="never").key, Samples()
    for number in range(110):
        kept = samples if number >= 10 else Samples()
        with kept.timing("cell"):
            await call("run_code", workspace_key=key, code="1 + 1")
        with kept.timing("`exec` of `true`"):
            await call("exec", workspace_key=key, command="true")
    samples.report("`run_code` of `1 + 1`", "cell", "`exec` of `true`", times=1)


async def _agent(bare):
    samples = Samples()
    for _ in range(20):
        samples.add("bash started in the guest", float(await bare.run(f"python3 -c '{SPAWN}'")))
        for _ in range(11):
            with samples.timing("agent"):
                await bare.true()
    samples.report("The floor's `true`", "agent", "bash started in the guest", times=1.3)


async def _frozen(daemon, call, bare):
    workspace, samples = daemon.open(), Samples()
    for _ in range(30):
        await bare.freeze()
        await asyncio.to_thread(workspace.wait_for, residency="frozen")
        with samples.timing("ours"):
            await call("exec", workspace_key=workspace.key, command="true")
        with samples.timing("awake"):
            await call("exec", workspace_key=workspace.key, command="true")
        with samples.timing("thaw"):
            await bare.thaw()
    samples.add_up("an awake call and a bare thaw", ("awake", 1), ("thaw", 1))
    samples.report(
        "Wake from frozen, to the answer of `true`", "ours", "an awake call and a bare thaw", plus=3
    )


async def _large(daemon, bare, scratch):
    samples, chunk, peaks = Samples(), os.urandom(1 << 18), []
    (source := scratch / "large").write_bytes(chunk * LARGE_MIB * 4)
    with Client(api_url=daemon.url, api_key=daemon.api_key) as client:
        files = client.get(daemon.open(idle_policy="never").key).files
        ours = {
            "in": lambda: files.upload(source, "large"),
            "out": lambda: files.download("large", scratch / "back"),
        }
        raw = {
            "in": lambda: bare.write("/home/user/large", [chunk] * LARGE_MIB * 4),
            "out": lambda: bare.read("/home/user/large"),
        }
        for way in ("in", "out") * 3:
            with samples.timing(way):
                peaks.append(await peak_growth(psutil.Process(daemon.pid), ours[way]))
            with samples.timing(f"raw {way}"):
                await raw[way]()
    for way in ours:
        samples.report(f"{LARGE_MIB} MiB {way}", way, f"raw {way}", times=1.43, beside="the raw link")
    growth = max(peak for _, peak in peaks) - peaks[0][0]
    row(
        "The daemon's memory meanwhile",
        "",
        f"{peaks[0][0]} MiB before",
        f"{growth:+} MiB",
        verdict("flat", growth < 16),
        6,
    )


async def _starts(daemon, scratch):
    samples = Samples()
    for _ in range(30):
        for name, arguments in (("help", ["-m", "keyvm", "--help"]), ("bare Python", ["-c", ""])):
            with samples.timing(name):
                subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    samples.report("`keyvm --help`", "help", "bare Python", times=4)
    key = daemon.open().key
    stopped = Daemon(scratch / "stopped")
    servers = {
        "`keyvm mcp`": (daemon, "mcp"),
        "`keyvm shell-mcp`": (daemon, "shell-mcp", "--sandbox", key),
        "`keyvm mcp` with no daemon": (stopped, "mcp"),
    }
    try:
        for number in range(8):
            # The first start with given settings has no recording to answer from.
            kept = samples if number else Samples()
            with kept.timing("importing the SDK"):
                subprocess.run([sys.executable, "-c", "import mcp.server"], check=True)
            for name, arguments in servers.items():
                async with contextlib.AsyncExitStack() as stack:
                    with kept.timing(name):
                        call = await stack.enter_async_context(mcp_server(*arguments, lists_tools=True))
                    if arguments[0] is stopped:
                        await call("workspace_list")
            stopped.kill(signal.SIGTERM)
    finally:
        stopped.tear_down()
    for name in servers:
        samples.report(f"{name}, to its list of tools", name, "importing the SDK", times=0.25)
