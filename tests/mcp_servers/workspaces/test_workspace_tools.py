"""Terminals, processes, git, ports, checkpoints and policies, as an agent calls them."""

import base64
import os
from datetime import UTC, datetime, timedelta

from client.support import eventually


def test_the_default_list_is_short(server):
    assert len(listed := server.tools()) <= 40
    assert "workspace_get" not in listed


def test_terminals_processes_and_input(workspace):
    session = {
        "session_id": workspace.call("terminal_open", command="read a; echo 東京 $a; sleep 999")["session_id"]
    }
    offset = workspace.call("terminal_send", input="hi\n", **session)["next_offset"]
    eventually(lambda: "東京 hi" in workspace.call("terminal_read", offset=offset, **session)["output"])
    (pid,) = eventually(
        lambda: [
            one["pid"] for one in workspace.call("list_processes")["processes"] if one["comm"] == "sleep"
        ]
    )
    assert workspace.call("signal_process", pid=pid, signal="TERM") == {"signalled": True}
    eventually(lambda: workspace.call("terminal_read", **session)["exited"])
    assert workspace.call("terminal_close", **session) == {"state": "exited"}

    session = {
        "session_id": workspace.call("workspace_exec_start", command="cat", stdin_open=True)["session_id"]
    }
    assert [workspace.call("workspace_exec_input", data="é", offset=0, **session) for _ in range(2)] == [
        {"offset": 2}
    ] * 2
    assert (
        workspace.error("workspace_exec_input", data="é" * 40_000, offset=2, **session)["code"]
        == "invalid_arguments"
    )
    workspace.call("workspace_exec_input", offset=2, close=True, **session)
    assert workspace.call("exec_read", wait_ms=30_000, **session)["stdout"] == "é"


def test_git_and_ports(workspace):
    assert workspace.call("git_clone", url="http://127.0.0.1:9/a", path="a")["exit_code"] == 128
    workspace.run("git init -q a; touch a/file")
    assert workspace.call("git_status", path="a")["entries"] == [{"xy": "??", "path": "file"}]
    assert len(workspace.call("git_commit", path="a", message="one")["commit"]) == 40

    assert workspace.error("workspace_port_link", port=80)["hint"] == "Expose it first."
    first, again = (workspace.call("workspace_expose_port", port=80) for _ in range(2))
    assert (first["newly_exposed"], again["newly_exposed"]) == (True, False)
    assert workspace.call("workspace_port_link", port=80, embed_origins=["https://a.test"])["url"].startswith(
        first["url"]
    )
    workspace.call("workspace_close_port", port=80)
    assert workspace.call("workspace_list_ports") == {"ports": []}


def test_undoing_resizing_and_forking_into_many(server, workspace):
    workspace.call("workspace_checkpoint", name="clean")
    workspace.run("touch mess")
    assert workspace.call("workspace_rollback", name="clean")["operation"]["memory_restored"]
    assert workspace.run("ls")["stdout"] == ""
    assert [one["name"] for one in workspace.call("workspace_list_checkpoints")["checkpoints"]] == [
        "clean",
        "before-rollback",
    ]
    assert workspace.call("workspace_resize", memory_mib=2304)["message"] == "memory 2048 → 2304 MiB now."
    forked = workspace.call(
        "workspace_fork", new_key=f"{workspace.key}/a", more_keys=[f"{workspace.key}/b"], wait=True
    )
    assert (forked["workspace"]["caps"]["memory_mib"], forked["more_forks"][0]["state"]) == (2304, "running")
    assert "workspace_upgrade" in workspace.call("workspace_resize", cpu_millis=3000)["message"]
    most = workspace.call("workspace_resize", cpu_millis=max(3, os.cpu_count()) * 1000, memory_mib=2304)
    assert (most["cpu"]["at_maximum"], most["memory"]["at_maximum"]) == (True, False)
    assert most["message"].count("the host's maximum") == 1
    assert workspace.call("workspace_upgrade")["memory_restored"] is False


def test_policies_and_sealed_reads(server, workspace):
    assert workspace.call("workspace_set_labels", labels={"a": "b"})["workspace"]["labels"] == {"a": "b"}
    kept = workspace.call("workspace_set_retention", retention={"delete_after_idle_days": 2})["workspace"]
    remaining = datetime.fromisoformat(kept["retention"]["delete_at"]) - datetime.now(UTC)
    assert timedelta(hours=47) < remaining <= timedelta(days=2)
    for days in (0, 3651):
        refused = workspace.error("workspace_set_retention", retention={"delete_after_idle_days": days})
        assert refused["code"] == "invalid_arguments"
    assert "retention" not in workspace.call("workspace_set_retention", retention=None)["workspace"]
    workspace.call("workspace_set_idle_policy", idle_policy="fixed:600")
    until = workspace.call("workspace_keepalive", seconds=60)["keepalive_until"]
    assert workspace.call("workspace_idle")["suspend_at"] > until
    assert (
        workspace.call("workspace_set_idle_policy", idle_policy="default")["workspace"]["idle_policy"]
        == "adaptive"
    )

    workspace.run("printf 'a\\377' >a; head -c 1M /dev/zero >large")
    paths = ["/home/user/a", "/home/user/large", "/missing", "/home"]
    assert workspace.error("read_sealed_files", paths=paths)["reason"] == "not_suspended"
    suspend = {"operation_id": workspace.call("workspace_suspend", wait=True)["operation"]["id"]}
    assert workspace.call("workspace_suspend_progress", **suspend)["progress"]["phase"] == "done"
    assert workspace.error("workspace_suspend_cancel", **suspend)["reason"] == "cancellation_window_closed"
    sealed = workspace.call("read_sealed_files", paths=paths)
    assert (base64.b64decode(sealed["items"][0]["data"]), sealed["complete"]) == (b"a\xff", False)
    assert [item["error"]["code"] for item in sealed["items"][1:]] == [
        "payload_too_large",
        "not_found",
        "conflict",
    ]
    assert workspace.call("workspace_get")["workspace"]["observed_state"] == "suspended"
    workspace.run("true")
    workspace.call("workspace_suspend", wait=True)
    assert (
        workspace.error("read_sealed_files", paths=paths, generation=sealed["generation"])["reason"]
        == "generation_changed"
    )

    session = f"{workspace.key}/session"
    server.call("workspace_open", workspace_key=session, like=workspace.key, lifetime="session")
    assert server.call("workspace_status", workspace_key=session)["workspace"]["labels"] == {"a": "b"}
    assert [
        one["workspace_key"] for one in server.call("workspace_list", lifetime="session")["workspaces"]
    ] == [session]
