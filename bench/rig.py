"""What the benchmarks share: a daemon, MCP clients, a stopwatch and a table."""

import asyncio
import collections
import contextlib
import statistics
import sys
import time

import mcp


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

    def _cell(self, name):
        values = self._milliseconds[name]
        return f"{self.median(name):.1f} ({min(values):.0f}-{max(values):.0f})"

    def report(self, work, ours, floor, *, times=None, plus=None, beside=None):
        """One row. The target is `times` the floor, or the floor `plus` milliseconds."""
        ratio, extra = self.median(ours) / self.median(floor), self.median(ours) - self.median(floor)
        result, verdict = f"{ratio:.2f}x" if ratio > 0.1 else f"{ratio:.3f}x", ""
        if plus:
            result, verdict = f"{extra:+.1f} ms", f"+{plus} ms: {'met' if extra <= plus else 'MISSED'}"
        elif times:
            verdict = f"{times}x: {'met' if ratio <= times else 'MISSED'}"
        row(
            work,
            self._cell(ours),
            f"{self._cell(floor)}, {beside or floor}",
            result,
            verdict,
            len(self._milliseconds[ours]),
        )


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table(*headings):
    print()
    row(*headings)
    row(*["---"] * len(headings))


def timing_table():
    table("Work", "keyvm, ms: median (range)", "Beside", "Result", "Target", "Samples")


@contextlib.asynccontextmanager
async def mcp_server(daemon, *arguments):
    """Yields a function that calls a tool over stdio, with the official client."""
    env = daemon.env | {"KEYVM_MCP_LOG_LEVEL": "error"}
    server = mcp.StdioServerParameters(command=sys.executable, args=["-m", "keyvm", *arguments], env=env)
    async with mcp.Client(server, mode="legacy") as client:

        async def call(tool, **fields):
            result = await client.call_tool(tool, fields)
            assert not result.is_error, result.content
            return result

        yield call


async def peak_growth(process, work):
    """The process's resident memory before `work`, and its peak during it, in MiB."""
    before = peak = process.memory_info().rss
    task = asyncio.create_task(asyncio.to_thread(work))
    while not task.done():
        peak = max(peak, process.memory_info().rss)
        await asyncio.wait([task], timeout=0.05)
    task.result()
    return before >> 20, peak >> 20
