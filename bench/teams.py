"""What authentication and metering add to a call, and the console's list with many workspaces."""

import asyncio
import contextlib
import dataclasses
import sys

from bench.rig import Samples, gauges_of, other_daemon, timing_table
from keyvm.common.home import Home
from keyvm.store.records import WorkspaceRecord, new_id
from keyvm.store.sqlite import SqliteStore

PLAN = """
default = "unlimited"
[plans.every_limit]
allowances = { cpu_hours = 1e6, memory_gib_hours = 1e6 }
overage_usd = { cpu_hours = 1 }
concurrent_workspaces = 100
requests_per_minute = 1_000_000
"""


async def run(daemon, scratch):
    timing_table()
    (plans := scratch / "plans.toml").write_text(PLAN)
    with (
        other_daemon(daemon, scratch / "guarded", KEYVM_PLANS_FILE=plans) as guarded,
        other_daemon(daemon, scratch / "unguarded", [sys.executable, "-m", "bench.unguarded"]) as unguarded,
    ):
        _calls(guarded, unguarded)
    with other_daemon(daemon, scratch / "ten") as few, other_daemon(daemon, scratch / "crowded") as many:
        async with _filled(few, 10), _filled(many, 10_000):
            await asyncio.to_thread(_list, {"10": few, "10,000": many}, scratch)


def _calls(guarded, unguarded):
    organization = guarded.api.get("/v1/me").json()["api_key"]["organization_id"]
    guarded.api.patch(
        f"/v1/admin/organizations/{organization}/billing", json={"plan": "every_limit"}
    ).raise_for_status()
    sides, samples = {"with": guarded, "without": unguarded}, Samples()
    workspaces = {side: daemon.open(idle_policy="never") for side, daemon in sides.items()}
    clients = {side: daemon.api for side, daemon in sides.items()}
    token = {"Authorization": f"Bearer {workspaces['with'].json('POST', '/tool-tokens')['token']}"}
    for _ in range(400):
        for side, workspace in workspaces.items():
            api, path = clients[side], workspace.path
            with samples.timing(f"token {side}"):
                api.get(f"{path}/idle", headers=token).raise_for_status()
            with samples.timing(f"key {side}"):
                api.get(path).raise_for_status()
            with samples.timing(f"true {side}"):
                api.post(f"{path}/exec/run", json=workspace.command("true"), headers=token).raise_for_status()
    for step, work in (
        ("token", "A call with a tool token"),
        ("key", "A call with a key and a plan"),
        ("true", "`true`"),
    ):
        samples.report(
            work, f"{step} with", f"{step} without", plus=1, beside="no authentication or metering"
        )


@contextlib.asynccontextmanager
async def _filled(daemon, count):
    """With copies of a record that needs no machine."""
    first = daemon.open("customer-0/main", mode="file_first", labels={"customer": "a"})
    daemon.kill()
    with contextlib.closing(SqliteStore(Home(daemon.home).database)) as store:
        model = await store.find_one(WorkspaceRecord, id=first.id)
        records = [dataclasses.replace(model, id=new_id(), key=f"customer-{n}/main") for n in range(1, count)]
        await store.save(*records, *gauges_of(records))
        daemon.start()
        yield
        await store.delete(*records)


def _list(daemons, scratch):
    from tests.slow.console.browsing import open_browser, sign_in_link

    samples = Samples()
    with open_browser(scratch) as browser:
        pages = {side: browser.new_context().new_page() for side in daemons}
        for side, page in pages.items():
            page.goto(sign_in_link(daemons[side]))
            page.wait_for_url("**/workspaces")
        for _ in range(20):
            for side, page in pages.items():
                page.reload()
                # By the page's own clock, since Playwright looks only now and then.
                samples.add(
                    side,
                    page.wait_for_function(
                        "() => document.querySelector('tbody tr') && performance.now()"
                    ).json_value(),
                )
    for _ in range(200):
        for side, daemon in daemons.items():
            api = daemon.api
            with samples.timing(f"page {side}"):
                api.get(
                    "/v1/workspaces", params={"limit": 10, "lifetime": "any", "newest_first": True}
                ).raise_for_status()
    samples.report("The console's list of 10,000 workspaces, loaded", "10,000", "10", times=2, beside="of 10")
    samples.report("A page of 10 of them from the API", "page 10,000", "page 10", times=2, beside="of 10")
