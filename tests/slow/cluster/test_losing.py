import signal
import socketserver
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import httpx
import pytest
from clusters.servers import FRONT
from harness import HELD, Counter, Result, refusal, wait_until
from mcp_servers.workspaces.driver import OnKey, connect
from resources.egress.servers import serving

from keyvm.store.records import now


class Callers(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.seen.append(self.client_address[0])


def _wait_until_given_up(cluster, node):
    wait_until(
        lambda: not cluster.postgres.query("SELECT 1 FROM cluster_nodes WHERE name = %s", node.name),
        "the loss",
    )


def test_a_killed_node_loses_no_durable_suspend_and_says_what_else_it_lost(cluster):
    victim, front = cluster.workers[0], cluster.front
    victim.restart(KEYVM_CHECKPOINT_SECONDS=8)
    durable, running = (front.reach(victim.open(caps={"memory_mib": 1024})) for _ in range(2))
    counter, _ = Counter(durable), Counter(running)
    assert (counter.next(), durable.suspend(durable=True)["durable"]) == (1, True)
    old = running.start("echo old >>ran; sleep 999")
    assert counter.next(running) == 1
    counted_at = now()
    wait_until(
        lambda: (at := cluster.placement(running.id)["state_as_of"]) and at > counted_at, "a checkpoint"
    )
    saved_at, once = cluster.placement(running.id)["state_as_of"], running.command("echo once >>ran")
    running.json("POST", "/exec/run", json=once)
    never_saved = front.reach(victim.open(caps={"memory_mib": 1024}))
    never_saved.sh("touch gone")
    created_at = datetime.fromisoformat(never_saved.view()["created_at"]).astimezone(UTC)
    with connect(front.env) as driver:
        (agent := OnKey(driver, never_saved.key)).run("test -e gone")
        victim.cut_power()
        # It comes before the loss is known, and waits for that.
        answer = agent.call("list_files", path="/home/user")
    assert ("gone" in str(answer["entries"]), f"{created_at:%Y-%m-%dT%H:%M:%SZ}" in answer["notice"]) == (
        False,
        True,
    )

    assert (running.view()["observed_state"], cluster.status()["lost"]) == ("suspended", 1)
    assert running.operate("/snapshot")["error"]["code"] == "resume_required"
    result = running.resume()
    assert (result["host_lost"]["restored_from"], result["memory_restored"]) == ("checkpoint", True)
    assert datetime.fromisoformat(result["host_lost"]["state_as_of"]) == saved_at
    assert Result(running.json("POST", "/exec/run", json=once)).state == "lost"
    assert (running.sh("cat ran"), counter.next(running)) == ("old", 2)
    assert running.json("GET", f"/exec/{old}")["state"] == "running"

    assert not durable.resume()["host_lost"]
    assert counter.next() == 2

    assert running.suspend(durable=True)["durable"]
    cluster.leave_open(*(set(cluster.workers) - {victim, cluster.node_of(running.id, "last_node")}))
    assert not running.resume()["host_lost"]
    assert Result(running.json("POST", "/exec/run", json=once)).state == "lost"


def test_a_host_that_comes_back_resumes_from_its_own_disk(cluster):
    victim = cluster.workers[0]
    workspace = cluster.front.reach(victim.open())
    workspace.write("/home/user/note", b"acknowledged")
    victim.cut_power()
    _wait_until_given_up(cluster, victim)
    cluster.recover()
    result = workspace.resume()
    assert (result["host_lost"]["restored_from"], result["cold_boot_reason"]) == ("disk", "host_lost")
    assert (result["host_lost"]["state_as_of"], workspace.sh("cat note")) == (None, "acknowledged")


def test_after_a_partition_only_one_copy_writes_or_answers(cluster):
    cut_off, front = cluster.workers[0], cluster.front
    counter = Counter(workspace := front.reach(cut_off.open()))
    untouched = front.reach(cut_off.open(caps={"memory_mib": 1024}))
    Counter(untouched)
    with serving(Callers, FRONT) as outside:
        workspace.start(f"while :; do curl -sm1 {FRONT}:{outside.port}; sleep .1; done")
        wait_until(lambda: cut_off.host.address in outside.seen, "the first copy's calls")
        workspace.result("/snapshot")
        with cut_off.host.without_database():
            _wait_until_given_up(cluster, cut_off)
            outside.seen.clear()
            assert workspace.resume()["host_lost"]["restored_from"] == "checkpoint"
            successor = cluster.node_of(workspace.id)
            assert (counter.next(), len(workspace.pids)) == (1, 2)
            stale = cut_off.reach(workspace)
            assert (
                refusal(stale.request("PUT", "/files", params={"path": "/tmp/stale"}))[2] == "node_isolated"
            )
            assert refusal(stale.request("GET"))[2] == "node_isolated"
            assert workspace.suspend(durable=True)["durable"]
            stored = cluster.placement(workspace.id)["manifest"]
        wait_until(lambda: not cut_off.is_alive(), "the old owner to learn of it")
        assert (workspace.pids, cluster.placement(workspace.id)["manifest"]) == ([], stored)
        cluster.recover()
        assert stale.resume()["memory_restored"]
        assert (counter.next(stale), cluster.node_of(workspace.id)) == (2, successor)
        wait_until(lambda: outside.seen, "the second copy's calls")
        assert set(outside.seen) == {successor.host.address}
    result = untouched.resume()
    assert (result["host_lost"]["restored_from"], result["memory_restored"]) == ("disk", True)
    assert counter.next(untouched) == 1


def test_a_host_that_vanishes_leaves_no_request_hanging(cluster):
    gone = cluster.workers[0]
    workspace = cluster.front.reach(gone.open())
    workspace.result("/snapshot")
    command = workspace.command("touch begun; sleep 999")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(workspace.request, "POST", "/exec/run", json=command)
        workspace.sh("until test -e begun; do sleep .05; done")
        gone.host.cut_off()
        assert refusal(waiting.result()) == (503, "service_unavailable", "node_unreachable")
    assert workspace.resume()["host_lost"]["restored_from"] == "checkpoint"
    assert Result(workspace.json("POST", "/exec/run", json=command)).state == "lost"
    gone.host.connect()
    wait_until(lambda: not gone.is_alive(), "the old owner to learn of it")
    assert len(workspace.pids) == 1


def test_the_process_that_took_a_request_may_die_and_the_command_runs_once(cluster):
    owner, other, _ = cluster.workers
    workspace = owner.open()
    command = workspace.command("echo ran >>log; until test -e go; do sleep .05; done; cat log")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(cluster.front.reach(workspace).request, "POST", "/exec/run", json=command)
        workspace.sh("until test -e log; do sleep .05; done")
        cluster.front.kill()
        with pytest.raises(httpx.TransportError):
            waiting.result()
    workspace.sh("touch go")
    assert Result(other.reach(workspace).json("POST", "/exec/run", json=command)).stdout == "ran\n"


def test_an_owner_that_dies_in_mid_operation_goes_on_with_it(cluster):
    owner, front = cluster.workers[0], cluster.front
    owner.restart(KEYVM_LEASE_SECONDS=120)
    counter = Counter(workspace := front.reach(owner.open()))
    workspace.sh("head -c 100M /dev/urandom >large")
    command = workspace.command("echo ran >>log; sleep 999")
    workspace.json("POST", "/exec", json=command)
    for count, (suffix, body) in enumerate((("/fork", {"key": "copy"}), ("/suspend", None)), 1):
        again = {"json": body, "headers": {"Idempotency-Key": f"{workspace.id}{suffix}"}}
        operation = workspace.json("POST", suffix, **again)["operation"]
        owner.kill()
        stored = cluster.postgres.query("SELECT * FROM operations WHERE id = %s", operation["id"])[0]
        assert not stored["completed_at"] or stored["awaits_durability"]
        owner.start()
        assert front.finish(workspace.request("POST", suffix, **again))["operation"]["id"] == operation["id"]
        path = f"/v1/operations/{operation['id']}"
        wait_until(
            lambda at=path: front.api.get(at, headers=HELD).json()["operation"]["result"]["durable"], "S3"
        )
        assert not (workspace.resume() or {}).get("host_lost")
        assert counter.next() == count
    assert counter.next(front.open("copy")) == 1
    assert workspace.json("POST", "/exec", json=command)["state"] == "running"
    assert workspace.sh("cat log") == "ran"


def test_an_operation_that_was_meant_for_a_lost_machine_fails_and_says_so(cluster):
    victim = cluster.workers[0]
    workspace = cluster.front.reach(victim.open())
    workspace.sh("head -c 200M /dev/urandom >large")
    path = f"/v1/operations/{workspace.json('POST', '/snapshot', json={})['operation']['id']}"
    victim.cut_power()
    error = cluster.front.api.get(path).json()["operation"]["error"]
    assert (error["code"], error["details"]["reason"]) == ("resume_required", "host_lost")


def test_while_postgresql_is_away_machines_pause_and_afterwards_nothing_is_lost(cluster):
    owner = cluster.workers[0]
    counter = Counter(workspace := cluster.front.reach(owner.open()))
    pids, command = workspace.pids, workspace.command("echo ran >>log; cat log")
    cluster.postgres.stop(signal.SIGINT)
    refused = workspace.request("POST", "/exec/run", json=command)
    assert (refused.status_code, refused.json()["error"]["retryable"]) == (503, True)
    wait_until(
        lambda: f'for want of a lease", "workspace_id": "{workspace.id}' in owner.log, "the machine to pause"
    )
    assert refusal(owner.api.get("/v1/health"))[2] == "node_isolated"
    cluster.recover()
    assert Result(workspace.json("POST", "/exec/run", json=command)).stdout == "ran\n"
    assert (counter.next(), workspace.pids, workspace.view()["observed_state"]) == (1, pids, "running")
