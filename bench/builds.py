"""Building the built-in templates from nothing, and rebuilding a recipe on each."""

import asyncio
import itertools
import time
import uuid
from pathlib import Path

from bench.rig import row, table, verdict
from keyvm import Client
from keyvm.resources.templates.builtin import SOFTWARE
from keyvm.runtimes.images.linux import LinuxImages
from keyvm.runtimes.images.progress import kept_alive
from keyvm.runtimes.images.store import Build, ImageStore
from tests.mmdebstrap import bootstrap

STEP_SECONDS = 5


def _longest_gap(times):
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def _report(work, seconds, bound, beside, target, times):
    gap = _longest_gap(times)
    result = [f"{seconds / bound:.2f}x", verdict(f"{target}x", seconds / bound <= target)]
    row(work, f"{seconds:.1f}", f"{bound:.1f}, {beside}", *result, f"{gap:.1f}, {verdict('5 s', gap <= 5)}")


async def _first_builds(scratch):
    """Each template is built on the one before, so its time includes those of all before it."""
    images = LinuxImages(ImageStore(scratch / "images", scratch / "cache"))
    await images.tools(lambda _: None)
    total = 0
    for name, software in SOFTWARE.items():
        times = [time.monotonic()]
        async with kept_alive(lambda _, times=times: times.append(time.monotonic())) as report:
            await images.template(software, report)
        times.append(time.monotonic())
        total += times[-1] - times[0]
        archive = await bootstrap(Build(scratch, scratch, print, Path()), software.apt, "--variant=minbase")
        _report(f"First build of `{name}`", total, time.monotonic() - times[-1], "mmdebstrap", 1.25, times)
        archive.unlink()
    return total


def _rebuild(client, base, first_build):
    for _ in range(2):
        kept = {"name": "kept", "run": "cp -r /usr/lib/python3.13 /opt"}
        changed = {"name": "changed", "run": f"sleep {STEP_SECONDS}; echo {uuid.uuid4()} >/changed"}
        times = [time.monotonic()]
        build = client.templates.build("rebuilt", {"base": base, "build": {"steps": [kept, changed]}})
        ended = client.templates.wait(build.id, on_log=lambda _, times=times: times.append(time.monotonic()))
        assert ended.state == "succeeded", ended
        times.append(time.monotonic())
    seconds = times[-1] - times[0] - STEP_SECONDS
    _report(f"Rebuild on `{base}`, less the changed step", seconds, first_build, "a first build", 0.1, times)


async def run(daemon, scratch):
    table("Work", "keyvm, s", "Beside", "Result", "Target", "Longest silence, s")
    first_build = await _first_builds(scratch)
    with Client(api_url=daemon.url, api_key=daemon.api_key) as client:
        for base in SOFTWARE:
            await asyncio.to_thread(_rebuild, client, base, first_build)
