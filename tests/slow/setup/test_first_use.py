"""What a new user waits for: set-up from nothing, and the default template."""

import json
import signal
import subprocess
import sys

import pytest
from client.support import KEYVM
from harness import wait_until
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


@pytest.mark.timeout(1800)
def test_with_no_set_up_each_call_says_how_far_it_is_and_the_browser_arrives_later(new_daemon, tmp_path):
    def until_done(tool, **arguments):
        """Calls again, as the errors advise. Returns the last result, the errors and the progress."""
        errors = []
        progress = []
        while (result := server.begin(tool, progress, workspace_key="a", **arguments).result()).is_error:
            errors.append(json.loads(result.content[0].text)["error"])
            assert (errors[-1]["code"], errors[-1]["reason"]) == ("timeout", "in_progress"), errors
        return result, errors, " ".join(message for _, message in progress)

    daemon = new_daemon(start=False, KEYVM_CACHE=tmp_path / "cache")
    # keyvm's own patience, shortened to stand in for a slow computer, is all that ends these calls early.
    impatient = "import keyvm.cli, keyvm.mcp; keyvm.mcp.Config.patience = 10; keyvm.cli.COMMANDS['mcp']()"
    with connect(daemon.env | {"KEYVM_MCP_TOOL_TIMEOUT_MS": ""}, [sys.executable, "-c", impatient]) as server:
        result, errors, progress = until_done("exec", command="python -c 'print(42)'; node -p 42; chromium")
        assert "Building" in errors[0]["message"]
        assert errors[0]["operation_id"] in errors[0]["hint"]
        assert "installing packages" in progress
        assert result.structured_content["stdout"] == "42\n42\n"
        assert "when a browser tool is first used" in result.content[0].text

        subprocess.run([*KEYVM, "egress", "set", "a", "none"], env=daemon.env, check=True)
        server.call(
            "exec",
            workspace_key="a",
            command="echo hello >index.html; python -m http.server",
            background=True,
        )
        result, errors, progress = until_done("browser_content", url="http://localhost:8000")
        assert "hello" in result.content[0].text
        assert "is still being installed" in errors[0]["message"]
        assert "installing packages" in progress
        assert server.call("exec", workspace_key="a", command="dpkg --audit")["stdout"] == ""

        wait_until(
            lambda: list(daemon.home.glob("images/v1/python-node-browser-*.ref")), "the whole template", 600
        )
        assert (
            daemon.open(template="default").sh("which chromium xterm") == "/usr/bin/chromium\n/usr/bin/xterm"
        )
