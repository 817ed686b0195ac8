import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx
from client.support import examples
from clusters.servers import DEPLOY
from harness import Counter, refusal, wait_until


def test_status_shows_each_node_and_what_it_holds(cluster):
    workspace = cluster.workers[1].open(caps={"memory_mib": 1024})
    lines = [line.split() for line in cluster.keyvm("cluster", "status").stdout.splitlines()]
    assert [line[:2] for line in lines[1:5]] == [
        ["front", "closed"],
        *([f"host{n}", "open"] for n in (1, 2, 3)),
    ]
    assert (lines[3][5:], lines[5][:2]) == (["1", "1024"], ["Workspaces:", "4,"])
    assert workspace.suspend(durable=True)["durable"]
    assert cluster.status()["nodes"][2]["machines"] == 0


def test_usage_is_summed_over_the_nodes(cluster):
    workspaces = [node.open(labels={"customer": node.name}) for node in cluster.workers]
    assert all(one.suspend(durable=True)["durable"] for one in workspaces)
    cluster.front.api.get("/v1/usage/summary").raise_for_status()
    # Storage is added to the day's usage each hour, and when it ends.
    for workspace in workspaces:
        workspace.operate("", "DELETE")

    def metered():
        rows = cluster.front.api.get("/v1/usage", params={"group_by": "label", "label": "customer"}).json()[
            "data"
        ]
        return {row["name"] for row in rows if row["memory_gib_hours"] and row["storage_gib_hours"]}

    wait_until(lambda: metered() >= {node.name for node in cluster.workers}, "every node's usage")


def test_the_job_file_runs_a_node_and_a_drain_stops_it_after_its_workspaces(cluster, tmp_path):
    """Nomad has one user id here, so the node has no subordinate ids, and runs qemu."""
    node, front = cluster.workers[2], cluster.front
    node.kill(signal.SIGTERM)
    own = {"KEYVM_HOME", "KEYVM_NODE_ADDRESS"}
    settings = {
        name: value
        for name, value in node.env.items()
        if name.startswith(("KEYVM_", "AWS_")) and name not in own
    }
    settings |= {"KEYVM_RUNTIME": "qemu", "HOME": os.environ["HOME"]}

    for other in cluster.nodes[:3]:
        other.nomad.call("POST", "/client/metadata", json={"Meta": {"keyvm": "false"}})
    wait_until(
        lambda: all(
            front.nomad.call("GET", f"/node/{one.nomad.id}")["Meta"]["keyvm"] == "false"
            for one in cluster.nodes[:3]
        ),
        "Nomad",
    )
    (tmp_path / "node.env").write_text("".join(f"{name}={value}\r\n" for name, value in settings.items()))
    (tmp_path / "deploy").symlink_to(DEPLOY)
    variables = {"command": Path(sys.executable).with_name("keyvm"), "user": "", "home": tmp_path / "home"}
    env = os.environ | {f"NOMAD_VAR_{name}": str(value) for name, value in variables.items()}
    env["NOMAD_VAR_flags"] = '["--allow-plain-http"]'
    subprocess.run(["bash", "-ec", *examples("cluster.md", "sh")], check=True, env=env, cwd=tmp_path)
    try:
        wait_until(
            lambda: any(one["hardware"].startswith("qemu") for one in cluster.status()["nodes"]), "the node"
        )
        wait_until(lambda: _answers(node), "its API")
        counter = Counter(workspace := node.open(caps={"memory_mib": 512}))
        assert counter.next() == 1
        node.nomad.drain()
        wait_until(lambda: len(cluster.status()["nodes"]) == 3, "the node to leave")
        placement = cluster.placement(workspace.id)
        assert (placement["is_current"], placement["lost_at"]) == (True, None)
        node.nomad.set_eligible(True)
        wait_until(lambda: _answers(node), "Nomad to start it again")
        assert counter.next() == 2
        front.finish(front.reach(workspace).request("DELETE"))
    finally:
        front.nomad.call("DELETE", "/job/keyvm", params={"purge": "true"})
        wait_until(lambda: len(cluster.status()["nodes"]) == 3 and not _answers(node), "the node to leave")


def _answers(node):
    try:
        return node.api.get("/v1/health").is_success
    except httpx.TransportError:
        return False


def test_a_plans_limit_counts_the_workspaces_of_every_node(cluster):
    first, second, _ = cluster.workers
    working = first.open(idle_policy="never")
    billing = f"/v1/admin/organizations/{working.view()['organization_id']}/billing"
    second.api.patch(billing, json={"plan": "small"}).raise_for_status()
    try:
        cluster.wait_for_open(*cluster.workers)
        body = {"key": "one-too-many", "template": "minimal"}
        assert refusal(second.api.post("/v1/workspaces/open", json=body))[2] == "no_working_slot"
        working.suspend()
        wait_until(lambda: second.api.post("/v1/workspaces/open", json=body).is_success, "the slot")
    finally:
        second.api.patch(billing, json={"plan": None}).raise_for_status()
