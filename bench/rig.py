"""What the benchmarks share: a daemon, MCP clients, a stopwatch and a table."""

import asyncio
import collections
import contextlib
import math
import operator
import random
import signal
import statistics
import sys
import time

import mcp

from keyvm.store.records import now
from keyvm.store.team_records import StorageGaugeRecord
from tests.harness import Daemon


class Samples:
    def __init__(self):
        self._milliseconds = collections.defaultdict(list)

    @contextlib.contextmanager
    def timing(self, name):
        started = time.perf_counter()
        yield
        self.add(name, (time.perf_counter() - started) * 1000)

    def add(self, name, milliseconds):
        self._milliseconds[name].append(milliseconds)

    def median(self, name):
        return statistics.median(self._milliseconds[name])

    def add_up(self, name, *parts):
        """A bound made of others: each is a name and its weight. Their samples must have taken turns."""
        columns = [[weight * value for value in self._milliseconds[part]] for part, weight in parts]
        self._milliseconds[name] = list(map(sum, zip(*columns, strict=True)))

    def p99(self, name):
        values = sorted(self._milliseconds[name])
        return values[math.ceil(len(values) * 0.99) - 1]

    def _cell(self, name):
        return f"{self.median(name):.1f} (p99 {self.p99(name):.0f})"

    def _interval(self, ours, floor, compare):
        """95%, by resampling."""
        draw = random.Random(0).choices
        both = self._milliseconds[ours], self._milliseconds[floor]
        results = sorted(
            compare(*(statistics.median(draw(one, k=len(one))) for one in both)) for _ in range(1000)
        )
        return results[25], results[974]

    def report(self, work, ours, floor, *, times=None, plus=None, beside=None):
        """One row. The target is `times` the floor, or the floor `plus` milliseconds."""
        compare = operator.sub if plus else operator.truediv
        value, (low, high) = (
            compare(self.median(ours), self.median(floor)),
            self._interval(ours, floor, compare),
        )
        digits = 2 if value > 0.1 else 3
        result = f"{value:.{digits}f}x ({low:.{digits}f} to {high:.{digits}f})"
        if plus:
            result = f"{value:+.1f} ms ({low:+.1f} to {high:+.1f})"
        target = f"+{plus} ms" if plus else f"{times}x"
        row(
            work,
            self._cell(ours),
            f"{self._cell(floor)}, {beside or floor}",
            result,
            verdict(target, value <= (plus or times)) if plus or times else "",
            len(self._milliseconds[ours]),
        )


def verdict(target, is_met):
    return f"{target}: {'met' if is_met else 'MISSED'}"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table(*headings):
    print()
    row(*headings)
    row(*["---"] * len(headings))


def timing_table():
    table("Work", "keyvm, ms: median", "Beside", "Result (95%)", "Target", "Samples")


@contextlib.asynccontextmanager
async def mcp_server(daemon, *arguments, module="keyvm", lists_tools=False):
    """Yields a function that calls a tool over stdio, with the official client."""
    env = daemon.env | {"KEYVM_MCP_LOG_LEVEL": "error"}
    server = mcp.StdioServerParameters(command=sys.executable, args=["-m", module, *arguments], env=env)
    async with mcp.Client(server, mode="legacy") as client:
        if lists_tools:
            await client.list_tools()

        async def call(tool, **fields):
            result = await client.call_tool(tool, fields)
            assert not result.is_error, result.content
            return result

        yield call


@contextlib.contextmanager
def other_daemon(like, home, launcher=(), **settings):
    """With the runtime and the settings of another, but for these."""
    inherited = {name: value for name, value in like.env.items() if name.startswith("KEYVM_")}
    daemon = Daemon(home, **inherited | {"KEYVM_HOME": home} | settings)
    daemon.launcher = launcher
    try:
        yield daemon.start()
    finally:
        if daemon.is_alive():
            daemon.kill(signal.SIGTERM)
        daemon.env["KEYVM_WARM_POOL"] = "0"
        daemon.tear_down()


def gauges_of(records):
    """Workspaces that a benchmark puts straight into the store have been measured, as real ones would be."""
    for record in records:
        subject = {
            "id": record.id,
            "subject_id": record.id,
            "project_id": record.project_id,
            "name": record.key,
        }
        times = {"measured_at": now(), "counted_until": now()}
        yield StorageGaugeRecord(
            organization_id="", labels=record.labels, stored_bytes=1 << 20, **subject, **times
        )


async def peak_growth(process, work):
    """The process's resident memory before `work`, and its peak during it, in MiB."""
    before = peak = process.memory_info().rss
    task = asyncio.create_task(asyncio.to_thread(work))
    while not task.done():
        peak = max(peak, process.memory_info().rss)
        await asyncio.wait([task], timeout=0.05)
    task.result()
    return before >> 20, peak >> 20
