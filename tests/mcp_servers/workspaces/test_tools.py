import hashlib
import json
import os
import subprocess
import sys
import tomllib
import uuid

from client.support import examples
from mcp_servers.workspaces.driver import connect


def test_the_examples_in_the_docs_run(daemon, server):
    calls = map(json.loads, examples("mcp.md", "jsonl")[0].splitlines())
    results = {call["name"]: server.call(call["name"], **call["arguments"]) for call in calls}
    assert results["exec"]["stdout"] == "hello\n"

    subprocess.run([sys.executable, "-c", examples("mcp.md", "python")[0]], env=daemon.env, check=True)

    path = {"PATH": os.path.dirname(sys.executable) + os.pathsep + daemon.env["PATH"]}
    for config in [
        *map(json.loads, examples("mcp.md", "json")),
        tomllib.loads(examples("mcp.md", "toml")[0]),
    ]:
        (entry,) = (servers["keyvm"] for servers in config.values())
        with connect(daemon.env | path, [entry["command"], *entry["args"]]) as configured:
            first = configured.call(
                "exec", workspace_key=uuid.uuid4().hex, command="pip --version && node -v"
            )
            assert (first["exit_code"], first["workspace_created"]) == (0, True)


def test_lifecycle_tools(server, workspace):
    key, copy = workspace.key, workspace.key + "/copy"
    assert workspace.call("workspace_open")["created"] is False
    assert workspace.call("workspace_resume")["operation"] is None

    started = workspace.call("workspace_suspend")
    assert "timing" not in started
    waited = server.call("operation_wait", operation_id=started["operation"]["id"], durable=True)
    assert (waited["operation"]["durable"], waited["workspace"]["observed_state"]) == (True, "suspended")
    resumed = workspace.call("workspace_resume", wait=True)
    assert (resumed["operation"]["memory_restored"], resumed["timing"]["action"]) == (True, "resume")

    forked = workspace.call("workspace_fork", new_key=copy, wait=True, labels={"kind": "copy"})["workspace"]
    assert (forked["forked_from_workspace_id"], forked["observed_state"]) == (workspace.id, "running")
    assert workspace.call("workspace_suspend", durable=True)["operation"]["durable"] is True

    def keys(**filters):
        page = server.call("workspace_list", prefix=key, **filters)
        return [view["workspace_key"] for view in page["workspaces"]], page["next_cursor"]

    first, cursor = keys(limit=1)
    assert first + keys(cursor=cursor)[0] == [key, copy]
    assert keys(state="suspended")[0] == [key]
    assert keys(labels={"kind": "copy"})[0] == [copy]
    kinds = [operation["kind"] for operation in workspace.call("workspace_status")["operations"]]
    assert kinds == ["suspend", "resume", "suspend", "open"]


def test_command_tools(workspace):
    done = workspace.run("cat; pwd; echo bad >&2; exit 3", stdin="é\n", cwd="/tmp")
    assert done | {"session_id": ""} == {
        "exit_code": 3,
        "term_signal": None,
        "timed_out": False,
        "stdout": "é\n/tmp\n",
        "stderr": "bad\n",
        "truncated": False,
        "session_id": "",
    }
    unstarted = workspace.run("true", cwd="/nowhere")
    assert (unstarted["exit_code"], unstarted["error"]["reason"]) == (None, "exec_failed_to_start")
    late = workspace.run("printf step1; sleep 99", timeout_ms=1000)
    assert (late["stdout"], late["timed_out"], "time limit" in late["note"]) == ("step1", True, True)

    session_id = workspace.run("sleep 99", background=True)["session_id"]
    waited = workspace.call("exec_read", session_id=session_id, wait_ms=60_000, timeout_ms=1500.0)
    assert (waited["state"], waited["exit_code"]) == ("running", None)
    cancelled = workspace.call("exec_cancel", session_id=session_id, grace_ms=100)
    assert (cancelled["state"], cancelled["canceled"]) == ("exited", True)


def test_file_tools(workspace):
    written = workspace.call("write_file", path="src/a.txt", content="one\r\ntwo\r\n")
    assert written["sha256"] == hashlib.sha256(b"one\r\ntwo\r\n").hexdigest()
    workspace.call("write_file", path="src/a.txt", content="three\n", append=True)
    assert workspace.error("write_file", path="no/b", content="", create_parents=False)["code"] == "not_found"

    edit = {"path": "src/a.txt", "edits": [{"old_text": "one\ntwo", "new_text": "one\nTWO"}]}
    stale = workspace.error("edit_file", expected_revision=written["revision"], **edit)
    assert stale["reason"] == "revision_mismatch"
    revision = workspace.call("read_file", path="src/a.txt")["revision"]
    assert workspace.call("edit_file", expected_revision=revision, **edit)["replacements"] == 1
    assert workspace.call("read_file", path="src/a.txt")["content"] == "one\r\nTWO\r\nthree\n"

    (entry,) = workspace.call("list_files", path="src")["entries"]
    assert (entry["path"], entry["type"], entry["size"]) == ("/home/user/src/a.txt", "file", 16)
    options = {"regex": True, "case_insensitive": True, "include": ["*.txt"], "context_lines": 1}
    (match,) = workspace.call("search_files", path=".", pattern="^tw.", **options)["matches"]
    assert (match["line"], match["before"], match["after"]) == (2, ["one"], ["three"])

    assert workspace.error("delete_file", path="src")["reason"] == "directory_not_empty"
    assert workspace.call("delete_file", path="src", recursive=True) == {"path": "src", "removed": True}
    assert workspace.run("test -e src")["exit_code"] == 1
