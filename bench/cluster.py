"""A cluster beside a single host, and what each of its parts costs."""

import contextlib
import time
import uuid

import psutil
from clusters.cluster import Cluster
from harness import wait_until

from bench.rig import Samples, row, table, timing_table, verdict
from keyvm.runtimes.host.processes import resident_bytes
from keyvm.server.cluster.nomad import job_of

COMMANDS, RESUMES, LOOKUPS, NEW_KEYS = 300, 20, 200, 10
FEW, MANY = 1000, 100_000
IDLE_SECONDS = 120
_TABLES = ("workspaces", "cluster_placements", "storage_gauges")
_COPY_ROWS = """
    INSERT INTO {table} SELECT (jsonb_populate_record(model, jsonb_build_object(
        'id', '00000000-0000-7000-8000-' || lpad(n::text, 12, '0'), 'key', 'sleeper/' || n
    ))).* FROM {table} model, generate_series({first}, {last}) n WHERE id = '{model}'
"""


async def run(single, scratch):
    settings = {name: single.env[name] for name in ("KEYVM_HIBERNATE_AFTER_SECONDS", "KEYVM_HOST_MEMORY_MIB")}
    cluster, costs = Cluster(scratch / "cluster", **settings), {}
    try:
        cluster.start()
        timing_table()
        for part in (_commands, _resumes, _uploads, _rows):
            part(single, cluster, costs)
        table("Unit", "Cost")
        for unit, cost in costs.items():
            row(unit, cost)
    finally:
        cluster.tear_down()


def _true(workspace):
    workspace.json("POST", "/exec/run", json={"session_id": uuid.uuid4().hex, "argv": ["true"]})


@contextlib.contextmanager
def _cpu_of(server, costs, unit, count):
    """It includes the server's idle work, so it is an upper bound."""

    def seconds():
        first = psutil.Process(server.process.pid)
        return sum(sum(one.cpu_times()[:4]) for one in (first, *first.children()))

    before = seconds()
    yield
    costs[unit] = f"{(seconds() - before) / count * 1000:.1f} ms"


def _commands(single, cluster, costs):
    samples, ours = Samples(), cluster.workers[0].open(idle_policy="never")
    ways = {
        "a single host": single.open(idle_policy="never"),
        "own": ours,
        "other": cluster.front.reach(ours),
    }
    with _cpu_of(cluster.postgres, costs, "PostgreSQL's CPU for a command", 2 * COMMANDS):
        for _ in range(COMMANDS):
            for name, workspace in ways.items():
                with samples.timing(name):
                    _true(workspace)
    samples.report("`true`, sent to its node", "own", "a single host", times=1.5)
    samples.report("`true`, sent to another node", "other", "a single host", times=1.5)
    helpers = psutil.Process(cluster.workers[0].nomad.process.pid).children()
    costs["Memory of Nomad's helpers for an allocation"] = (
        f"{sum(resident_bytes(one.pid) for one in helpers) >> 20} MiB"
    )
    for daemon in (single, cluster.front):
        daemon.delete_workspaces()


def _start_bare_job(nomad):
    job_id, after = f"bare-{uuid.uuid4().hex}", 1
    nomad.call("POST", "/jobs", json={"Job": job_of(job_id, "", 2048, 500, [nomad.id])})
    while True:
        answer = nomad.api.get(f"/job/{job_id}/allocations", params={"index": after})
        if [one["ClientStatus"] for one in answer.json()] == ["running"]:
            return job_id
        after = answer.headers["X-Nomad-Index"]


def _resumes(single, cluster, costs):
    samples, node = Samples(), cluster.workers[0]
    ways = {"single": single.open(), "cluster": node.open()}
    with (
        _cpu_of(cluster.postgres, costs, "PostgreSQL's CPU for a resume and a suspend", RESUMES),
        _cpu_of(cluster.front.nomad, costs, "The Nomad server's CPU for an allocation", 2 * RESUMES),
    ):
        for _ in range(RESUMES):
            for name, workspace in ways.items():
                with samples.timing(f"{name} suspend"):
                    assert workspace.suspend(durable=True)["durable"]
            for name, workspace in ways.items():
                with samples.timing(name):
                    workspace.resume()
                    _true(workspace)
            with samples.timing("nomad"):
                job_id = _start_bare_job(node.nomad)
            node.nomad.call("DELETE", f"/job/{job_id}", params={"purge": "true"})
    samples.add_up("bound", ("single", 1), ("nomad", 1.2))
    beside = f"a single host's {samples.median('single'):.0f} + 1.2x Nomad's {samples.median('nomad'):.0f}"
    samples.report("Resume on the same node, to the first answer", "cluster", "bound", times=1, beside=beside)
    samples.report(
        "Suspend, until it is durable", "cluster suspend", "single suspend", beside="a single host"
    )
    traveller = cluster.front.reach(ways["cluster"])
    for other in cluster.workers[1:] * 3:
        assert traveller.suspend(durable=True)["durable"]
        cluster.leave_open(other)
        with samples.timing("elsewhere"):
            traveller.resume()
            _true(traveller)
    samples.report("Resume on another node", "elsewhere", "cluster", beside="on the same node")
    cluster.leave_open(*cluster.workers)
    for daemon in (single, cluster.front):
        daemon.delete_workspaces()


def _uploads(_, cluster, costs):
    workspace = cluster.workers[0].open()

    def uploaded_mib():
        def total():
            lines = cluster.workers[0].api.get("/metrics").text.splitlines()
            return sum(
                float(line.split()[1]) for line in lines if 'bucket_bytes_total{direction="up"}' in line
            )

        before = total()
        assert workspace.suspend(durable=True)["durable"]
        workspace.resume()
        return (total() - before) / (1 << 20)

    costs["An unused workspace in the bucket"] = f"{uploaded_mib():.1f} MiB"
    workspace.sh("head -c 100M /dev/urandom >first")
    first = uploaded_mib()
    workspace.sh("head -c 10M /dev/urandom >changed")
    second = uploaded_mib()
    beside = f"{first:.0f} MiB, the first, of 100 MiB"
    row(
        "A second suspend after 10 MiB of change uploads",
        f"{second:.1f} MiB",
        beside,
        "",
        verdict("30 MiB", second < 30),
        1,
    )
    costs["A checkpoint of a workspace that has changed nothing"] = f"{uploaded_mib():.1f} MiB"
    cluster.front.delete_workspaces()


def _look_up(cluster, samples, size):
    api = cluster.workers[0].api
    for number in range(LOOKUPS):
        with samples.timing(f"open {size}"):
            cluster.workers[0].open("awake")
        for name, query in (("list", {}), ("prefix", {"key_prefix": f"sleeper/{number + 100}"})):
            with samples.timing(f"{name} {size}"):
                assert api.get("/v1/workspaces", params=query | {"limit": 1 if query else 50}).json()["data"]
    for _ in range(NEW_KEYS):
        with samples.timing(f"new {size}"):
            made = cluster.workers[0].open()
        made.operate("", "DELETE")


def _rows(_, cluster, costs):
    """Copies of one workspace's rows, which are never resumed."""
    samples, query, model = Samples(), cluster.postgres.query, cluster.workers[0].open()
    assert model.suspend(durable=True)["durable"]
    wait_until(lambda: not cluster.node_of(model.id), "its node to let go of it")
    cluster.workers[0].open("awake", idle_policy="never")
    cluster.front.api.get("/v1/usage/summary").raise_for_status()
    size_query = "SELECT pg_database_size(current_database()) AS size"
    empty = query(size_query)[0]["size"]
    try:
        for first, last in ((1, FEW), (FEW + 1, MANY)):
            for name in _TABLES:
                query(_COPY_ROWS.format(table=name, first=first, last=last, model=model.id))
            query("VACUUM ANALYZE")
            _look_up(cluster, samples, last)
        works = {
            "open": "Open a key that is awake",
            "new": "Open a new key",
            "list": "List 50",
            "prefix": "Find by a key's prefix",
        }
        for name, work in works.items():
            samples.report(
                f"{work}, with {MANY:,} rows",
                f"{name} {MANY}",
                f"{name} {FEW}",
                times=1.2,
                beside=f"with {FEW:,}",
            )
        # So that the keeper has every gauge in memory.
        for node in cluster.workers:
            cluster.leave_open(node)
            cluster.front.api.get("/v1/usage/summary").raise_for_status()
        unit = f"PostgreSQL's CPU in an idle minute, with {MANY:,} rows and four nodes"
        with _cpu_of(cluster.postgres, costs, unit, IDLE_SECONDS / 60):
            time.sleep(IDLE_SECONDS)
        costs["A hibernated workspace in the database"] = (
            f"{(query(size_query)[0]['size'] - empty) / MANY / 1024:.1f} KiB"
        )
        sizes = sorted(psutil.Process(node.pid).memory_info().rss >> 20 for node in cluster.nodes)
        costs[f"A node's memory, and the keeper's with {MANY:,} rows"] = f"{sizes[0]} MiB, {sizes[-1]} MiB"
    finally:
        for name in _TABLES:
            query(f"DELETE FROM {name} WHERE starts_with(id, '00000000')")
