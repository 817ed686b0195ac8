"""Schemas, errors, deadlines, cancellation, progress and waking."""

import re
import runpy

import mcp
import pytest
from client.support import ROOT, eventually, keyvm, kill_machine
from jsonschema import Draft202012Validator
from mcp_servers.workspaces.driver import OnKey, connect


def lint(schema):
    assert isinstance(schema["type"], str)
    assert schema["type"] != "null"
    assert not {"anyOf", "oneOf", "allOf", "$ref", "$defs"} & set(schema)
    assert schema.get("default", "absent") is not None
    if schema["type"] == "array":
        lint(schema["items"])
    assert set(schema.get("required", [])) <= set(schema.get("properties", {}))
    for name, inner in schema.get("properties", {}).items():
        # The server's instructions describe these two once for all tools.
        assert name in ("workspace_key", "timeout_ms") or inner["description"]
        lint(inner)


def test_schemas_are_of_the_form_that_all_clients_accept(configured):
    server = configured(KEYVM_MCP_TOOLS="all")
    tools = server.tools()
    assert len(server.session.instructions) < 2048
    for name, tool in tools.items():
        assert re.fullmatch("[a-z_]{1,40}", name)
        assert 0 < len(tool.description) < 2048
        assert tool.input_schema["type"] == "object"
        Draft202012Validator.check_schema(tool.input_schema)
        lint(tool.input_schema)
    assert tools["search_files"].annotations.read_only_hint
    assert tools["delete_file"].annotations.destructive_hint

    reference = (ROOT / "docs/tools.md").read_text()
    assert reference == runpy.run_path(str(ROOT / "docs/tools.py"))["render"](), "run docs/tools.py"
    documented = {
        section.split()[0]: {"timeout_ms", *re.findall(r"^\| `(\w+)`", section, re.M)}
        | ({"workspace_key"} if "Modes:" in section else set())
        for section in reference.split("## The [shell")[0].split("### ")[1:]
    }
    # These are listed only on a runtime with elastic memory.
    elastic = {"allocation_mode", "memory_mib_held", "resource_hint"}
    assert {name: arguments - elastic for name, arguments in documented.items()} == {
        name: set(tool.input_schema["properties"]) - elastic for name, tool in tools.items()
    }


@pytest.mark.parametrize(
    ("name", "arguments", "path"),
    [
        ("exec", {}, "/command"),
        ("exec", {"command": 5}, "/command"),
        ("exec", {"command": "x" * 1_000_001}, "/command"),
        ("exec", {"command": "true", "cwd": None}, "/cwd"),
        ("exec", {"command": "true", "shell": "zsh"}, "/shell"),
        ("read_file", {"path": "a", "timeout_ms": 5}, "/timeout_ms"),
        ("edit_file", {"path": "a", "edits": [{"old_text": "a"}]}, "/edits/0/new_text"),
        ("workspace_suspend", {"after_seconds": 1, "wait": True}, "/after_seconds"),
    ],
)
def test_bad_arguments_are_a_short_error_result(server, name, arguments, path):
    error = server.error(name, workspace_key="never-opened", **arguments)
    assert (error["code"], error["source"]) == ("invalid_arguments", "client")
    assert [issue["path"] for issue in error["details"]["issues"]] == [path]
    assert server.last_size < 1000


@pytest.mark.parametrize("name", ["workspace_delete", "workspace_hint"])
def test_an_unknown_tool_is_a_protocol_error(server, name):
    with pytest.raises(mcp.MCPError) as failure:
        server.call(name)
    assert failure.value.code == -32602


def test_refusals_say_what_to_do(server, workspace):
    error = server.error("read_file", workspace_key="never-opened", path="a")
    assert (error["code"], "workspace_open" in error["hint"]) == ("not_found", True)
    error = workspace.error("read_file", path="missing")
    assert (error["code"], error["status"], error["source"]) == ("not_found", 404, "cell")
    assert (error["details"]["reason"], error["retryable"]) == ("path_not_found", False)
    assert error["request_id"]
    assert error["hint"]
    assert "/home/user/src" in workspace.call("exec", command="true", cwd="src")["error"]["message"]
    assert workspace.error("exec", command="a\0b")["code"] == "validation_failed"
    assert workspace.error("workspace_fork", new_key=workspace.key)["reason"] == "key_in_use"


def test_a_call_wakes_a_suspended_workspace_and_a_read_does_not(workspace):
    assert "timing" not in workspace.call("write_file", path="note", content="kept")
    workspace.call("workspace_suspend", wait=True)
    assert workspace.call("read_file", path="note")["content"] == "kept"
    assert workspace.call("workspace_status")["workspace"]["observed_state"] == "suspended"

    woken = workspace.run("cat note")
    timing = woken["timing"]
    assert (woken["stdout"], timing["action"], timing["outcome"]) == ("kept", "wake", "succeeded")
    assert re.fullmatch(r"request\(held\) \d+ ms", timing["phases"][0])
    assert (timing["server"]["memory_restored"], timing["retries"]) == (True, 0)
    assert timing["outside_server_ms"] == max(0, timing["total_ms"] - timing["server"]["total_ms"])
    assert timing["operation_id"] == workspace.call("workspace_status")["operations"][0]["id"]
    assert "notice" not in woken
    assert "timing" not in workspace.run("true")


def test_a_cold_boot_is_announced_even_by_an_error(daemon, workspace):
    session_id = workspace.run("sleep 999", background=True)["session_id"]
    kill_machine(daemon, workspace.id)
    result = workspace.failure("delete_file", path="missing")
    assert result["error"]["reason"] == "path_not_found"
    assert workspace.call("exec_read", session_id=session_id)["error"]["reason"] == "session_lost"
    assert (result["memory_restored"], result["timing"]["server"]["resume_path"]) == (False, "cold_boot")
    assert result["cold_boot_reason"]
    assert result["notice"]


@pytest.mark.heavy
def test_a_wait_that_runs_out_names_its_operation_and_reports_progress(slow_to_wake):
    server, workspace = slow_to_wake
    result = workspace.failure("workspace_open", timeout_ms=1000)
    error = result["error"]
    assert (error["code"], error["retryable"], result["timing"]["outcome"]) == ("timeout", True, "timed_out")
    assert error["last_state"] in ("queued", "running")

    progress = []
    waited = server.call("operation_wait", operation_id=error["operation_id"], progress=progress)
    assert waited["workspace"]["observed_state"] == "running"
    assert [count for count, _ in progress] == list(range(1, len(progress) + 1))
    assert progress[0][1].startswith("Waiting: ")


def test_a_long_exec_reports_progress_and_is_killed_when_cancelled(workspace):
    heard = []
    call = workspace.begin("exec", command="setsid sleep 771 & sleep 772", progress=heard)
    assert re.fullmatch(r"Running exec for \d+ s", eventually(lambda: heard)[0][1])
    assert workspace.is_running("sleep 772")
    call.cancel()
    eventually(lambda: not workspace.is_running("sleep 77[12]"))


@pytest.mark.heavy
def test_a_command_that_the_kernel_holds_is_never_said_to_have_ended(emulated, key):
    machine = emulated.open(key)
    machine.sh("fsfreeze --freeze /", user="root")
    with connect(emulated.env) as server:
        workspace = OnKey(server, key)
        session = {"session_id": workspace.run("echo held; touch file", background=True)["session_id"]}
        eventually(lambda: machine.run("pgrep --runstates D touch").exit_code == 0)
        canceled = workspace.call("exec_cancel", grace_ms=1, **session)
        assert (canceled["state"], canceled["canceled"], canceled["exit_code"]) == ("running", True, None)
        assert "pending" in canceled["status_reason"]
        eventually(lambda: "unverified" in workspace.call("exec_read", **session)["status_reason"], 60)
        told = keyvm(emulated, "ws", "cancel", key, *session.values(), "--grace=0").stdout.decode()
        assert "unverified" in told
        machine.sh("fsfreeze --unfreeze /", user="root")
        assert keyvm(emulated, *told.partition("with: keyvm")[2].split(), code=143).stdout == b"held\n"
        ended = workspace.call("exec_cancel", **session)
        assert (ended["state"], ended["canceled"], "status_reason" in ended) == ("exited", True, False)
    emulated.delete_workspaces()


def test_a_server_that_ends_leaves_only_background_commands(daemon, workspace):
    with connect(daemon.env) as leaving:
        OnKey(leaving, workspace.key).run("sleep 773", background=True)
        OnKey(leaving, workspace.key).begin("exec", command="sleep 774")
        eventually(lambda: workspace.is_running("sleep 774"))
    eventually(lambda: not workspace.is_running("sleep 774"))
    assert workspace.is_running("sleep 773")


def test_a_key_outlives_its_deleted_workspace(daemon, workspace):
    workspace.call("write_file", path="old", content="")
    held = {"Prefer": "wait=20"}
    daemon.api.delete(f"/v1/workspaces/{workspace.id}", headers=held).raise_for_status()
    daemon.api.post("/v1/workspaces/open", json={"key": workspace.key, "template": "minimal"}, headers=held)
    assert workspace.run("test -e old")["exit_code"] == 1


@pytest.mark.heavy
def test_the_next_call_after_the_daemon_is_killed_finds_the_same_process(new_daemon):
    daemon = new_daemon(start=False)
    with connect(daemon.env | {"KEYVM_TEMPLATE": "minimal"}, mode="auto") as server:
        workspace = OnKey(server, "survivor")
        session_id = workspace.run("sleep 999", background=True)["session_id"]
        waiting = workspace.begin(
            "exec", command="echo once >> log; until test -e go; do sleep .1; done; cat log"
        )
        eventually(lambda: workspace.run("test -e log")["exit_code"] == 0)
        killed = daemon.pid
        daemon.kill()
        assert workspace.call("exec_read", session_id=session_id)["state"] == "running"
        workspace.run("touch go")
        assert waiting.result().structured_content["stdout"] == "once\n"
    assert daemon.pid != killed
