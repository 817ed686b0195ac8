"""What counts as work, and what is deleted for the lack of it."""

import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import HELD, refusal, wait_until
from resources.egress.servers import HOST, Echo, serving

SERVER = "exec python3 -m http.server 8000"


def is_parked(workspace):
    return workspace.view()["residency"] == "hibernated"


@pytest.mark.contract
@pytest.mark.slow_when_emulated
def test_use_of_the_processor_keeps_it_awake_and_listening_does_not(drowsy):
    busy, listening = drowsy.open(), drowsy.open()
    busy.sh("until [ -e stop ]; do :; done >/dev/null 2>&1 &")
    listening.sh(f"({SERVER}) >/dev/null 2>&1 &")
    listening.wait_for(residency="hibernated")
    assert busy.view()["residency"] == "resident"
    busy.write("stop", b"")
    busy.wait_for(residency="hibernated")


def test_a_tracked_server_lets_it_park_only_once_its_port_is_exposed(drowsy):
    workspace, idle = drowsy.open(), drowsy.open()
    workspace.start(SERVER)
    idle.sh(f"({SERVER}) >/dev/null 2>&1 &")
    idle.wait_for(residency="hibernated")
    assert workspace.view()["residency"] == "resident"
    workspace.json("PUT", "/ports/8000")
    workspace.wait_for(residency="hibernated")


def test_an_open_connection_keeps_it_awake(new_daemon):
    daemon = new_daemon(
        KEYVM_FREEZE_AFTER_SECONDS=0.3, KEYVM_HIBERNATE_AFTER_SECONDS=1, KEYVM_EGRESS_PERMIT="127.0.0.1"
    )
    connected, idle = daemon.open(), daemon.open()
    with serving(Echo) as server:
        pid = connected.sh(
            f"exec 3</dev/tcp/{HOST}/{server.port}; read -n1 <&3; sleep 999 >/dev/null 2>&1 & echo $!"
        )
        idle.sh("sleep 999 >/dev/null 2>&1 &")
        idle.wait_for(residency="hibernated")
        assert connected.view()["residency"] == "resident"
        connected.sh(f"kill {pid}")
        connected.wait_for(residency="hibernated")


def test_a_keepalive_postpones_parking_and_asking_does_not(drowsy):
    workspace, started = drowsy.open(), time.monotonic()
    until = workspace.json("POST", "/keepalive", json={"seconds": 3})
    assert workspace.json("POST", "/keepalive", json={"seconds": 1}) == until
    assert workspace.json("GET", "/idle")["keepalive_until"] == until["keepalive_until"]
    wait_until(lambda: workspace.json("GET", "/idle")["residency"] != "resident", "parking")
    assert time.monotonic() > started + 3
    assert (
        workspace.json("PUT", "/idle-policy", json={"idle_policy": "fixed:2"})["idle"]["policy"] == "fixed:2"
    )
    workspace.wait_for(observed_state="suspended")
    assert refusal(workspace.request("POST", "/keepalive", json={"seconds": 1}))[1] == "workspace_not_running"
    assert workspace.json("PUT", "/idle-policy", json={"idle_policy": None})["idle"]["policy"] == "adaptive"


def test_a_session_ends_when_closed_or_idle_but_not_while_it_works(drowsy):
    working, idle, closed = (drowsy.open(lifetime="session") for _ in range(3))
    working.start("sleep 999")
    idle.sh("true")
    assert drowsy.api.get("/v1/workspaces").json()["data"] == []
    assert refusal(closed.request("POST", "/suspend"))[2] == "session_lifetime"
    reopened = drowsy.api.post("/v1/workspaces/open", json={"key": closed.key, "lifetime": "persistent"})
    assert refusal(reopened)[2] == "lifetime_mismatch"
    kept = closed.fork(lifetime="persistent")
    assert refusal(kept.request("POST", "/close"))[2] == "not_session"
    assert closed.operate("/close")["id"] == closed.operate("/close")["id"]
    assert closed.view()["ended_reason"] == "closed"
    idle.wait_for(observed_state="deleted", ended_reason="idle_timeout")
    assert (working.view()["observed_state"], kept.view()["observed_state"]) == ("running", "running")


@pytest.mark.heavy
def test_retention_deletes_only_what_a_policy_covers_and_nobody_uses(new_daemon):
    daemon = new_daemon()
    policy, labels = {"delete_after_idle_days": 14}, {"kind": "trial"}
    old, recent = daemon.open(retention=policy), daemon.open(retention={"delete_after_idle_days": 16})
    labelled, other = daemon.open(labels=labels), daemon.open(retention=policy)
    project = f"/v1/projects/{old.view()['project_id']}/retention"
    daemon.api.put(project, json=policy | {"labels": labels}).raise_for_status()
    assert daemon.api.get(project).json() == policy | {"labels": labels}
    assert (
        other.json("PUT", "/retention", content="null", headers={"Content-Type": "application/json"})[
            "retention"
        ]
        is None
    )
    assert labelled.view()["retention"]["source"] == "project"

    def age(table, change):
        daemon.kill(signal.SIGTERM)
        with sqlite3.connect(daemon.home / "keyvm.db") as database:
            database.execute(f"UPDATE {table} SET {change}")
        database.close()
        daemon.start()

    age("workspaces", "last_used_at = datetime('now', '-15 days')")
    old.wait_for(observed_state="deleted", ended_reason="retention")
    assert labelled.view()["desired_state"] == "suspended"
    age("projects", "retention = json_set(retention, '$.since', '2000-01-01T00:00:00+00:00')")
    labelled.wait_for(observed_state="deleted")
    assert [one.view()["desired_state"] for one in (recent, other)] == ["suspended", "suspended"]


def test_like_copies_the_configuration_and_no_file(daemon, key):
    model = daemon.open(
        caps={"memory_mib": 256}, labels={"a": "b"}, idle_policy="never", egress={"mode": "none"}
    )
    model.write("file", b"")
    for like in (model.key, model.id):
        made = daemon.open(template=None, like=like)
        same = ("caps", "labels", "idle", "egress", "template")
        assert [made.view()[name] for name in same] == [model.view()[name] for name in same]
        assert made.sh("ls") == ""
    assert refusal(daemon.api.post("/v1/workspaces/open", json={"key": key, "like": "nobody"}))[0] == 404


def test_a_suspend_can_be_canceled_while_it_prepares_and_not_afterwards(daemon):
    workspace, may_end = daemon.open(), threading.Event()

    def slowly():
        yield b"x" * (1 << 20)
        may_end.wait()

    def progress(operation):
        return daemon.api.get(f"/v1/operations/{operation['id']}/progress").json()["progress"]

    with ThreadPoolExecutor() as threads:
        upload = threads.submit(workspace.write, "upload", slowly())
        try:
            wait_until(lambda: workspace.json("GET", "/idle")["idle_since"] is None, "the upload")
            suspend = workspace.json("POST", "/suspend")["operation"]
            assert progress(suspend).items() >= {"phase": "preparing_snapshot", "cancelable": True}.items()
            assert daemon.api.post(f"/v1/operations/{suspend['id']}/cancel").json()["progress"]["accepted"]
            wait_until(lambda: progress(suspend)["safe_action"] == "retry_tools", "the recovery", 5)
        finally:
            may_end.set()
        assert upload.result()["bytes_written"] == 1 << 20
    view = workspace.view()
    assert (view["observed_state"], view["desired_state"], view["ownership_epoch"]) == (
        "running",
        "running",
        1,
    )
    suspend = workspace.json("POST", "/suspend", headers=HELD)["operation"]
    assert (
        refusal(daemon.api.post(f"/v1/operations/{suspend['id']}/cancel"))[2] == "cancellation_window_closed"
    )
    assert progress(suspend)["safe_action"] == "resume"
