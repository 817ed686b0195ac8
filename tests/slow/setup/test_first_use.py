"""What a new user waits for: set-up from nothing, and the default template."""

import signal
import subprocess

import pytest
from client.support import KEYVM
from mcp_servers.workspaces.driver import connect


@pytest.fixture
def server(daemon):
    # With an empty cache, the first call builds the template.
    with connect(daemon.env | {"KEYVM_MCP_TOOL_TIMEOUT_MS": "540000"}) as driver:
        yield driver


def test_setup_survives_being_interrupted(new_daemon, tmp_path):
    daemon = new_daemon(start=False, KEYVM_CACHE=tmp_path / "cache")
    for step, number in [("downloading", signal.SIGINT), ("Booting the template", signal.SIGKILL)]:
        with subprocess.Popen([*KEYVM, "setup"], env=daemon.env, stderr=subprocess.PIPE, text=True) as setup:
            assert any(step in line for line in setup.stderr)
            setup.send_signal(number)
            assert "Traceback" not in setup.stderr.read()
        assert setup.returncode != 0
    finished = subprocess.run([*KEYVM, "setup"], env=daemon.env, capture_output=True, text=True, check=False)
    assert (finished.returncode, finished.stdout) == (0, "")
    assert "Building" not in finished.stderr
    assert daemon.start().open().sh("echo ok") == "ok"


def test_the_quick_start_call_for_call(server):
    key = "customer-42/main"
    opened = server.call("workspace_open", workspace_key=key, template="python-node-browser")
    assert (opened["created"], opened["workspace"]["observed_state"]) == (True, "running")
    assert opened["timing"]["action"] == "open"
    assert server.call("exec", workspace_key=key, command="python3 --version")["stdout"].startswith(
        "Python 3"
    )
    server.call("write_file", workspace_key=key, path="/home/user/notes.txt", content="hello")
    assert server.call("read_file", workspace_key=key, path="/home/user/notes.txt")["content"] == "hello"
    parked = server.call("workspace_suspend", workspace_key=key, after_seconds=60)
    status = server.call("workspace_status", workspace_key=key)
    assert status["workspace"]["suspend_request"]["not_before"] == parked["suspend_request"]["not_before"]
    server.call("workspace_fork", workspace_key=key, new_key="customer-42/experiment")
    assert (
        server.call("exec", workspace_key="customer-42/experiment", command="cat notes.txt")["stdout"]
        == "hello"
    )
