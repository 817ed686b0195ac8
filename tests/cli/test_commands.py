import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
from client.support import KEYVM, as_json, examples, keyvm
from typer.main import get_command

from keyvm import Client
from keyvm.cli.app import app
from keyvm.cli.fast_path import OVERVIEW
from keyvm.common.version import VERSION


@pytest.fixture
def workspace(daemon, key):
    with Client(api_url=daemon.url, api_key=daemon.api_key) as client:
        yield client.open(key, template="minimal")


def test_help_and_version_load_nothing_heavy():
    assert subprocess.check_output([*KEYVM, "--version"], text=True) == f"keyvm {VERSION}\n"
    ended = subprocess.run(
        [sys.executable, "-X", "importtime", *KEYVM[1:], "--help"], capture_output=True, text=True
    )
    assert "demo" in ended.stdout
    imported = {line.rsplit("|")[-1].strip() for line in ended.stderr.splitlines()}
    assert not imported & {"mcp", "httpx", "fastapi", "sqlalchemy", "pydantic"}


def test_the_overview_lists_every_command():
    shown = {name for name, command in get_command(app).commands.items() if not command.hidden}
    assert set(re.findall(r"^  (\S+)", OVERVIEW, re.MULTILINE)) == shown


def test_the_examples_in_the_docs_run(daemon, tmp_path):
    env = daemon.env | {"PATH": os.path.dirname(sys.executable) + os.pathsep + daemon.env["PATH"]}
    script = "".join(examples("cli.md", "sh"))
    shell = ["bash", "-eo", "pipefail", "-c", script]
    printed = subprocess.check_output(shell, env=env, cwd=tmp_path, stdin=subprocess.DEVNULL, text=True)
    assert (tmp_path / "loud.txt").read_text() == "HELLO\n"
    assert printed.endswith("Copied 10 bytes to /home/user/site\nCopied 10 bytes to site-copy\n")


@pytest.mark.heavy
def test_a_key_is_plain_text_and_results_are_json(daemon, key, tmp_path):
    key = f"../[bold]{key}[/x] :smile: é"
    assert as_json(daemon, "ws", "open", key, "--template", "minimal")["created"] is True
    assert key in keyvm(daemon, "ws", "ls").stdout.decode()
    (tmp_path / "run").write_text("#!/bin/sh\necho ran")
    (tmp_path / "run").chmod(0o755)
    copied = as_json(daemon, "ws", "cp", "--key", key, "run", ":", cwd=tmp_path)
    assert copied == {"path": "/home/user/run", "bytes": 18}
    assert as_json(daemon, "ws", "suspend", key, "--durable")["operation"]["result"]["durable"] is True
    assert [view["workspace_key"] for view in as_json(daemon, "ws", "ls", "--state", "suspended")] == [key]
    assert as_json(daemon, "ws", "resume", key)["workspace"]["observed_state"] == "running"
    assert as_json(daemon, "ws", "exec", key, "./run; exit 4", code=4)["stdout"] == "ran\n"
    assert as_json(daemon, "ws", "rm", key)["workspace"]["observed_state"] == "deleted"
    assert as_json(daemon, "ws", "fork", key, "copy", code=1)["error"]["code"] == "not_found"


def test_exec_passes_on_bytes_and_exit_codes(daemon, workspace):
    data = os.urandom(3 << 20)
    ended = keyvm(daemon, "ws", "exec", workspace.key, r"cat; printf '\377' >&2; exit 7", input=data, code=7)
    assert (ended.stdout == data, ended.stderr) == (True, b"\xff")

    options = ["--env", "V=a  b", "--cwd", "/tmp", "--user", "root", workspace.key, "--"]
    literal = keyvm(daemon, "ws", "exec", *options, "sh", "-c", 'echo "$0|$V|$PWD|$USER"', "$x *", input=data)
    assert literal.stdout == b"$x *|a  b|/tmp|root\n"
    keyvm(daemon, "ws", "exec", workspace.key, "kill -9 $$", code=137)
    assert (
        b"time limit"
        in keyvm(daemon, "ws", "exec", "--timeout", "0.3", workspace.key, "sleep 9", code=124).stderr
    )
    assert (
        b"/nowhere"
        in keyvm(daemon, "ws", "exec", "--cwd", "/nowhere", workspace.key, "true", code=127).stderr
    )
    assert b"Open the key first" in keyvm(daemon, "ws", "exec", "never-opened", "true", code=125).stderr


@pytest.mark.parametrize(
    ("interrupt", "code"),
    [
        (lambda process: process.send_signal(signal.SIGINT), 130),
        (lambda process: process.terminate(), 143),
        (lambda process: process.stdout.close(), 141),
    ],
    ids=["ctrl-c", "sigterm", "closed-pipe"],
)
def test_an_interrupted_exec_kills_its_command(daemon, workspace, interrupt, code):
    command = [*KEYVM, "ws", "exec", workspace.key, "sleep 777 & while echo up; do sleep .1; done"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A test run in the background of a shell inherits SIGINT as ignored.
    with subprocess.Popen(["env", "--default-signal=INT", *command], env=daemon.env, **pipes) as process:
        assert process.stdout.readline() == b"up\n"
        interrupt(process)
        assert (process.wait(30), process.stderr.read()) == (code, b"")
    assert workspace.commands.run("pgrep -x sleep").exit_code == 1


def test_cp_explains_what_it_cannot_do(daemon, workspace, tmp_path):
    assert b"KEY:PATH" in keyvm(daemon, "ws", "cp", "a", "./b:c", code=2).stderr
    assert b"Add -r" in keyvm(daemon, "ws", "cp", str(tmp_path), f"{workspace.key}:", code=1).stderr
    assert (
        b"path_not_found"
        in keyvm(daemon, "ws", "cp", f"{workspace.key}:missing", str(tmp_path), code=1).stderr
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.heavy
def test_status_env_and_stop(new_daemon):
    daemon = new_daemon(start=False)
    assert as_json(daemon, "status")["running"] is False
    assert b"not running" in keyvm(daemon, "stop").stdout

    exports = keyvm(daemon, "env").stdout.decode()
    script = exports + "echo $KEYVM_API_URL $KEYVM_API_KEY $SHARDFLUX_API_URL $SHARDFLUX_API_KEY"
    assert (
        subprocess.check_output(["sh", "-c", script], text=True).split() == [daemon.url, daemon.api_key] * 2
    )
    status = as_json(daemon, "status")
    assert (status["pid"], status["url"]) == (daemon.pid, daemon.url)
    assert not psutil.Process(daemon.pid).terminal()

    view = as_json(daemon, "ws", "open", "kept", "--template", "minimal")["workspace"]
    workspace_id, status = view["id"], as_json(daemon, "status")
    assert (status["runtime"], status["isolation"]) == (view["runtime"], view["isolation"])
    assert view["isolation"] in ("virtual_machine", "user_space_kernel")
    keyvm(daemon, "stop")
    assert not daemon.machine_pids(workspace_id)
    assert b"not running" in keyvm(daemon, "status").stdout
    assert "kept  suspended" in keyvm(daemon, "ws", "ls").stdout.decode()
