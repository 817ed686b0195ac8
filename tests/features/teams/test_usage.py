"""The meters, beside what the host says."""

import contextlib
import csv
import io
import statistics
import time
from datetime import UTC, datetime, timedelta

import psutil
import pytest
from features.teams.people import succeeded
from harness import jails_using, wait_until
from hypothesis import given
from hypothesis import strategies as st
from resources.egress.servers import HOST, Pages, serving

from keyvm.features.billing.ledger import shares_by_day

HOUR, GIB = 3600, 1 << 30
# This dwarfs the machine's share of runsc's own pages, which changes as other tests' machines come and go.
HOLD = """python3 -c 'held = b"x" * (800 << 20); open("full", "w"); import time; time.sleep(999)'"""
BURN = "python3 -c 'import time\nwhile time.process_time() < 3: pass'"


def used(holder, **query):
    return succeeded(holder.api.get("/v1/usage", params=query))


def on_the_host(workspace):
    """CPU seconds and resident bytes."""
    seconds = size = 0
    for process in set(jails_using(workspace.folder)):
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds, size = seconds + sum(process.cpu_times()[:4]), size + process.memory_full_info().pss
    return seconds, size


@pytest.mark.heavy
def test_cpu_and_memory_agree_with_the_host_across_a_killed_daemon(new_server):
    server = new_server().start()
    workspace = server.open(idle_policy="never", caps={"memory_mib": 1024})
    workspace.start(HOLD)
    wait_until(lambda: workspace.run("test -e full").exit_code == 0, "the memory")
    before, began, sizes = used(server)["total"], time.monotonic(), [on_the_host(workspace)[1]]
    workspace.sh(BURN)
    workspace.sh("for i in $(seq 100); do /bin/true; done")
    unwatched = workspace.start(BURN)
    server.kill()
    server.start()
    wait_until(
        lambda: workspace.read_output(unwatched, wait_ms=5000)["session"]["state"] == "exited", "the command"
    )
    after, seconds = used(server)["total"], time.monotonic() - began
    cpu_seconds, size = on_the_host(workspace)

    def grown(meter):
        return (after[meter] - before[meter]) * HOUR

    assert cpu_seconds > 6
    assert after["cpu_hours"] * HOUR == pytest.approx(cpu_seconds, rel=0.05)
    assert grown("resident_gib_hours") * GIB == pytest.approx(
        statistics.mean([*sizes, size]) * seconds, rel=0.05
    )
    assert grown("memory_gib_hours") == pytest.approx(seconds, rel=0.05)

    workspace.suspend()
    last = used(server)["total"]
    server.kill()
    server.start()
    summary = succeeded(server.api.get("/v1/usage/summary"))
    for meter in ("cpu_hours", "memory_gib_hours"):
        assert used(server)["total"][meter] == last[meter] == pytest.approx(summary["meters"][meter])
    assert summary["stored_bytes"] > 800 << 20


@pytest.mark.single_host
def test_egress_and_storage_are_counted_by_label(owner):
    workspace = owner.key.open("=a", labels={"customer": "+acme"})
    tree = owner.key.open("b", mode="file_first")
    tree.write("a", bytes(1 << 20))
    assert succeeded(owner.key.api.get("/v1/usage/summary"))["stored_bytes"] >= 1 << 20
    with serving(Pages) as web:
        workspace.sh(
            f"for i in 1 2 3 4; do curl -s -H \"X: $(printf %50000s | tr ' ' a)\" {HOST}:{web.port}; done"
        )
    tree.write("b", b"")
    rows = {row["name"]: row for row in used(owner.key, group_by="label", label="customer")["data"]}
    assert rows["+acme"]["egress_gib"] * GIB == pytest.approx(200_000, rel=0.02)
    assert (rows[None]["cpu_hours"], rows[None]["storage_gib_hours"] > 0, rows["+acme"]["cpu_hours"] > 0) == (
        0,
        True,
        True,
    )
    for query, names in (
        ({"group_by": "workspace"}, ["'=a", "b"]),
        ({"group_by": "label", "label": "customer"}, ["'+acme", ""]),
    ):
        text = owner.send("GET", f"{owner.path}/usage", params=query | {"format": "csv"}).text
        assert [row[0] for row in csv.reader(io.StringIO(text))][1:] == names
    assert (
        used(owner.new_key(project=owner.json("POST", f"{owner.path}/projects", json={"name": "b"})["id"]))[
            "data"
        ]
        == []
    )


@given(
    st.datetimes(datetime(2020, 1, 1), datetime(2040, 1, 1), timezones=st.just(UTC)),
    st.timedeltas(timedelta(0), timedelta(40)),
)
def test_a_span_is_shared_out_whole_among_its_days(start, length):
    shares = dict(shares_by_day(start, start + length))
    assert sum(shares.values()) == pytest.approx(1)
    assert start.date() == min(shares) <= max(shares) <= (start + length).date()
