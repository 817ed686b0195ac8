import signal

from client.support import client_of
from harness import Counter, Workspace, wait_until
from slow.cluster.conftest import HOST_MIB

TICKING = "for n in $(seq 9999); do echo $n >>ticks; sleep .1; done"


def test_a_process_that_counts_in_memory_is_suspended_on_one_node_and_counts_on_at_another(cluster):
    workspace, visited = cluster.front.open(), []
    counter = Counter(workspace)
    for count in (1, 2, 3):
        assert counter.next() == count
        visited.append(cluster.node_of(workspace.id))
        assert cluster.allocations(workspace.id) == [(visited[-1].name, 2048)]
        assert workspace.suspend(durable=True)["durable"]
        cluster.leave_open(*([node for node in cluster.workers if node not in visited] or cluster.workers))
        assert workspace.resume()["memory_restored"]
    assert set(visited) == set(cluster.workers)


def test_a_hibernated_workspace_is_only_rows_and_blobs_and_wakes_where_its_files_are(cluster):
    home, other, _ = cluster.workers
    home.restart(KEYVM_FREEZE_AFTER_SECONDS=0.5, KEYVM_HIBERNATE_AFTER_SECONDS=3)
    counter = Counter(workspace := home.open())
    assert counter.next() == 1
    wait_until(lambda: not cluster.node_of(workspace.id), "its node to let go of it")
    assert (workspace.pids, cluster.allocations(workspace.id)) == ([], [])
    assert cluster.placement(workspace.id)["is_current"]
    assert counter.next(other.reach(workspace)) == 2
    assert cluster.node_of(workspace.id) is home


def _has_tasks(node):
    return any(
        one["ClientStatus"] == "running"
        for one in node.nomad.call("GET", f"/node/{node.nomad.id}/allocations")
    )


def _begin_open(node, key):
    body = {"key": key, "template": "minimal", "caps": {"memory_mib": HOST_MIB - 512}, "idle_policy": "never"}
    reply = node.api.post("/v1/workspaces/open", json=body).json()
    return Workspace(node, reply), f"/v1/operations/{reply['operation']['id']}"


def _operation_in(node, path, state):
    return wait_until(
        lambda: (one := node.api.get(path).json()["operation"])["state"] == state and one, state
    )


def test_a_full_node_passes_a_start_on_and_a_full_cluster_queues_it(cluster):
    first, size = cluster.workers[0], {"caps": {"memory_mib": HOST_MIB - 512}, "idle_policy": "never"}
    counter = Counter(traveller := first.open(**size))
    assert (counter.next(), traveller.suspend(durable=True)["durable"]) == (1, True)
    wait_until(lambda: not _has_tasks(first), "room")
    lodgers = [first.open(**size), first.open(**size)]
    assert traveller.resume()["memory_restored"]
    assert counter.next() == 2
    assert {cluster.node_of(one.id) for one in (*lodgers, traveller)} == set(cluster.workers)

    waiting = []
    for position, node in enumerate((first, cluster.front), 1):
        waiting.append(_begin_open(node, f"waiting/{position}"))
        details = _operation_in(node, waiting[-1][1], "capacity_pending")["error"]["details"]
        assert (details["queue_position"], bool(details["deadline_at"])) == (position, True)
    listed = cluster.front.api.get("/v1/workspaces", params={"key_prefix": "waiting/"}).json()["data"]
    assert [one["pending_reason"] for one in listed] == ["host_capacity"] * 2
    assert cluster.status()["waiting"] == 2
    traveller.suspend()
    ended = [
        wait_until(
            lambda at=path: (one := first.api.get(at).json()["operation"])["completed_at"] and one, "its end"
        )
        for _, path in waiting
    ]
    assert {one["error"] and one["error"]["code"] for one in ended} == {None, "capacity_unavailable"}


def test_an_idle_machine_makes_room_and_a_resize_changes_what_is_set_aside(cluster):
    only = cluster.workers[0]
    cluster.leave_open(only)
    counter = Counter(idle := only.open(caps={"memory_mib": 1024}))
    idle.result("/caps", "PATCH", memory_mib=3072)
    assert sum(mib for _, mib in cluster.allocations(idle.id)) == 3072
    only.open()
    assert idle.view()["residency"] == "hibernated"
    wait_until(lambda: idle.request("GET", "/processes").is_success, "it to get its room back")
    assert counter.next() == 1


def test_saved_memory_waits_for_hardware_that_can_restore_it(cluster):
    special = cluster.workers[0]
    special.restart(KEYVM_NODE_POOL="special")
    counter = Counter(workspace := cluster.front.reach(special.open()))
    assert workspace.suspend(durable=True)["durable"]
    hardware = cluster.placement(workspace.id)["hardware"]
    assert "hardware_in_use" in cluster.keyvm("cluster", "retire", hardware).stderr
    special.kill(signal.SIGTERM)
    assert cluster.status()["stranded"] == {hardware: 1}
    path = f"/v1/operations/{workspace.json('POST', '/resume')['operation']['id']}"
    _operation_in(cluster.front, path, "capacity_pending")
    assert workspace.pids == []
    workspace.suspend()
    assert cluster.keyvm("cluster", "retire", hardware).stdout.endswith(": 1\n")
    wait_until(lambda: not cluster.node_of(workspace.id), "its node to let go of it")
    workspace.resume()
    assert counter.next() == 1


def test_draining_or_stopping_a_node_moves_its_workspaces_with_their_memory(cluster):
    counter = Counter(workspace := cluster.front.open())
    ticking = workspace.start(TICKING)
    for count, empty in enumerate(
        (lambda node: node.nomad.drain(), lambda node: node.kill(signal.SIGTERM)), 1
    ):
        empty(old := cluster.node_of(workspace.id))
        # With no call to wake it.
        wait_until(
            lambda old=old: workspace.pids and not old.own_machine_pids(workspace.id), "it to run elsewhere"
        )
        assert counter.next() == count
        assert cluster.allocations(workspace.id) == [(cluster.node_of(workspace.id).name, 2048)]
    ticks = workspace.sh("cat ticks").split()
    assert ticks == [str(number) for number in range(1, len(ticks) + 1)]
    assert workspace.json("GET", f"/exec/{ticking}")["state"] == "running"
    assert [one["kind"] for one in workspace.json("GET", "/operations")["data"]] == ["open"]


def test_without_nomad_machines_go_on_and_a_start_can_be_tried_again(cluster):
    node = cluster.workers[0]
    node.restart(KEYVM_WARM_POOL=1)
    stopped = node.open(caps={"memory_mib": 1024})
    spares = "SELECT id FROM workspaces WHERE purpose = 'scratch' AND observed_state = 'running'"
    (spare,) = wait_until(lambda: cluster.postgres.query(spares), "a spare")
    wait_until(
        lambda: not cluster.postgres.query("SELECT 1 FROM operations WHERE workspace_id = %s", spare["id"]),
        "it to be ready",
    )
    counter = Counter(running := node.open(caps={"memory_mib": 1024}))
    assert (running.id, cluster.allocations(running.id)) == (spare["id"], [(node.name, 1024)])
    assert stopped.suspend(durable=True)["durable"]
    node.nomad.stop()
    error = stopped.operate("/resume")["error"]
    assert (error["details"]["reason"], error["retryable"]) == ("nomad_unavailable", True)
    assert (stopped.view()["observed_state"], counter.next()) == ("suspended", 1)
    cluster.recover()
    assert (stopped.resume()["memory_restored"], counter.next(cluster.front.reach(running))) == (True, 2)


def test_a_volume_follows_its_only_user_from_a_full_node(cluster, name):
    full = cluster.workers[0]
    with client_of(cluster.front) as client:
        client.volumes.open(name)
        user = full.open(volumes={"/data": name})
        user.sh("echo carried >/data/note")
        assert user.suspend(durable=True)["durable"]
        wait_until(lambda: not _has_tasks(full), "room")
        full.open(caps={"memory_mib": HOST_MIB - 512}, idle_policy="never")
        assert user.resume()["memory_restored"]
        assert (user.sh("cat /data/note"), cluster.node_of(user.id) is full) == ("carried", False)
        client.volumes.delete(name, force=True)
