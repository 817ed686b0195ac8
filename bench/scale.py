"""Many workspaces: a thousand that are hibernated, and twenty that are busy beside a flood of output."""

import asyncio
import contextlib
import dataclasses
import time

import httpx
import psutil

from bench.rig import Samples, gauges_of, other_daemon, row, timing_table, verdict
from keyvm.common.home import Home
from keyvm.common.settings import load_daemon_settings
from keyvm.runtimes.choice import Runtimes
from keyvm.store.records import WorkspaceRecord, new_id
from keyvm.store.sqlite import SqliteStore
from tests.harness import jails_using

BUSY = 20
BUSY_SECONDS = 10
IDLE_SECONDS = 20


async def run(daemon, scratch):
    timing_table()
    await _flood(daemon)
    daemon.delete_workspaces()
    settings = {"KEYVM_HIBERNATE_AFTER_SECONDS": 1}
    with (
        other_daemon(daemon, scratch / "few", **settings) as few,
        other_daemon(daemon, scratch / "many", **settings) as many,
    ):
        async with _hibernated(few, 10), _hibernated(many, 1000):
            _at_rest(many)
            _open_and_list(few, many)


@contextlib.asynccontextmanager
async def _hibernated(daemon, count):
    """Copies of one, made while the daemon is down, since starting each would take most of an hour."""
    first, home = daemon.open("sleeper/0"), Home(daemon.home)
    first.wait_for(residency="hibernated")
    runtime = Runtimes(load_daemon_settings(), home).named(first.view()["runtime"])
    while not runtime.is_durable(first.folder):
        await asyncio.sleep(0.05)
    daemon.kill()
    with contextlib.closing(SqliteStore(home.database)) as store:
        model = await store.find_one(WorkspaceRecord, id=first.id)
        records = [dataclasses.replace(model, id=new_id(), key=f"sleeper/{n}") for n in range(1, count)]
        for record in records:
            (folder := home.machines / record.id).mkdir()
            await runtime.clone(first.folder, folder)
            await runtime.make_durable(folder)
        await store.save(*records, *gauges_of(records))
    await runtime.close()
    daemon.start()
    yield
    while len(listed := daemon.api.get("/v1/workspaces", params={"limit": 200}).json()["data"]) > 100:
        for view in listed:
            daemon.finish(daemon.api.delete(f"/v1/workspaces/{view['id']}"))


def _at_rest(daemon):
    process = psutil.Process(daemon.pid)
    time.sleep(2)
    before = sum(process.cpu_times()[:2])
    time.sleep(IDLE_SECONDS)
    share, megabytes = (sum(process.cpu_times()[:2]) - before) / IDLE_SECONDS, process.memory_info().rss / 1e6
    processes = len(jails_using(daemon.home))
    result = f"{processes} processes, {share:.1%} of a CPU, {megabytes:.0f} MB"
    row(
        "1,000 hibernated",
        "",
        "",
        result,
        verdict("none, 1%, 150 MB", not processes and share < 0.01 and megabytes < 150),
        1,
    )


def _open_and_list(few, many):
    samples = Samples()
    for number in range(200):
        for name, daemon in (("with 10", few), ("with 1,000", many)):
            api = daemon.api
            with samples.timing(f"list {name}"):
                api.get("/v1/workspaces", params={"limit": 10}).raise_for_status()
            with samples.timing(f"open {name}"):
                api.post("/v1/workspaces/open", json={"key": f"sleeper/{number % 10}"}).raise_for_status()
            if number < 7:
                with samples.timing(f"new {name}"):
                    made = daemon.open()
                daemon.finish(made.request("DELETE"))
    for step, work in (("open", "Open a key"), ("new", "Open a new key"), ("list", "List a page")):
        samples.report(
            f"{work}, with 1,000", f"{step} with 1,000", f"{step} with 10", times=1.2, beside="with 10"
        )


async def _flood(daemon):
    loud, *others = (daemon.open(caps={"memory_mib": 512}, idle_policy="never") for _ in range(BUSY))
    samples, headers = Samples(), {"Authorization": f"Bearer {daemon.api_key}"}

    async def work(http, workspace, name):
        while True:
            with samples.timing(name):
                (
                    await http.post(f"{workspace.path}/exec/run", json=workspace.command("true"))
                ).raise_for_status()

    async def flood(http, body):
        async with http.stream(
            "POST", f"{loud.path}/exec", json=body, headers={"Accept": "application/x-ndjson"}
        ) as output:
            async for _ in output.aiter_raw():
                pass

    async with httpx.AsyncClient(base_url=daemon.url, headers=headers, timeout=120, trust_env=False) as http:
        for name in ("warm-up", *("without it", "flood") * 3):
            body = loud.command("yes")
            tasks = [asyncio.create_task(work(http, one, name)) for one in others]
            tasks.append(
                asyncio.create_task(flood(http, body) if name == "flood" else work(http, loud, "own"))
            )
            ended, _ = await asyncio.wait(tasks, timeout=BUSY_SECONDS)
            for task in tasks:
                task.cancel()
            assert not [task.result() for task in ended]
            if name == "flood":
                loud.json("POST", f"/exec/{body['session_id']}/cancel")
    samples.report("`true` in 19 busy workspaces, beside a flood", "flood", "without it")
    ratio = samples.p99("flood") / samples.p99("without it")
    row("Its p99", "", "", f"{ratio:.2f}x", verdict("2x", ratio <= 2), "")
