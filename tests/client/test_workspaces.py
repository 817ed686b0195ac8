import hashlib
import os
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from client.support import examples, kill_machine, refused

from keyvm import Client, KeyvmError, trace


def test_the_examples_in_the_docs_run(daemon):
    subprocess.run(
        [sys.executable, "-c", "\n".join(examples("python.md", "python"))], env=daemon.env, check=True
    )


def test_lifecycle(client, key):
    first = client.open(key, template="minimal", labels={"team": key}, wait=False)
    assert first.created
    assert client.wait_for_operation(first.operation.id).state == "succeeded"
    again = client.open(key)
    assert (again.id, again.created) == (first.id, False)
    assert [view.id for view in client.list_workspaces(labels={"team": key}).data] == [first.id]
    assert again.resume() is None
    assert again.resume(wait=False) is None
    assert again.wake_hint() == "resident"
    assert [session.agent_label for session in again.agent_sessions()] == ["python"]

    assert again.suspend_when_idle(600).suspend_request.after_seconds == 600
    again.cancel_suspend_when_idle()
    assert again.view.idle.suspend_request is None
    assert again.suspend(durable=True).result.durable is True
    assert again.view.observed_state == "suspended"
    assert again.resume().result.memory_restored is True
    assert [operation.kind for operation in again.operations()] == ["resume", "suspend", "open"]

    again.delete()
    with pytest.raises(KeyvmError) as refusal:
        first.commands.run("true")
    assert refusal.value.reason == "workspace_deleted"
    assert client.get_by_id(first.id).view.observed_state == "deleted"


def test_a_token_is_reused_until_its_epoch_ends(client, relay, relayed):
    relay.requests.clear()
    relayed.commands.run("true")
    other = client.get(relayed.key)
    other.suspend()
    other.resume()
    relayed.commands.run("true")
    relayed.commands.run("true")
    assert [request.rsplit("/", 1)[1] for request in relay.requests] == [
        "run",
        "run",
        "tool-tokens",
        "run",
        "run",
    ]


def test_racing_calls_share_one_wake_and_each_runs_once(workspace):
    workspace.suspend()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda number: workspace.commands.run(f"echo {number} >> log"), range(6)))
    assert sorted(workspace.files.read("log").data.split()) == [b"%d" % number for number in range(6)]
    assert [operation.kind for operation in workspace.operations()].count("resume") == 1


def test_a_cold_boot_is_shown(daemon, workspace):
    workspace.files.write("kept", "yes")
    kill_machine(daemon, workspace.id)
    with trace() as waited:
        assert workspace.commands.run("cat kept").stdout == "yes"
    assert waited.cold_boot.action == "wake"
    assert waited.notice


def test_a_call_whose_answer_is_lost_takes_effect_once(relay, relayed):
    calls = {
        "exec/run": lambda: relayed.commands.run("printf a >> log"),
        "PUT .*/files": lambda: relayed.files.write("log", "b", append=True),
        "patch": lambda: relayed.files.edit("log", [{"old_text": "b", "new_text": "bc"}]),
        "fork": lambda: relayed.fork(relayed.key + "-copy"),
    }
    for pattern, call in calls.items():
        relay.cut_answer(pattern)
        call()
        assert not relay.cuts
    assert relayed.files.read("log").data == b"abc"
    relay.cut_answer("DELETE")
    relayed.files.remove("log")
    assert not relay.cuts


def test_a_broken_connection_is_retried_by_one_layer(relay, relayed):
    for _ in range(30):
        relay.cut_answer("/files/stat")
    with refused("network_error"):
        relayed.files.stat("/")
    assert sum(request.endswith("/files/stat") for request in relay.requests) == 5


def test_a_change_is_not_resent_into_a_cold_boot(daemon, relay, relayed):
    relay.cut_answer("PUT", then=lambda: kill_machine(daemon, relayed.id))
    with pytest.raises(KeyvmError) as refusal:
        relayed.files.write("log", "a", append=True)
    assert refusal.value.reason == "outcome_unknown"
    assert relayed.files.read("log").data == b"a"


def test_a_stream_goes_on_where_it_broke(relay, relayed):
    relay.cut_answer("POST .*/exec", after_bytes=1500)
    relay.cut_answer("output", after_bytes=700)
    chunks = []
    session = relayed.commands.stream("for i in {1..50}; do echo $i; sleep .01; done; exit 3", chunks.append)
    assert not relay.cuts
    assert session.exit_code == 3
    assert b"".join(chunk.data for chunk in chunks).split() == [b"%d" % number for number in range(1, 51)]


def test_background_commands(workspace):
    commands = workspace.commands
    session_id = commands.start("wc -c", stdin_open=True).session_id
    offset = commands.write_stdin(session_id, b"x" * 200_000, offset=0)
    assert commands.write_stdin(session_id, b"y", offset=offset, close=True) == 200_001
    chunks = []
    assert commands.follow(session_id, chunks.append).exit_code == 0
    assert chunks[0].data == commands.read(session_id).stdout.data == b"200001\n"

    session_id = commands.start(["sleep", "99"]).session_id
    commands.signal(session_id, "SIGUSR1")
    assert (
        commands.read(session_id, wait=30).session.term_signal == commands.get(session_id).term_signal == 10
    )


def test_large_files_pass_through_in_flat_memory(relay, relayed, tmp_path):
    content = os.urandom(24 << 20)
    (tmp_path / "up").write_bytes(content)
    relayed.suspend()
    relay.cut_answer("GET .*/files", after_bytes=1 << 20)
    tracemalloc.start()
    try:
        written = relayed.files.upload(tmp_path / "up", "big")
        size = relayed.files.download("big", tmp_path / "down")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert not relay.cuts
    assert written.sha256 == hashlib.sha256(content).hexdigest()
    assert (size, (tmp_path / "down").read_bytes() == content) == (len(content), True)
    assert peak < 8 << 20

    with pytest.raises(KeyvmError):
        relayed.files.download("missing", tmp_path / "partial")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["down", "up"]


def test_a_token_near_its_end_is_replaced(relay, relayed, monkeypatch):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 3600)
    relay.requests.clear()
    relayed.commands.run("true")
    assert [request.rsplit("/", 1)[1] for request in relay.requests] == ["tool-tokens", "run"]


def test_loopback_requests_bypass_proxies(daemon, relay, monkeypatch):
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, relay.url)
    monkeypatch.setenv("no_proxy", "")
    with Client(api_url=daemon.url, api_key=daemon.api_key) as client:
        assert client.me().api_key.tool_permissions
    assert relay.connections == 0
