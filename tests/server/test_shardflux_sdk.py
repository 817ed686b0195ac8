"""The vendor's own SDK, unmodified, against the daemon."""

import pytest
import shardflux
from harness import wait_until


def test_lifecycle(sdk, key):
    assert "exec" in sdk.me()["api_key"]["tool_permissions"]
    workspace = sdk.open(key, "minimal", labels={"via": "sdk"})
    assert (workspace.created, workspace.ready, sdk.open(key).created) == (True, True, False)
    pid = workspace.exec("sleep 999 >/dev/null 2>&1 & echo $!").stdout.strip()
    workspace.files.write("/home/user/note", "hello")

    assert workspace.suspend(wait=True, durable=True).result["durable"] is True
    assert workspace.files.read_with_info("/home/user/note").served_from == "disk"
    assert workspace.refresh().state == "suspended"
    assert workspace.exec(f"kill -0 {pid}").exit_code == 0
    assert workspace.hint().residency == "resident"

    copy = workspace.fork(f"{key}/copy", wait=True)
    assert copy.exec(f"kill -0 {pid} && cat note").stdout == "hello"
    assert copy.suspend_when_idle(after_seconds=600).suspend_request.after_seconds == 600
    copy.cancel_suspend_when_idle()
    sdk.workspaces.wait_for_operation(copy.suspend().id)
    assert copy.resume(wait=True).result["memory_restored"] is True

    assert [found.key for found in sdk.workspaces.list_all(labels={"via": "sdk"}, limit=1)] == [
        key,
        f"{key}/copy",
    ]
    assert [entry.kind for entry in sdk.workspaces.operations(copy.id).data] == ["resume", "suspend", "fork"]
    copy.delete(wait=True)
    assert sdk.workspaces.get_by_key(copy.key).deleted_at
    with pytest.raises(shardflux.ShardfluxApiError) as refused:
        copy.exec("true")
    assert refused.value.reason == "workspace_deleted"


def test_commands_and_files(sdk, key):
    workspace = sdk.open(key, "minimal", wait=False)
    result = workspace.exec("cat; echo $A >&2; exit 3", stdin="in", env={"A": "é"})
    assert (result.stdout, result.stderr, result.exit_code) == ("in", "é\n", 3)
    assert workspace.exec("sleep 99", timeout=0.5).timed_out
    with pytest.raises(shardflux.ExecStartError):
        workspace.exec(["no-such-program"])
    cell = workspace.cell()
    session = cell.exec_start({"argv": ["cat"], "stdin_open": True})["session_id"]
    cell.exec_input(session, "typed", offset=0, close=True)
    assert [event["type"] for event in cell.exec_output(session)] == ["output", "exit"]

    files = workspace.files
    revision = files.write("/home/user/a/b.txt", "one\n", create_parents=True)["revision"]
    files.patch(
        "/home/user/a/b.txt", edits=[{"old_text": "one", "new_text": "two"}], expected_revision=revision
    )
    assert files.read_text("/home/user/a/b.txt") == "two\n"
    assert files.stat("/home/user/a/b.txt")["size"] == 4
    assert [entry["name"] for entry in files.list("/home/user/a")["entries"]] == ["b.txt"]
    assert files.search("/home/user/a", "two")["matches"][0]["line"] == 1
    files.remove("/home/user/a", recursive=True)
    assert workspace.exec("ls").stdout == ""


def test_agent_tools_wake_a_suspended_workspace(sdk, key):
    workspace = sdk.open(key, "minimal")
    tools = {tool.name: tool for tool in shardflux.workspace_tools(workspace)}
    started = tools["exec"].execute({"command": "echo up; sleep 99", "background": True})
    workspace.suspend(wait=True)
    tools["write_file"].execute({"path": "/home/user/f", "content": "a"})
    tools["edit_file"].execute({"path": "/home/user/f", "edits": [{"old_text": "a", "new_text": "b"}]})
    assert tools["exec"].execute({"command": "cat f"})["stdout"] == "b"
    assert (
        tools["exec_read"].execute({"session_id": started["session_id"], "wait_ms": 200})["stdout"] == "up\n"
    )
    assert tools["exec_cancel"].execute({"session_id": started["session_id"]})["canceled"]


def test_agent_tools_and_terminals(sdk, key):
    workspace = sdk.open(key, "minimal")
    tools = {tool.name: tool.execute for tool in shardflux.workspace_tools(workspace)}
    session = {"session_id": tools["terminal_open"]({})["session_id"]}
    tools["terminal_send"](session | {"input": "git init -q a; touch a/b; echo $((6 * 7)); sleep 999\n"})
    workspace.suspend(wait=True)
    wait_until(lambda: "42" in tools["terminal_read"](session)["output"], "the answer")
    (pid,) = wait_until(
        lambda: [one["pid"] for one in tools["list_processes"]({})["processes"] if one["comm"] == "sleep"],
        "it",
    )
    tools["signal_process"]({"pid": pid, "signal": "SIGKILL"})
    assert tools["terminal_close"](session)["state"] == "exited"
    assert tools["terminal_read"](session)["exited"]
    assert tools["git_status"]({"path": "/home/user/a"})["entries"] == [{"xy": "??", "path": "b"}]
    assert len(tools["git_commit"]({"path": "/home/user/a", "message": "one"})["commit"]) == 40
    assert tools["git_clone"]({"url": "https://127.0.0.1:9/a", "path": "/tmp/a"})["exit_code"] == 128
    workspace.suspend(wait=True)
    assert (
        tools["read_sealed_files"]({"paths": ["/home/user/a/b", "/missing"]})["items"][0]["info"]["size"] == 0
    )
    assert workspace.refresh().state == "suspended"


def test_ports_policies_sizes_and_resets(sdk, key):
    workspace = sdk.open(key, "minimal")
    assert (workspace.ports.expose(80).created, workspace.ports.expose(80).created) == (True, False)
    (exposed,) = workspace.ports.list()
    made = (
        workspace.ports.token(80),
        workspace.ports.link(80, path="/a"),
        workspace.ports.create_callback_url(80),
    )
    assert all(one.url.startswith(exposed.url) for one in made)
    workspace.ports.revoke_callback_url(80)
    workspace.ports.close(80)
    assert workspace.set_labels({"a": "b"}).set_idle_policy("never").set_retention(None).labels == {"a": "b"}
    assert workspace.keepalive(5)["keepalive_until"] == workspace.idle()["keepalive_until"]
    assert workspace.resize(memory_mib=2304).memory["applied_mib"] == workspace.memory.plugged_mib == 2304
    workspace.files.write("/home/user/a", "")
    assert [one.path for one in workspace.changes(path_prefix="/home").data] == ["/home/user/a"]
    assert workspace.snapshot(label="a", wait=True).result["checkpoint_id"]
    assert workspace.reset(wait=True).result["recovery_checkpoint_id"]
    assert workspace.exec("ls").stdout == ""
    assert sdk.workspaces.suspend_progress(workspace.suspend(wait=True).id).safe_action == "resume"
    assert sdk.open(f"{key}/session", "minimal", lifetime="session").close(wait=True).kind == "delete"
