import hashlib
import http.server
import json
import signal
import socket
import subprocess
import threading

import httpx
import pytest
from client.relay import Relay
from client.support import KEYVM, eventually
from mcp_servers.workspaces.driver import OnKey, connect

from keyvm import KeyvmError
from keyvm.mcp import load_config
from keyvm.models.proofs import sign_challenge

KEY = "sfk_" + "a" * 16 + "_TopSecret"


@pytest.mark.parametrize("prefix", ["KEYVM_", "SHARDFLUX_"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MCP_TOOL_TIMEOUT_MS", "999"),
        ("WAKE_TIMEOUT_MS", "soon"),
        ("WAKE", "maybe"),
        ("PREWAKE", "2"),
        ("WORKSPACE_MODE", "fast"),
        ("WORKSPACE_KEY", "a\nb"),
        ("TEMPLATE", "x" * 200),
        ("MCP_TOOLS", "some"),
        ("MCP_LOG_LEVEL", "loud"),
        ("HTTP_KEEPALIVE", "long"),
        ("SESSION_TOKEN", KEY),
    ],
)
def test_a_bad_value_is_refused_by_name(prefix, name, value):
    with pytest.raises(KeyvmError, match=prefix + name):
        load_config({prefix + name: value})


def test_the_wake_limit_is_within_the_call_limit():
    config = load_config({"KEYVM_MCP_TOOL_TIMEOUT_MS": "5000", "SHARDFLUX_MCP_TOOL_TIMEOUT_MS": "9000"})
    assert (config.tool_timeout, config.client.wake_timeout) == (5, 5)


@pytest.mark.parametrize(
    "env",
    [{"SHARDFLUX_API_URL": "http://127.0.0.1:1"}, {"KEYVM_API_KEY": "TopSecret"}],
    ids=["no", "malformed"],
)
def test_bad_configuration_exits_with_code_2_and_one_json_line(env):
    ended = subprocess.run([*KEYVM, "mcp"], env=env, input="", capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (2, "")
    line = json.loads(ended.stderr)
    assert (line["level"], line["service"]) == ("error", "keyvm-mcp")
    assert line["message"].startswith("configuration error: KEYVM_API_KEY")
    assert "TopSecret" not in ended.stderr


def test_a_signal_ends_the_server_while_stdin_is_open(daemon):
    with subprocess.Popen(
        [*KEYVM, "mcp"], env=daemon.env, stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as server:
        assert json.loads(server.stderr.readline())["message"] == "ready"
        server.send_signal(signal.SIGINT)
        assert (server.wait(30), server.stderr.read()) == (0, b"")


def test_a_pinned_server_with_a_template_creates_its_one_workspace(daemon, configured, workspace):
    key = workspace.key + "-pinned"
    server = configured(
        SHARDFLUX_WORKSPACE_KEY=key,
        SHARDFLUX_TEMPLATE="minimal",
        SHARDFLUX_AGENT_LABEL="reviewer",
        SHARDFLUX_MCP_LOG_LEVEL="debug",
        SHARDFLUX_PREWAKE="on",
    )
    assert server.tools()["exec"].input_schema["required"] == ["command"]
    assert server.call("exec", command="echo hunter2")["workspace_created"] is True
    assert "workspace_created" not in server.call("exec", workspace_key=key, command="true")
    assert server.call("workspace_hint") == {"residency": "resident"}
    (view,) = server.call("workspace_list")["workspaces"]
    assert (view["workspace_key"], view["template"]["slug"]) == (key, "minimal")
    sessions = daemon.api.get(f"/v1/workspaces/{view['id']}/agent-sessions").json()["data"]
    assert [session["agent_label"] for session in sessions] == ["reviewer"]

    assert server.error("exec", workspace_key=workspace.key, command="true")["code"] == "workspace_pinned"
    foreign = workspace.call("workspace_status")["operations"][0]["id"]
    assert server.error("operation_wait", operation_id=foreign)["code"] == "workspace_pinned"
    own = server.call("workspace_fork", new_key=key + "-copy")["operation"]["id"]
    assert server.call("operation_wait", operation_id=own)["operation"]["state"] == "succeeded"

    log = server.log()
    assert (log[0]["message"], log[-1]["level"], log[-1]["tool"]) == ("ready", "debug", "operation_wait")
    assert not any(
        secret in json.dumps(log) for secret in (daemon.api_key.rsplit("_")[-1], "kvt_", "hunter2")
    )


def test_a_command_that_a_delete_interrupts_does_not_run_again(daemon, configured, workspace):
    creating = OnKey(configured(KEYVM_TEMPLATE="minimal"), workspace.key)
    creating.run("true")
    call = creating.begin("exec", command="sleep 775")
    eventually(lambda: workspace.is_running("sleep 775"))
    daemon.api.delete(f"/v1/workspaces/{workspace.id}", headers={"Prefer": "wait=20"})
    assert call.result(30).structured_content["error"]["reason"] in ("workspace_deleted", "session_lost")
    assert creating.run("true")["workspace_created"] is True


def test_waking_off_the_mode_and_the_call_limit(configured, workspace):
    server = configured(
        KEYVM_WAKE="off",
        SHARDFLUX_WAKE="on",
        KEYVM_WORKSPACE_MODE="file_first",
        KEYVM_MCP_TOOL_TIMEOUT_MS="3500",
        KEYVM_MCP_LOG_LEVEL="error",
    )
    limited = OnKey(server, workspace.key)
    done = limited.run("printf step1; trap '' TERM; sleep 776", timeout_ms=600_000)
    assert (done["stdout"], done["timed_out"], workspace.is_running("sleep 776")) == ("step1", True, False)
    opened = server.call("workspace_open", workspace_key=workspace.key + "-new", template="minimal")
    assert opened["workspace"]["mode"] == "file_first"
    workspace.call("workspace_suspend", wait=True)
    assert limited.error("exec", command="true")["code"] == "workspace_not_running"
    assert server.log() == []


@pytest.mark.heavy
def test_a_wake_is_bounded_by_its_own_limit(slow_to_wake):
    _, workspace = slow_to_wake
    result = workspace.failure("exec", command="touch ran")
    assert (result["error"]["code"], result["timing"]["action"]) == ("timeout", "wake")
    assert workspace.call("operation_wait", operation_id=result["error"]["operation_id"])["notice"]
    assert workspace.run("test -e ran")["exit_code"] == 1


@pytest.mark.parametrize(("keepalive", "new_connections"), [("1", 0), ("0", 3)])
def test_an_exec_is_one_request(daemon, configured, workspace, keepalive, new_connections):
    with Relay(daemon) as relay:
        server = configured(
            SHARDFLUX_BASE_URL=relay.url,
            SHARDFLUX_API_KEY=daemon.api_key,
            KEYVM_HTTP_KEEPALIVE=keepalive,
            **({"NO_UPDATE_NOTIFIER": "x"} if new_connections else {"KEYVM_NO_UPDATE_CHECK": "yes"}),
        )
        server.tools()
        server.call("workspace_open", workspace_key=workspace.key)
        connections = relay.connections
        for _ in range(3):
            server.call("exec", workspace_key=workspace.key, command="true")
        runs = [f"POST /v1/workspaces/{workspace.id}/exec/run"] * 3
        assert relay.requests == ["GET /v1/me", "GET /v1/features", "POST /v1/workspaces/open", *runs]
        assert relay.connections - connections == new_connections


class NewerDaemonWithFilesOnlyKey(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        key = dict.fromkeys(("id", "key_id", "organization_id", "project_id"), "x")
        version = {"package": "keyvm", "ecosystem": "pypi", "upgrade_command": "upgrade"}
        answers = {
            "/v1/me": {"api_key": key | {"tool_permissions": ["files"]}},
            "/v1/client-versions": {
                "clients": [version | {"latest": "99.0.0", "minimum_supported": "0.0.1"}]
            },
        }
        if nonce := httpx.URL(self.path).params.get("nonce"):
            proof = sign_challenge(hashlib.sha256(b"TopSecret").hexdigest(), nonce, self.server.server_port)
            answers[self.path] = {"proof": proof}
        body = json.dumps(answers.get(self.path, "not keyvm")).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_permissions_filter_the_list_and_an_update_is_logged():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), NewerDaemonWithFilesOnlyKey) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        with connect(
            {"KEYVM_API_URL": f"http://127.0.0.1:{mock.server_port}", "KEYVM_API_KEY": KEY}
        ) as server:
            tools = server.tools()
            assert {"workspace_open", "read_file"} <= set(tools)
            assert not [name for name in tools if name.startswith("exec")]
            assert eventually(lambda: [line for line in server.log() if line.get("latest") == "99.0.0"])
            assert server.error("workspace_list")["code"] == "protocol_error"
        mock.shutdown()


def test_a_silent_daemon_holds_up_neither_the_handshake_nor_a_deadline():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with connect({"KEYVM_API_URL": url, "KEYVM_API_KEY": KEY}) as server:
            assert server.error("workspace_list", timeout_ms=1000)["code"] == "timeout"
            silent.close()
            assert server.error("workspace_list")["code"] == "network_error"
            assert "exec" in server.tools()
