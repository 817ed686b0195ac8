"""A host with room for two small workspaces."""

import pytest
from harness import HELD, Counter, Daemon, refusal, wait_until
from mcp_servers.workspaces.driver import OnKey, connect

SMALL = {"memory_mib": 256}
HOLD = 'import signal; held = b"x" * (130 << 20); open("held", "w"); signal.pause()'


@pytest.fixture(scope="module")
def small_host(tmp_path_factory):
    daemon = Daemon(
        tmp_path_factory.mktemp("home"),
        KEYVM_HOST_MEMORY_MIB=600,
        KEYVM_ADMISSION="size",
        KEYVM_CAPACITY_WAIT_SECONDS=8,
        KEYVM_FREEZE_AFTER_SECONDS=1,
    )
    try:
        yield daemon.start()
    finally:
        daemon.tear_down()


@pytest.fixture
def daemon(small_host):
    yield small_host
    small_host.delete_workspaces()


def fill(daemon):
    """Returns what frees a place."""
    workspaces = [daemon.open(caps=SMALL) for _ in range(2)]
    sessions = [workspace.start("sleep 999") for workspace in workspaces]
    return lambda: workspaces[0].json("POST", f"/exec/{sessions[0]}/cancel")


def test_the_longest_idle_is_hibernated_first_and_loses_nothing(daemon):
    oldest, newer = daemon.open(caps=SMALL), daemon.open(caps=SMALL)
    counter = Counter(oldest)
    counter.next()
    for workspace in (oldest, newer):
        workspace.sh(f"python3 -c '{HOLD}' >/dev/null 2>&1 & until [ -e held ]; do sleep 0.05; done")
        oldest.wait_for(residency="frozen")
    third = daemon.open(caps=SMALL)
    assert [bool(one.pids) for one in (oldest, newer, third)] == [False, True, True]
    assert counter.next() == 2
    assert refusal(third.request("PATCH", "/caps", json={"memory_mib": 601}))[2] == "exceeds_host"


def test_starts_queue_in_order_until_there_is_room_or_their_deadline(daemon, key):
    free = fill(daemon)

    def queue(name):
        reply = daemon.api.post(
            "/v1/workspaces/open",
            json={"key": name, "template": "minimal", "caps": SMALL, "idle_policy": "never"},
            headers=HELD,
        )
        assert (reply.status_code, reply.headers["Retry-After"]) == (202, "1")
        return reply.json()

    def now(reply):
        return daemon.api.get(f"/v1/operations/{reply['operation']['id']}").json()["operation"]

    first, second, third = (queue(f"{key}/{number}") for number in range(3))
    assert [now(one)["error"]["details"]["queue_position"] for one in (first, second, third)] == [1, 2, 3]
    assert (second["operation"]["state"], second["workspace"]["pending_reason"]) == (
        "capacity_pending",
        "host_capacity",
    )
    daemon.finish(daemon.api.delete(f"/v1/workspaces/{third['workspace']['id']}", headers=HELD))
    assert now(third)["state"] == "canceled"
    free()
    wait_until(lambda: now(second)["completed_at"], "the deadline")
    assert (now(first)["state"], now(first)["error"]) == ("succeeded", None)
    assert (now(second)["error"]["code"], now(second)["error"]["retryable"]) == ("capacity_unavailable", True)
    assert (
        daemon.api.get(f"/v1/workspaces/{second['workspace']['id']}").json()["observed_state"] == "suspended"
    )


def test_an_agent_hears_of_the_queue_and_its_call_runs_once_there_is_room(daemon, key):
    parked = daemon.open(caps=SMALL)
    free = fill(daemon)
    with connect(daemon.env) as server:
        # This answers once the start is in the queue, however long the daemon has looked for room.
        daemon.api.post(
            "/v1/workspaces/open", json={"key": key, "template": "minimal", "caps": SMALL}, headers=HELD
        )
        error = server.error(
            "workspace_open", workspace_key=key, template="minimal", timeout_ms=2500, **SMALL
        )
        assert (error["code"], error["last_state"], error["queue_position"]) == (
            "timeout",
            "capacity_pending",
            1,
        )
        assert error["deadline_at"] in error["message"]
        heard = []
        waiting = server.begin("operation_wait", progress=heard, operation_id=error["operation_id"])
        wait_until(lambda: "Queued for capacity (position 1)" in dict(heard).values(), "progress")
        waiting.cancel()
        daemon.finish(
            daemon.api.delete(
                f"/v1/workspaces/{server.call('workspace_status', workspace_key=key)['workspace']['id']}"
            )
        )

        heard = []
        call = OnKey(server, parked.key).begin("exec", progress=heard, command="echo ran >>log; cat log")
        wait_until(lambda: "Waiting for a free working slot: position 1" in dict(heard).values(), "progress")
        free()
        assert call.result().structured_content["stdout"] == "ran\n"
